"""Play whole episodes: the core of evaluating, watching and recording."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ppo.config.settings import parse_argument
from ppo.errors import RunError
from ppo.evaluation.players import Player
from ppo.nn.acting import eval_mode
from ppo.utils.seeds import derive_seed
from ppo.vector.buffer import StepBuffer, array_specs, buffer_bytes, rows_of
from ppo.vector.parallel import parallelEnv
from ppo.vector.stepper import seats_of, turn_takers

# Where an environment has no time limit, an episode is cut after this many steps.
EPISODE_CAP = 10_000
BUFFER_STEPS, BUFFER_BYTES = 256, 50_000_000
Watch = Callable[[], None]


class BrokenEpisodeError(RunError):
    """An environment failed and used one of its restarts, so its episode has no score."""


class Rules(NamedTuple):
    episodes: int
    seed: int  # episode k begins with `reset(seed=seed + k)`
    cap: int
    infos: bool = False
    cap_is_per_agent: bool = False  # in a game: for each of those that are in play at once


class Segment(NamedTuple):
    """Some steps of one episode, which begin in row 0 of a buffer's column.

    A game on tensors has the next `seats` columns, and its moves are read from them in turn.
    """

    episode: int
    buffer: StepBuffer
    column: int
    steps: int
    is_last: bool
    seats: int = 1

    @property
    def rewards(self) -> list[float]:
        """They add up to the return, which in a game is the mean of its agents'."""
        return (self.of(self.buffer.rewards) / self.seats).tolist()

    def of(self, array: np.ndarray) -> np.ndarray:
        """Its part of one of the buffer's arrays."""
        return rows_of(array[: self.steps // self.seats, self.column : self.column + self.seats])


def first_seed(seed: int | None) -> int:
    return derive_seed(None, "playing") if seed is None else parse_argument("seed", seed)


def rules_for(envs: parallelEnv, episodes: int, seed: int, limit: int | None) -> Rules:
    info = envs.stepper.env_info
    cap, agents = limit or info.time_limit or EPISODE_CAP, turn_takers(info)
    if limit:  # which a game applies itself, unless its copies came ready made
        return Rules(episodes, seed, cap * agents)
    return Rules(episodes, seed, cap, cap_is_per_agent=agents > 1)


def play(player: Player, rules: Rules, watch: Watch | None = None) -> Iterator[Segment]:
    """Yield exactly the episodes asked for, in segments. `watch` is called at every state.

    They run in rounds, and a round lasts until all of its episodes end: taking the first to finish
    would favor short ones. The environments' own episodes in progress are given up.
    """
    player.envs.tracker.abandon()
    width = player.episodes_at_once
    for first in range(0, rules.episodes, width):
        yield from _round(player, rules, range(rules.episodes)[first : first + width], watch)


def _round(player: Player, rules: Rules, episodes: range, watch: Watch | None) -> Iterator[Segment]:
    stepper, n = player.envs.stepper, player.envs.num_envs
    step_bytes = buffer_bytes(array_specs(player.observations, player.actions, 1, n))
    span = 1 if watch else max(1, min(BUFFER_STEPS, BUFFER_BYTES // step_bytes))
    seeds = [rules.seed + episodes[0] + i for i in range(n)]
    # A stream for each episode, so that it is the same whichever others are played beside it.
    count = 0 if player.deterministic else n
    rngs = [np.random.default_rng(derive_seed(seed, "playing")) for seed in seeds[:count]]
    seats = seats_of(stepper.env_info)
    playing = np.arange(n) < len(episodes) * seats
    buffer = stepper.new_buffer(0)
    stepper.reset(buffer, seeds)
    actor, length = player.begin(), 0
    cap = rules.cap
    while playing.any():
        if watch:
            watch()
        steps, before = min(span, cap - length), buffer
        # A worker whose episodes have all ended leaves the rest of its buffer blank.
        rows = np.where(playing | (not stepper.can_pause), before.length, 0)
        buffer = stepper.next_buffer([array[rows, np.arange(n)] for array in before.states], steps)
        buffer.playing, buffer.events.masked = playing.copy(), before.events.masked
        with eval_mode(player.policy):
            stepper.run(buffer, actor, player.noise(rngs, steps), rules.infos)
        length += steps
        if length == cap and rules.cap_is_per_agent:
            from ppo.vector.agents.game import MOST_AT_ONCE

            cap = rules.cap * int(np.array(player.envs.call(MOST_AT_ONCE))[playing].max())
        for i in np.flatnonzero(playing)[::seats].tolist():
            ends = np.flatnonzero(buffer.terminated[:, i] | buffer.truncated[:, i])
            taken = int(ends[0]) + 1 if len(ends) else steps
            if buffer.invalid[:taken, i].any():
                raise BrokenEpisodeError(f"environment {i} was rebuilt in mid-episode.")
            playing[i : i + seats] = not len(ends) and length < cap
            yield Segment(episodes[i // seats], buffer, i, taken * seats, not playing[i], seats)
    if watch:
        watch()
