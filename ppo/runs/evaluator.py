"""Scoring the policy while it trains, on environments of its own."""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import replace

import gymnasium as gym
from gymnasium.vector import VectorEnv

from ppo.errors import InputError, RunError, notice
from ppo.inference.evaluation import Evaluation, evaluate
from ppo.inference.playing import BrokenEpisodeError
from ppo.interfaces import EnvSource, UserCode
from ppo.networks.actor_critic import ActorCritic
from ppo.networks.fit import check_spaces
from ppo.networks.switches import set_switches, switches_of
from ppo.runs.callbacks import Callback
from ppo.runs.env_setup import open_envs
from ppo.runs.random_state import keeping_random_state
from ppo.runs.run import Run
from ppo.utils.names import short_name
from ppo.utils.process_group import ProcessGroup
from ppo.utils.seeds import derive_seed
from ppo.vector.build.simulators import is_simulator
from ppo.vector.parallel import parallelEnv

MADE = parallelEnv | VectorEnv | gym.Env


def is_due(run: Run, every: int | None) -> bool:
    """Whether the latest update has reached or passed a multiple of `every` steps."""
    return bool(every and run.steps // every > (run.steps - run.steps_per_update) // every)


class Evaluator(Callback):
    """Every score is of the same episodes, so that two of them differ by the policy alone."""

    def __init__(
        self,
        run: Run,
        tell: Callable[[Evaluation], None],
        stack: contextlib.ExitStack,
        episodes: int,
    ) -> None:
        self._tell, config = tell, run.config
        self._envs = None if run.ranks.rank else _open(run, stack, episodes)
        if (config.eval_every or 0) > run.total_steps and not run.ranks.rank:
            notice(f"warning: eval_every is more than the run's {run.total_steps:,} steps.")

    def is_due(self, run: Run) -> bool:
        return is_due(run, run.config.eval_every)

    def play(self, policy: UserCode, run: Run, seed: int) -> Evaluation:
        return evaluate(policy, self._envs, run.config.eval_episodes, seed=seed)

    def on_update(self, run: Run) -> None:
        if self.is_due(run):
            seed = derive_seed(run.config.seed, "evaluation during training")
            evaluation = run.ranks.share(
                Evaluation("") if run.ranks.rank else self.score(run, seed)
            )
            run.metrics.set_last("eval_return", evaluation.mean)
            self._tell(evaluation)

    def score(self, run: Run, seed: int) -> Evaluation:
        """Whatever playing does to a policy of the user's, or to the random streams, is undone."""
        policy, weights, guard = run.policy, None, contextlib.ExitStack()
        if type(policy) is not ActorCritic:
            guard.enter_context(keeping_random_state())
            guard.callback(set_switches, policy, switches_of(policy))
            policy, weights = copy.copy(policy), copy.deepcopy(policy.state_dict())
        try:
            with guard:
                while True:  # each broken episode uses up a restart
                    with contextlib.suppress(BrokenEpisodeError):
                        return self.play(policy, run, seed)
        except RunError as error:
            raise RunError(f"{error}\nThat was in an environment for evaluation.") from error
        finally:
            if weights:
                run.policy.load_state_dict(weights)


def _open(run: Run, stack: contextlib.ExitStack, episodes: int) -> EnvSource:
    config = run.config
    env = config.env if config.eval_env is None else config.eval_env
    if run.envs.stepper.on_tensors and env is config.env and not config.eval_env_kwargs:
        return run.envs  # many simulators allow only one of themselves in a process
    is_made = isinstance(env, MADE) or is_simulator(env)
    if env is None or (is_made and env is config.env):
        raise InputError("evaluating needs environments apart from the run's own: pass eval_env.")
    if is_made:
        if config.eval_env_kwargs:
            raise InputError("eval_env_kwargs can't be applied to environments already made.")
        return env
    is_same = env is config.env or short_name(env) == short_name(config.env)
    kwargs = (config.env_kwargs if is_same else {}) | config.eval_env_kwargs
    copies = len(env) if isinstance(env, tuple) else min(config.num_envs, episodes)
    held_out = replace(config, env=env, env_kwargs=kwargs, num_envs=copies, rollout_length=1)
    envs = stack.enter_context(open_envs(replace(held_out, engine="torch"), ProcessGroup()))
    trained = run.envs.observation_space, run.envs.action_space
    check_spaces(trained, (envs.observation_space, envs.action_space))
    return envs
