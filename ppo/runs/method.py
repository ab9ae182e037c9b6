"""The parts of a run that differ from one way of learning to another."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING

from ppo.interfaces import Learner
from ppo.runs.callbacks import Callback
from ppo.runs.env_setup import open_envs
from ppo.runs.run import Run
from ppo.runs.spec import RunSpec
from ppo.utils.process_group import ProcessGroup
from ppo.vector.parallel import parallelEnv

if TYPE_CHECKING:
    from ppo.algorithm.rollout import Rollout
    from ppo.inference.evaluation import Evaluation
    from ppo.runs.evaluator import Evaluator


class Method:
    """Plain PPO. Cloning and learned models override what they do otherwise."""

    # Callbacks that hear of each update after the user's. Only rank 0 calls them.
    reporters: Sequence[Callback] = ()

    def open_envs(self, spec: RunSpec, ranks: ProcessGroup) -> AbstractContextManager[parallelEnv]:
        return open_envs(spec.config, ranks)

    def make_learner(
        self, spec: RunSpec, envs: parallelEnv, ranks: ProcessGroup
    ) -> "Learner[Rollout]":
        from ppo.runs.learner_setup import make_learner

        return make_learner(spec, envs, ranks)

    def prepare(self, run: Run) -> str | None:
        """Work before a new run's first step. Returns a line that reports on it."""
        return None

    def callbacks(self) -> list[Callback]:
        return []

    def make_evaluator(
        self, run: Run, tell: Callable[["Evaluation"], None], stack: ExitStack
    ) -> "Evaluator":
        from ppo.runs.evaluator import Evaluator

        return Evaluator(run, tell, stack, run.config.eval_episodes)

    def score(self, run: Run, episodes: int, seed: int) -> float | None:
        """The final policy's mean return, or None where there is nothing to try it in."""
        from ppo.inference.evaluation import evaluate

        return evaluate(run.policy, run.envs, episodes, seed=seed).mean
