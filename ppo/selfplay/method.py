"""PPO with a pool of opponents, judged by its games against them and against random play."""

import contextlib
from collections.abc import Callable, Iterator
from typing import cast

from ppo.errors import InputError
from ppo.inference.evaluation import Evaluation, evaluate
from ppo.inference.matches import Sampling
from ppo.interfaces import EnvSource, UserCode
from ppo.runs.callbacks import Callback
from ppo.runs.evaluator import Evaluator, is_due
from ppo.runs.method import Method
from ppo.runs.run import Run
from ppo.runs.spec import RunSpec
from ppo.selfplay.pool import OpponentPool
from ppo.utils.process_group import ProcessGroup
from ppo.vector.games.stepper import GameStepper
from ppo.vector.parallel import parallelEnv


class SelfPlay(Method):
    def __init__(self) -> None:
        self._pool = OpponentPool()

    @contextlib.contextmanager
    def open_envs(self, spec: RunSpec, ranks: ProcessGroup) -> Iterator[parallelEnv]:
        if spec.config.stop_at_return is not None:
            raise InputError(
                "--stop-at-return follows the mean return of both sides, which says nothing in "
                "self-play. Use --patience."
            )
        with super().open_envs(spec, ranks) as envs:
            if not isinstance(stepper := envs.stepper, GameStepper):
                raise InputError("--self-play needs a PettingZoo environment, with two sides.")
            stepper.roster.sides()
            try:
                yield envs
            finally:
                stepper.opposition = None  # the environments may be the user's

    def callbacks(self) -> list[Callback]:
        return [self._pool]

    def make_evaluator(
        self, run: Run, tell: Callable[[Evaluation], None], stack: contextlib.ExitStack
    ) -> Evaluator:
        return Referee(self._pool, run, tell, stack)

    def score(self, run: Run, episodes: int, seed: int) -> float | None:
        return _closing_games(run.policy, run.envs, episodes, seed).mean


class Referee(Evaluator):
    """Its evaluations are against random play, the one opponent that stays the same."""

    def __init__(
        self,
        pool: OpponentPool,
        run: Run,
        tell: Callable[[Evaluation], None],
        stack: contextlib.ExitStack,
    ) -> None:
        self._pool = pool
        super().__init__(run, tell, stack, run.config.eval_games)

    def is_due(self, run: Run) -> bool:
        if run.config.eval_every:
            return super().is_due(run)
        return is_due(run, run.config.pool_every) or run.steps >= run.config.steps

    def play(self, policy: UserCode, run: Run, seed: int) -> Evaluation:
        if run.status != "running":
            return _closing_games(policy, self._envs, run.config.eval_episodes, seed)
        pairs, members = -(-run.config.eval_games // 2), len(self._pool.members)
        result = evaluate(policy, self._envs, 2 * pairs, seed=seed, opponent="random")
        _log(run, "random", [result])
        # The members sample their moves, or each would play only one game in each seat.
        shares = [2 * len(range(k, pairs, members)) for k in reversed(range(members))]
        matches = [
            evaluate(policy, self._envs, games, seed=seed, opponent=Sampling(self._pool.policy(k)))
            for k, games in enumerate(shares)
            if games
        ]
        _log(run, "pool", matches)
        return result


def _closing_games(policy: UserCode, envs: EnvSource, games: int, seed: int) -> Evaluation:
    return evaluate(policy, envs, games + games % 2, seed=seed, opponent="random")


def _log(run: Run, opponent: str, matches: list[Evaluation]) -> None:
    games = sum(len(match.returns) for match in matches)
    run.log(f"win_rate_{opponent}", sum(cast(int, match.wins) for match in matches) / games)
    run.log(f"loss_rate_{opponent}", sum(cast(int, match.losses) for match in matches) / games)
