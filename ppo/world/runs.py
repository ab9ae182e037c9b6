"""Runs that use a learned model. They share the training loop, and all that keeps a run."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import cast

from gymnasium import Space

from ppo.algorithm.rollout import Rollout
from ppo.config.files import PLANNER_TAKES, record
from ppo.config.settings import DEFAULTS, LEARNING, NETWORK, SETTINGS, Config, flag
from ppo.episodes.storage import load_episodes
from ppo.errors import InputError, notice
from ppo.interfaces import Learner, UserCode
from ppo.nn.provenance import check_spaces, provenance_of
from ppo.report.progress import say
from ppo.runs.callbacks import StockCallback
from ppo.runs.env_setup import env_seed, open_envs
from ppo.runs.learner_setup import make_learner, move
from ppo.runs.run import Run
from ppo.runs.signals import SignalGuard
from ppo.runs.spec import RunSpec
from ppo.storage.trust import named_code
from ppo.utils.process_group import ProcessGroup
from ppo.vector.env_info import check_memory, check_rollout_size
from ppo.vector.parallel import parallelEnv
from ppo.world.agent import MBAgent, ModelTrainer
from ppo.world.ensemble import Ensemble, build_ensemble
from ppo.world.imagining import FROM_ENV
from ppo.world.learners import BranchingLearner, OfflineLearner
from ppo.world.model_env import ModelEnv
from ppo.world.planner import OPTIONS
from ppo.world.spaces import NO_MASKS

BRANCHES = 128
WHOLE_FILE = 2**40  # the capacity of a buffer that must drop no recorded step


def model_learner(spec: RunSpec, envs: parallelEnv, ranks: ProcessGroup) -> Learner[Rollout]:
    config = spec.config
    if config.planner:
        return _planner(config, envs)
    if config.offline:
        trainer = cast(OfflineEnv, envs.vector_env).trainer
        return OfflineLearner(make_learner(spec, envs, ranks), trainer, envs, config)
    _check(config, envs, "recurrent", "pretrain")
    model = _new_model(config, envs.observation_space, envs.action_space)
    trainer = ModelTrainer(model, config.seed)
    reward = envs if config.reward == FROM_ENV else config.reward
    imagined = _imagined(ModelEnv, trainer, config, BRANCHES, reward, None)
    return BranchingLearner(make_learner(spec, envs, ranks), trainer, imagined, config)


class OfflineEnv(ModelEnv):
    trainer: ModelTrainer


def offline_envs(spec: RunSpec, ranks: ProcessGroup) -> parallelEnv:
    """The model of the recorded episodes, which `FirstFit` has yet to fit."""
    _check(spec.config, None, "recurrent", "pretrain")
    if spec.config.reward == FROM_ENV:
        raise InputError("an offline run asks no environment: use --reward file.py:function.")
    if spec.resumed:  # which holds the episodes, so their file may be gone
        model = build_ensemble(spec.resumed["training"]["learner"]["ensemble"])
        trainer = ModelTrainer(model, spec.config.seed, WHOLE_FILE)
    else:
        trainer = _read_episodes(spec)
    config = spec.choose(rollout_length=spec.config.horizon)
    move(model := trainer.model, config.device)
    if config.env is not None:  # for the closing evaluation, which must not fail at the end
        check_spaces((model.observation_space, model.action_space), _real_spaces(config, ranks))
    seed = env_seed(config, ranks)
    envs = _imagined(OfflineEnv, trainer, config, config.num_envs, config.reward, seed)
    cast(OfflineEnv, envs.vector_env).trainer = trainer
    return envs


class FirstFit(StockCallback):
    def __init__(self, quiet: bool, guard: SignalGuard) -> None:
        self._quiet, self._guard = quiet, guard

    def on_start(self, run: Run) -> None:
        trainer = cast(OfflineEnv, run.envs.vector_env).trainer
        with self._guard.interruptible():
            loss = trainer.fit(steps := len(trainer.buffer))["model_loss"]
        if not self._quiet:
            say(f"Fitted a model to {steps:,} recorded steps: held-out loss {loss:.2g}.")


def _planner(config: Config, envs: parallelEnv) -> MBAgent:
    _check(config, envs, "recurrent", "encoder", "init_from", "pretrain", "policy", "learner")
    for name, about in SETTINGS.items():
        is_for_ppo = about["group"] in (LEARNING, NETWORK) and name not in PLANNER_TAKES
        if is_for_ppo and config[name] != DEFAULTS[name]:
            notice(f"warning: {flag(name)} has no effect on a planner.")
    options = {
        name: config[name] for name in (*OPTIONS, "members", "model_hidden", "reward", "seed")
    }
    agent = MBAgent(envs.observation_space, envs.action_space, **options)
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
    observations, actions = episodes.observation_space, episodes.action_space
    if observations is None or actions is None:
        if config.env is None:
            raise InputError(f"{config.offline} doesn't record its spaces: name its --env.")
        observations, actions = _real_spaces(config, ProcessGroup())
    trainer = ModelTrainer(_new_model(config, observations, actions), config.seed, WHOLE_FILE)
    trainer.buffer.push_episodes(episodes)
    if not len(trainer.buffer):
        raise InputError(f"{config.offline} holds no steps.")
    return trainer


def _real_spaces(config: Config, ranks: ProcessGroup) -> tuple[Space, Space]:
    with open_envs(replace(config, num_envs=1, workers=None), ranks) as real:
        return real.observation_space, real.action_space


def _new_model(config: Config, *spaces: Space) -> Ensemble:
    model = Ensemble(*spaces, members=config.members, hidden=config.model_hidden, seed=config.seed)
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


def _check(config: Config, envs: parallelEnv | None, *refused: str) -> None:
    for name in (*refused, "info_keys"):
        if getattr(config, name):
            raise InputError(f"{flag(name)} can't be combined with a learned model: leave it out.")
    sizes = 1, *config.model_hidden
    weights = config.members * sum(a * b for a, b in itertools.pairwise(sizes))
    check_memory(32 * weights, "the ensemble", "--members or --model-hidden")
    if envs is not None:
        seed = envs.tracker.first_seed
        has_masks = envs.action_masks() is not None
        envs.tracker.reseed(seed)
        if has_masks:
            raise InputError(NO_MASKS)
