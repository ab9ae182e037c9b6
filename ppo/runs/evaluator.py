"""Scoring the policy while it trains, and at its end."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ppo.errors import InputError, RunError, notice, notice_once
from ppo.evaluation.playing import BrokenEpisodeError
from ppo.evaluation.saved_env import EnvSettings, taken_by
from ppo.evaluation.scores import Evaluation, evaluate
from ppo.interfaces import EnvSource, UserCode
from ppo.nn.actor_critic import fitted
from ppo.nn.choosing import SamplingError
from ppo.nn.provenance import check_spaces
from ppo.nn.random_state import keeping_random_state
from ppo.nn.state import set_switches, switches_of
from ppo.nn.views import view_to_play
from ppo.report.metrics import margin_of
from ppo.runs.callbacks import StockCallback
from ppo.runs.env_setup import open_envs
from ppo.runs.run import Run
from ppo.runs.signals import SignalGuard
from ppo.utils.importing import short_name
from ppo.utils.process_group import ProcessGroup
from ppo.utils.seeds import derive_seed
from ppo.vector.making.simulators import is_made
from ppo.vector.parallel import parallelEnv


class Evaluator(StockCallback):
    """Every score of `eval_every` is of the same episodes, so two differ by the policy alone."""

    def __init__(self, run: Run, guard: SignalGuard, stack: contextlib.ExitStack) -> None:
        self._guard, self._stack, config = guard, stack, run.config
        self.envs: EnvSource = None  # until it is clear that it needs some apart from the run's
        self.is_closing = False
        if config.is_scored or config.eval_env or config.eval_env_kwargs:
            with guard.interruptible():
                self.open(run, config.eval_games if config.self_play else config.eval_episodes)
        if (config.eval_every or 0) > run.total_steps and not run.ranks.rank:
            notice(f"warning: eval_every is more than the run's {run.total_steps:,} steps.")

    def open(self, run: Run, episodes: int) -> None:
        if self.envs is None and not run.ranks.rank:
            # Some simulators seed the generators as they are made.
            with keeping_random_state():
                self.envs = _open(run, self._stack, episodes)

    def is_due(self, run: Run) -> bool:
        return run.is_due(run.config.eval_every)

    def play(self, run: Run, policy: UserCode, envs: EnvSource, seed: int) -> Evaluation:
        engine = "auto" if run.engine == "compiled" else "torch"
        score = partial(evaluate, policy, envs, run.config.eval_episodes, seed=seed, engine=engine)
        try:
            return score()
        except SamplingError as error:  # which is no reason to lose a run
            notice_once(f"note: this run's scores are of sampled actions. {error}")
            return score(deterministic=False)

    def evaluate(self, run: Run) -> Evaluation | None:
        if not self.is_due(run):
            return None
        with self._guard.interruptible():
            evaluation = run.ranks.share(Evaluation("") if run.ranks.rank else self.score(run))
        run.metrics.set_last("eval_return", evaluation.mean)
        run.margins["eval_return"] = margin_of(evaluation.returns)
        return evaluation

    def on_finish(self, run: Run) -> None:
        config, self.is_closing = run.config, True
        if run.ranks.rank or not config.eval_episodes or config.env is config.eval_env is None:
            return
        try:
            if config.offline:  # whose own environments are a model
                self.open(run, config.eval_episodes)
            closing = self.score(run)
            run.eval_return, run.eval_returns = closing.mean, closing.returns
        except RunError as error:
            where = f"That was in the closing evaluation. The run is saved in {run.dir}."
            error.args = (f"{error}\n{where}",)
            raise

    def score(self, run: Run) -> Evaluation:
        purpose = "evaluation" if self.is_closing else "evaluation during training"
        seed = derive_seed(run.config.seed, purpose)
        envs = run.envs if self.envs is None else self.envs
        with run.clock.timing("evaluation"), _lending(run, self.envs) as policy:
            while True:
                try:
                    return self.play(run, policy, envs, seed)
                except BrokenEpisodeError:
                    continue  # each has used up a restart
                except RunError as error:
                    if self.envs is not None:
                        error.args = (f"{error}\nThat was in an environment for evaluation.",)
                    raise


@contextlib.contextmanager
def _lending(run: Run, envs: EnvSource) -> Iterator[UserCode]:
    """The policy to play. What playing does to a user's, or to the random streams, is undone."""
    policy = run.policy
    with keeping_random_state(), contextlib.ExitStack() as stack:
        if envs is run.envs:
            stack.enter_context(_borrowing(run.envs.tracker))
        if run.config.policy:
            stack.callback(policy.load_state_dict, copy.deepcopy(policy.state_dict()))
            stack.callback(set_switches, policy, switches_of(policy))
            policy = copy.copy(policy)
        yield policy


@contextlib.contextmanager
def _borrowing(tracker: UserCode) -> Iterator[None]:
    """The run's own simulator, whose `reset(seed=)` may seed the global generators too."""
    with tracker.scoring():
        yield
    if tracker.is_training:
        tracker.restart()


def _open(run: Run, stack: contextlib.ExitStack, episodes: int) -> EnvSource:
    config = run.config
    env = config.env if config.eval_env is None else config.eval_env
    if env is None:
        raise InputError("evaluating needs an environment: pass eval_env.")
    is_only_one = run.envs.is_only_one or config.env is run.envs
    if is_only_one and env == config.env and not (config.eval_env_kwargs or config.offline):
        return run.envs
    if is_made(env):  # it comes with its wrappers, unless the run's own came without
        is_bare = is_made(config.env) and not isinstance(env, parallelEnv)
        wrapper, limit = (config.wrapper, config.max_episode_steps) if is_bare else ((), None)
        taken = taken_by(run.policy, None, None)
        taken["with_state"] = "state" in config.critic_only
        made = EnvSettings(env, config.eval_env_kwargs, wrapper, max_episode_steps=limit, **taken)
        return stack.enter_context(made.open(1, 0))
    is_same = env is config.env or short_name(env) == short_name(config.env)
    kwargs = (config.env_kwargs if is_same else {}) | config.eval_env_kwargs
    copies = len(env) if isinstance(env, tuple) else min(config.num_envs, episodes)
    held_out = replace(
        config, offline=None, env=env, env_kwargs=kwargs, num_envs=copies, rollout_length=1
    )
    envs = stack.enter_context(open_envs(replace(held_out, engine="torch"), ProcessGroup()))
    policy = fitted(run.policy, envs.action_space)
    trained = run.envs.observation_space, (run.envs if policy is run.policy else envs).action_space
    held = envs.observation_space, envs.action_space
    if not view_to_play(policy, *held).sources:  # a student may do without its critic's keys
        check_spaces(trained, held)
    return envs
