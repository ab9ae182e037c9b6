"""Runs that use a learned model. They share the training loop, and all that keeps a run."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import cast

from gymnasium import Space

from ppo.algorithm.rollout import Rollout
from ppo.config.files import PLANNER_TAKES, record
from ppo.config.settings import DEFAULTS, LEARNING, NETWORK, SETTINGS, Config, flag
from ppo.episodes.cloning import read_demonstrations
from ppo.episodes.storage import load_episodes
from ppo.errors import InputError, notice
from ppo.interfaces import Learner, Settings, State, UserCode
from ppo.nn.provenance import check_spaces, provenance_of
from ppo.report.progress import say
from ppo.runs.callbacks import StockCallback
from ppo.runs.env_setup import env_seed, open_envs
from ppo.runs.learner_setup import make_learner, move
from ppo.runs.run import Run
from ppo.runs.signals import SignalGuard
from ppo.runs.spec import RunSpec
from ppo.spaces.observations import ObservationLayout
from ppo.storage.trust import named_code
from ppo.utils.process_group import ProcessGroup
from ppo.vector.env_info import EnvInfo, check_memory, check_rollout_size
from ppo.vector.masks import GIVEN
from ppo.vector.parallel import parallelEnv
from ppo.world.agent import MBAgent, ModelTrainer
from ppo.world.ensemble import Ensemble, build_ensemble
from ppo.world.imagining import FROM_ENV
from ppo.world.learners import BranchingLearner, OfflineLearner
from ppo.world.model_env import ModelEnv
from ppo.world.planner import OPTIONS

BRANCHES = 128
WHOLE_FILE = 2**40  # the capacity of a buffer that must drop no recorded step


def model_learner(spec: RunSpec, envs: parallelEnv, ranks: ProcessGroup) -> Learner[Rollout]:
    config = spec.config
    if config.planner:
        agent = _planner(config, envs)
        agent.trainer.ranks = ranks
        return agent
    if config.offline:
        offline, learner = cast(OfflineEnv, envs.vector_env), make_learner(spec, envs, ranks)
        provenance_of(learner.policy).agents = offline.agents
        return OfflineLearner(learner, offline.trainer, envs, config)
    model = _new_model(config, envs.observation_space, envs.action_space, _gives_masks(envs))
    trainer = ModelTrainer(model, config.seed)
    trainer.ranks = ranks
    reward = envs if config.reward == FROM_ENV else config.reward
    imagined = _imagined(ModelEnv, trainer, config, BRANCHES, reward, None)
    return BranchingLearner(make_learner(spec, envs, ranks), trainer, imagined, config)


class OfflineEnv(ModelEnv):
    trainer: ModelTrainer
    agents: State | None  # of the real environment


def offline_envs(spec: RunSpec, ranks: ProcessGroup) -> parallelEnv:
    """The model of the recorded episodes, which `FirstFit` has yet to fit."""
    if spec.config.reward == FROM_ENV:
        raise InputError("an offline run asks no environment: use --reward file.py:function.")
    if spec.resumed:  # which holds the episodes, so their file may be gone
        model = build_ensemble(spec.resumed["training"]["learner"]["ensemble"])
        trainer = ModelTrainer(model, spec.config.seed, WHOLE_FILE)
    else:
        trainer = _read_episodes(spec)
    config = spec.choose(rollout_length=spec.config.horizon)
    move(model := trainer.model, config.device)
    real = None if config.env is None else _real_info(config, ranks)
    if real:  # for the closing evaluation, which must not fail at the end
        spaces = real.observations.space, real.actions.space
        check_spaces((model.observation_space, model.action_space), spaces)
    seed, trainer.ranks = env_seed(config, ranks), ranks
    envs = _imagined(OfflineEnv, trainer, config, config.num_envs, config.reward, seed)
    offline = cast(OfflineEnv, envs.vector_env)
    offline.trainer, offline.agents = trainer, real.agents if real else None
    return envs


class FirstFit(StockCallback):
    def __init__(self, quiet: bool, guard: SignalGuard) -> None:
        self._quiet, self._guard = quiet, guard

    def on_start(self, run: Run) -> None:
        if isinstance(run.learner, MBAgent):  # which has no network to clone the episodes into
            trainer = run.learner.trainer
            trainer.buffer.push_episodes(read_demonstrations(str(run.config.pretrain)))
        else:
            trainer = cast(OfflineEnv, run.envs.vector_env).trainer
        with self._guard.interruptible():
            loss = trainer.fit(steps := len(trainer.buffer))["model_loss"]
        if not self._quiet:
            say(f"Fitted a model to {steps:,} recorded steps: held-out loss {loss:.2g}.")


def _planner(config: Config, envs: parallelEnv) -> MBAgent:
    for name in ("recurrent", "encoder", "init_from", "policy", "learner", "teacher"):
        if config[name] not in (None, False):
            raise InputError(f"{flag(name)} is for a policy's network, and a planner has none.")
    _check_size(config, envs.observation_space)
    for name, about in SETTINGS.items():
        is_for_ppo = about["group"] in (LEARNING, NETWORK) and name not in PLANNER_TAKES
        if is_for_ppo and config[name] != DEFAULTS[name]:
            notice(f"warning: {flag(name)} has no effect on a planner.")
    options = {
        name: config[name] for name in (*OPTIONS, "members", "model_hidden", "reward", "seed")
    }
    agent = MBAgent(envs.observation_space, envs.action_space, masked=_gives_masks(envs), **options)
    agent.policy.bind_envs(envs)
    provenance_of(agent.policy).run_settings = record(config)
    move(agent.policy, config.device)
    return agent


def _read_episodes(spec: RunSpec) -> ModelTrainer:
    """Also names the run's environment after the file's, if that needs no code imported."""
    config = spec.config
    episodes = load_episodes(Path(str(config.offline)))
    if config.env is None and episodes.env and not named_code({"env": episodes.env}):
        config = spec.choose(env=episodes.env)
    if episodes.observation_space is None or episodes.action_space is None:
        if config.env is None:
            raise InputError(f"{config.offline} doesn't record its spaces: name its --env.")
        real = _real_info(config, ProcessGroup())
        episodes.observation_space = real.observations.space
        episodes.action_space = real.actions.space
    model = _new_model(config, episodes.observation_space, episodes.action_space, False)
    trainer = ModelTrainer(model, config.seed, WHOLE_FILE)
    trainer.buffer.push_episodes(episodes)
    if not len(trainer.buffer):
        raise InputError(f"{config.offline} holds no steps.")
    return trainer


def _real_info(config: Config, ranks: ProcessGroup) -> EnvInfo:
    with open_envs(replace(config, num_envs=1, workers=None), ranks) as real:
        return real.stepper.env_info


def _new_model(config: Config, observations: Space, actions: Space, masked: bool) -> Ensemble:
    _check_size(config, observations)
    shape = {"members": config.members, "hidden": config.model_hidden, "masked": masked}
    model = Ensemble(observations, actions, seed=config.seed, **cast(Settings, shape))
    move(model, config.device)
    return model


def _imagined(
    kind: type[ModelEnv],
    trainer: ModelTrainer,
    config: Config,
    branches: int,
    reward: UserCode,
    seed: int | None,
) -> parallelEnv:
    options = {"horizon": config.horizon, "penalty": config.penalty, "reward": reward, "seed": seed}
    envs = kind(trainer.model, trainer.buffer, branches, **options).as_parallel_env
    check_rollout_size(envs.stepper.env_info, envs.stepper.num_envs, config.horizon)
    return envs


def _check_size(config: Config, observations: Space) -> None:
    size = sum(max(leaf.width, leaf.size) for leaf in ObservationLayout(observations).leaves)
    sizes = size, *config.model_hidden, 2 * size
    weights = config.members * sum(a * b for a, b in itertools.pairwise(sizes))
    check_memory(32 * weights, "the ensemble", "--members or --model-hidden")


def _gives_masks(envs: parallelEnv) -> bool:
    """Apart from the observations, by a first reset, which the run then makes again."""
    seed = envs.tracker.first_seed
    masked = envs.tracker.take().masked
    envs.tracker.reseed(seed)
    return bool(masked & GIVEN)
