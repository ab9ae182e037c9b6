"""From what was chosen, by the user, a file or a preset, to all the settings of a run."""

import enum
import math
from typing import Any, NamedTuple

from ppo.config.settings import DEFAULTS, Config, parse_settings
from ppo.interfaces import Settings
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.utils.importing import split_name

FEW_FEATURES, NARROW, WIDE = 8, (64, 64), (128, 128)
# The cost of noise adds up over an action's dimensions, so these are divided by their count's root.
INITIAL_STD, MIN_STD = 0.9, 0.25
FREE_STD, FREE_NOVELTY = 0.8, 0.7
# How far a step moves the policy differs tenfold between tasks, so the KL limits a high rate.
CONTINUOUS_LR, MOST_KL = 1e-3, 0.04
CONTINUOUS_LAMBDA = 0.9
LONG_RUN, LONG_ROLLOUT, LEAST_MINIBATCH, MOST_MINIBATCH = 400_000, 512, 256, 1024
LONG_RUN_GAMMA, FEW_ACTIONS = 0.993, 4
STUDENT_LR = 3e-3  # a teacher's actions are steadier targets than advantages are
SHORTEST_ROLLOUT, MINIBATCHES, UPDATES = 32, 16, 50  # for a whole of many copies
MANY_ROWS, FEW_EPOCHS = 16_384, 4  # fresh steps are cheap there, and worth more than more passes
SHAPED_BY_TASK = "hidden", "activation", "layer_norm", "separate_critic", "critic_hidden"
NOISE_FLOORS = "min_std", "free_std"
WITH_MUON = "muon", "lr", "target_kl"


class _Auto(enum.Enum):
    AUTO = "auto"

    def __repr__(self) -> str:
        return "auto"


AUTO: Any = _Auto.AUTO  # the default of a keyword that `resolve` decides, as it does for `train`


class Task(NamedTuple):
    """What the defaults depend on, beside the other settings."""

    observations: ObservationLayout
    actions: ActionLayout
    is_simulator: bool = False
    privileged_keys: tuple[str, ...] = ()  # of the observation: what a robot can't sense
    copies_in_whole: int = 0  # of a simulator or vector environment of the user's
    can_cut: bool = True  # whether one copy can be restarted alone
    own_std: float = math.inf  # the noise that a user's policy starts with, once it is made


def resolve(chosen: Settings, task: Task) -> Config:
    """A choice holds, and no default undoes it."""
    # A user's policy has chosen its inputs, as has an encoder that is a module already.
    if not (chosen.get("policy") or hasattr(chosen.get("encoder"), "training")):
        chosen = {"critic_only": task.privileged_keys} | chosen
    config = Config(**chosen)
    defaults = _recipe(chosen, config, task) if config.auto_defaults and not config.method else {}
    overruled = _overruled(chosen, config, task, defaults)
    defaults = {name: value for name, value in defaults.items() if name not in overruled}
    if not config.method:  # whose preset has sizes that suit a learned model
        least = defaults.get("minibatch_size", DEFAULTS.minibatch_size)
        defaults |= sizes_for(task.copies_in_whole, chosen.get("rollout_length"), least)
    if config.teacher is not None and not task.observations.has_image:
        defaults["lr"] = STUDENT_LR
    if task.is_simulator:
        defaults["device"] = "auto"  # which is the simulator's
    return Config(**defaults | chosen)


def sizes_for(copies: int, length: int | None, least_minibatch: int = 1) -> Settings:
    """Of the rollouts, updates and run, for more copies than the usual defaults are meant for."""
    if copies <= DEFAULTS.num_envs:
        return {}
    length = length or max(SHORTEST_ROLLOUT, DEFAULTS.num_envs * DEFAULTS.rollout_length // copies)
    rows = copies * length
    return {
        "rollout_length": length,
        "minibatch_size": max(least_minibatch, -(-rows // MINIBATCHES)),
        "epochs": FEW_EPOCHS if rows >= MANY_ROWS else DEFAULTS.epochs,
        "steps": max(DEFAULTS.steps, UPDATES * rows),
    }


def chosen_keywords(**keywords: object) -> Settings:
    return parse_settings({name: value for name, value in keywords.items() if value is not AUTO})


def learned_for(trained: Settings) -> Settings:
    """What a policy brings from its run: its values have one horizon, and its noise a floor."""
    names = "min_std", "gamma", "gae_lambda"
    return parse_settings({name: trained[name] for name in names if name in trained})


def continuous_defaults(features: int, dimensions: int) -> Settings:
    """By the sizes of an observation and an action. docs/architecture.md has the reasons."""
    root = math.sqrt(dimensions)
    return {
        "activation": "relu",
        "layer_norm": True,
        "separate_critic": True,
        "critic_hidden": NARROW if features < FEW_FEATURES else WIDE,
        "initial_std": min(round(INITIAL_STD / root, 3), DEFAULTS.initial_std),
        "min_std": round(MIN_STD / root, 3),
        "free_std": FREE_STD,
        "muon": True,
        "lr": CONTINUOUS_LR,
        "target_kl": MOST_KL,
        "minibatch_size": LEAST_MINIBATCH,
        "recompute_advantages": True,
        "gamma": 0.99,
        "gae_lambda": CONTINUOUS_LAMBDA,
    }


def long_run_defaults(dimensions: int, copies: int, length: int | None) -> Settings:
    """Those for continuous actions, with steps enough for larger sizes and a longer horizon."""
    # Many actions are held back by the KL of an update, and few by the noise in its gradient.
    are_few = dimensions <= FEW_ACTIONS
    few_copies = DEFAULTS.num_envs if are_few else DEFAULTS.num_envs // 2
    length = length or (LONG_ROLLOUT if copies <= few_copies else DEFAULTS.rollout_length)
    minibatch = min(max(LEAST_MINIBATCH, copies * length // 4), MOST_MINIBATCH)
    return {
        "hidden": WIDE,
        "critic_hidden": WIDE,
        "rollout_length": length,
        "minibatch_size": minibatch,
        # More rows steady a step, and its KL adds up over the actions.
        "lr": round(CONTINUOUS_LR * math.sqrt(minibatch / LEAST_MINIBATCH / dimensions), 5),
        "gamma": LONG_RUN_GAMMA,
        "gae_lambda": DEFAULTS.gae_lambda if are_few else CONTINUOUS_LAMBDA,
        "free_novelty": FREE_NOVELTY,
    }


def left_to_the_task(chosen: Settings) -> set[str]:
    """What a file leaves out until the task is known, since there it would pass for a choice."""
    names = {*continuous_defaults(1, 1), *long_run_defaults(1, 1, 1), "critic_only"}
    names |= {"novelty_until_reward", "stagger", "epochs"}
    env = chosen.get("env")
    if not isinstance(env, str) or split_name(env)[0]:  # code, which may make a whole
        names |= {"num_envs", "steps", "device"}
    return names - chosen.keys()


def _recipe(chosen: Settings, config: Config, task: Task) -> Settings:
    """It is the same for any policy, but for the shape of the network."""
    recipe: Settings = {"stagger": task.can_cut, "novelty_until_reward": 1.0}
    if task.actions.mask_size:
        return recipe
    dimensions = task.actions.num_gaussian
    recipe |= continuous_defaults(task.observations.num_features, dimensions)
    if config.steps >= LONG_RUN and not task.observations.has_image:
        length = (sizes_for(task.copies_in_whole, None) | chosen).get("rollout_length")
        recipe |= long_run_defaults(dimensions, config.num_envs, length)
    return recipe


def _overruled(chosen: Settings, config: Config, task: Task, defaults: Settings) -> set[str]:
    """The defaults that would undo a choice, or that mean nothing beside it."""
    seen = task.observations
    has_encoder = config.encoder or seen.has_image or seen.sets  # which two trunks would double
    first_std = task.own_std if config.policy else config.initial_std
    # A policy that has been taught needs no search, and would unlearn its skill in one.
    is_taught = config.init_from or config.pretrain or config.teacher is not None
    rules = [
        (is_taught, ["novelty_until_reward", "free_novelty"]),
        (config.policy or config.init_from, [*SHAPED_BY_TASK, "initial_std"]),
        (has_encoder, SHAPED_BY_TASK),
        (chosen.get("separate_critic") is False, ["critic_hidden"]),
        (config.hidden != DEFAULTS.hidden, ["critic_hidden"]),
        (not config.hidden, ["activation", "layer_norm"]),
        (first_std < defaults.get("min_std", 0), NOISE_FLOORS),
        (config.init_from or config.pretrain, NOISE_FLOORS),  # that policy has its noise
        (chosen.keys() & {"initial_std", "min_std"} or config.teacher is not None, ["free_std"]),
        (seen.has_image or config.teacher is not None, WITH_MUON),  # whose rates were set for Adam
        ("epochs" in chosen or config.lr_schedule == "adaptive", ["target_kl"]),
    ]
    return {name for holds, names in rules if holds for name in names}
