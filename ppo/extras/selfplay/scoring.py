"""In a zero-sum game the mean return never moves, so a policy is judged against random play."""

import contextlib
from typing import cast

from ppo.evaluation.matches import RANDOM_HALF, Sampling
from ppo.evaluation.scores import Evaluation, evaluate
from ppo.extras.selfplay.pool import OpponentPool
from ppo.interfaces import EnvSource, UserCode
from ppo.report.metrics import rate_margin
from ppo.runs.best import is_zero_sum
from ppo.runs.evaluator import Evaluator
from ppo.runs.run import Run
from ppo.runs.signals import SignalGuard
from ppo.vector.games.stepper import GameStepper

MATCHES = 10  # in a run that has no evaluations of its own
FEWEST_GAMES, MOST_GAMES = 20, 200
SHARE_OF_MOVES = 0.1  # that these matches make, beside those of training


class GameEvaluator(Evaluator):
    """Logs the rates by which `best` is chosen. The closing score is the mean return."""

    def play(self, run: Run, policy: UserCode, envs: EnvSource, seed: int) -> Evaluation:
        if self.is_closing or not is_zero_sum(run):
            return super().play(run, policy, envs, seed)
        games = run.config.eval_episodes if run.config.is_scored else _affordable_games(run)
        log_rates(run, "random", [result := against_random(policy, envs, games, seed)])
        return result

    def on_update(self, run: Run) -> None:
        """A run without `eval_every` has a few matches for that purpose."""
        if run.config.is_scored or run.ranks.rank or not is_zero_sum(run):
            return
        if run.is_due(-(-run.config.steps // MATCHES)) or run.steps >= run.config.steps:
            self.open(run, MOST_GAMES)
            self.score(run)


class Referee(Evaluator):
    """Of self-play. Its scores are against random play, the one opponent that stays the same."""

    def __init__(
        self, pool: OpponentPool, run: Run, guard: SignalGuard, stack: contextlib.ExitStack
    ) -> None:
        self._pool = pool
        super().__init__(run, guard, stack)

    def is_due(self, run: Run) -> bool:
        if run.config.eval_every:
            return super().is_due(run)
        return run.is_due(run.config.pool_every) or run.steps >= run.config.steps

    def play(self, run: Run, policy: UserCode, envs: EnvSource, seed: int) -> Evaluation:
        if self.is_closing:
            return against_random(policy, envs, run.config.eval_episodes, seed)
        pairs, members = -(-run.config.eval_games // 2), len(self._pool.members)
        result = against_random(policy, envs, 2 * pairs, seed)
        log_rates(run, "random", [result])
        # The members sample their moves, as they do when they are trained against.
        shares = [2 * len(range(k, pairs, members)) for k in reversed(range(members))]
        matches = [
            evaluate(policy, envs, games, seed=seed, opponent=Sampling(self._pool.policy(k)))
            for k, games in enumerate(shares)
            if games
        ]
        log_rates(run, "pool", matches)
        return result


def _affordable_games(run: Run) -> int:
    agents = len(cast(GameStepper, run.envs.stepper).stakes.first_returns)
    moves_in_game = agents * max((one.length for one in run.history.recent), default=1)
    games = int(SHARE_OF_MOVES * run.config.steps / MATCHES / moves_in_game)
    return min(max(games, FEWEST_GAMES), MOST_GAMES)


def against_random(policy: UserCode, envs: EnvSource, games: int, seed: int) -> Evaluation:
    return evaluate(policy, envs, games + games % 2, seed=seed, opponent=RANDOM_HALF)


def log_rates(run: Run, opponent: str, matches: list[Evaluation]) -> None:
    games = sum(len(match.returns) for match in matches)
    wins = sum(cast(int, match.wins) for match in matches)
    losses = sum(cast(int, match.losses) for match in matches)
    for name, count in {f"win_rate_{opponent}": wins, f"loss_rate_{opponent}": losses}.items():
        run.log(name, count / games)
        run.margins[name] = rate_margin(count / games, games)
