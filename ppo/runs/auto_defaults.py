"""The defaults that follow from the spaces, which are known only once the environments are made.

Until then they are pending, and no file records them: there they would pass for a choice.
"""

import math

from ppo.config.settings import DEFAULTS, NETWORK, SETTINGS, Config
from ppo.interfaces import Settings
from ppo.vector.parallel import parallelEnv

FEW_FEATURES, MANY_FEATURES = 8, 64
LEAST_STEPS_FOR_LONG_ROLLOUTS = 400_000
MOST_LR = 6e-4
MIN_STD_OF_ONE = 0.25  # a lone number's noise must do all the exploring
# Noise and the KL of a step both add up over an action's numbers, so `initial_std` and `lr` are
# divided by the root of their count.
USUAL: Settings = {
    "activation": "relu", "layer_norm": True, "rollout_length": 256,
    "initial_std": 1.1, "min_std": 0.15, "lr": 1.1e-3,
}  # fmt: skip
GENTLE: Settings = {
    "activation": "tanh", "layer_norm": False, "rollout_length": 512,
    "initial_std": 0.85, "min_std": 0.1, "lr": 9e-4,
}  # fmt: skip


def continuous_defaults(features: int, numbers: int) -> Settings:
    """By the sizes of an observation and an action. docs/architecture.md has the reasons."""
    sized = GENTLE if features > MANY_FEATURES else USUAL
    root = math.sqrt(numbers)
    std, lr = round(sized["initial_std"] / root, 3), float(f"{sized['lr'] / root:.2g}")
    return sized | {
        "initial_std": min(std, DEFAULTS.initial_std),
        "min_std": min(std, MIN_STD_OF_ONE if numbers == 1 else sized["min_std"]),
        "lr": min(lr, MOST_LR),
        "separate_critic": True,
        "critic_hidden": (64, 64) if features < FEW_FEATURES else (128, 128),
        "minibatch_size": 256,
        "recompute_advantages": True,
        "auto_horizon": True,
        # Pending too, since a file that named these would turn that off.
        "gamma": DEFAULTS.gamma,
        "gae_lambda": DEFAULTS.gae_lambda,
    }


def pending_settings(chosen: Settings) -> frozenset[str]:
    """Those that the user and a preset have left to the spaces."""
    config = Config(**chosen)
    is_stock = not (config.policy or config.encoder or config.recurrent or config.method)
    if not (config.auto_defaults and is_stock and config.distribution == "normal"):
        return frozenset()
    defaults = continuous_defaults(1, 1)
    return frozenset(defaults.keys() - chosen.keys() - _overruled(chosen, config, defaults))


def defaults_for(envs: parallelEnv, pending: frozenset[str]) -> Settings:
    """Empty but for one agent that sees and sets numbers, in ordinary environments."""
    info = envs.stepper.env_info
    is_other = info.observations.has_image or info.agents or envs.stepper.on_tensors
    if is_other or info.actions.mask_size or not pending:
        return {}
    defaults = continuous_defaults(info.observations.num_features, info.actions.num_gaussian)
    return {name: defaults[name] for name in pending}


def without(settings: Settings, pending: frozenset[str]) -> Settings:
    return {name: value for name, value in settings.items() if name not in pending}


def _overruled(chosen: Settings, config: Config, defaults: Settings) -> set[str]:
    """The defaults that would undo a choice, or that mean nothing beside it."""
    network = [name for name in defaults if SETTINGS[name]["group"] == NETWORK]
    rules = [
        (chosen.keys() & {"gamma", "gae_lambda"}, ["auto_horizon"]),
        (chosen.get("separate_critic") is False, ["critic_hidden"]),
        (config.hidden != DEFAULTS.hidden, ["critic_hidden"]),
        (not config.hidden, ["activation", "layer_norm"]),
        (config.initial_std < defaults["min_std"], ["min_std"]),
        (config.num_envs > DEFAULTS.num_envs, ["rollout_length"]),
        (config.steps < LEAST_STEPS_FOR_LONG_ROLLOUTS, ["rollout_length"]),
        (config.init_from, [*network, "min_std"]),  # that policy has its shape and its noise
        (config.pretrain, ["min_std"]),
    ]
    return {name for holds, names in rules if holds for name in names}
