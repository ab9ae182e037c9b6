"""Give each move of a game its outcome, and link it to its agent's next move.

    row           0   1   2   3   4
    agent         A   B   A   B   A
    next row      2   3   -   -   -

A move's outcome is known once its agent is due again, or can be paid no more. Row 4 has none yet.
It waits in the backlog, and takes a free row of the rollout in which its outcome comes. So every
move is learned from once, and a rollout keeps its shape.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ppo.interfaces import Info, Numbers, State
from ppo.spaces.observations import ObservationLayout
from ppo.utils.plain import can_pack
from ppo.vector.agents.game import CREDITS, Credit
from ppo.vector.buffer import Ending, Events, StepBuffer
from ppo.vector.env_info import agent_leaf
from ppo.vector.replay.episode_state import Finished

# An agent that has left may yet be paid, so its last move waits for the game's end. But some games
# are long or endless. Until one is seen to pay the absent, only so many wait in each copy: the
# latest. Its first game, of which nothing is known yet, has room for all that play at once.
MOST_ABSENT = 16


class Played(NamedTuple):
    """A rollout's steps as the games took them."""

    buffer: StepBuffer
    layout: ObservationLayout
    is_ours: np.ndarray  # the moves to learn from
    keeps_infos: bool


class Credited(NamedTuple):
    """What goes with them once they are the agents' own. A row is `t * n + i`."""

    next_rows: np.ndarray  # (T, n): that of the same agent's next move, or -1 if it isn't here
    cuts: list[Ending]  # the moves whose episode goes on outside the buffer, and what they led to
    late_rows: list[int]  # the moves that were made in an earlier rollout
    finished: Finished
    backlogs: list[State]


@dataclass(eq=False)
class Move:
    """Its fields are plain data, since a checkpoint holds the backlog."""

    agent: int
    t: int  # negative if it was made in an earlier rollout
    reward: float = 0.0
    info: Info = field(default_factory=dict)
    is_settled: bool = False
    next_t: int | None = None  # when its agent was due again
    next_obs: list[np.ndarray] | None = None
    # If its agent left: whether by termination, and the episode's return, length and last numbers.
    exit: tuple[bool, float, int, Numbers] | None = None
    # Once it has left its row: what that held.
    arrays: list[np.ndarray] = field(default_factory=list)
    extras: dict[str, np.ndarray] = field(default_factory=dict)


def credit_moves(played: Played, backlogs: list[State]) -> Credited:
    """Rewrite the buffer's outcomes as the agents' own."""
    buffer, ledgers = played.buffer, [Ledger(played, *each) for each in enumerate(backlogs)]
    for ledger in ledgers:
        ledger.read_credits()
    for outcome in buffer.outcomes:
        outcome[:] = 0
    buffer.invalid[:] = True
    buffer.events = Events(masked=buffer.events.masked)
    credited = Credited(np.full(buffer.rewards.shape, -1), [], [], Finished([], []), [])
    pays_absent = any(ledger.pays_absent for ledger in ledgers)
    exits: dict[tuple[int, int], Move] = {}
    for i, ledger in enumerate(ledgers):
        ledger.pays_absent = pays_absent
        rows = ledger.assign_rows()
        _write(played, credited, i, rows)
        exits |= {(t, i): move for t, move in rows.items() if move.exit}
    for (t, i), move in sorted(exits.items()):
        assert move.exit and move.next_obs
        terminated, earned, length, numbers = move.exit
        buffer.terminated[t, i], buffer.truncated[t, i] = terminated, not terminated
        buffer.events.endings.append(Ending(t, i, move.next_obs, numbers))
        credited.finished.returns.append(earned)
        credited.finished.lengths.append(length)
    return credited._replace(backlogs=[ledger.backlog() for ledger in ledgers])


class Ledger:
    """The moves of one copy that are yet to be learned from, the oldest first."""

    def __init__(self, played: Played, i: int, backlog: State) -> None:
        self._played, self._buffer, self._i = played, played.buffer, i
        self.pays_absent: bool = backlog.get("pays_absent", False)
        self._is_first_game: bool = backlog.get("is_first_game", True)
        self._room: int = backlog.get("room", MOST_ABSENT)
        self._moves = [Move(**move) for move in backlog.get("moves", ())]
        self._open = {move.agent: move for move in self._moves if not move.is_settled}
        self._in_play = {agent for agent, move in self._open.items() if not move.exit}

    def read_credits(self) -> None:
        played, buffer, i = self._played, self._buffer, self._i
        flags = buffer.obs[agent_leaf(played.layout)], played.is_ours, buffer.dones, buffer.invalid
        infos = buffer.events.pad_infos(i, buffer.length)
        steps = zip(infos, *(array[: buffer.length, i].tolist() for array in flags), strict=True)
        for t, (info, agent, is_ours, is_over, is_void) in enumerate(steps):
            if agent in self._open:  # it has come back
                self._close([agent])
            if is_ours:
                self._open[agent] = move = Move(agent, t)
                self._moves.append(move)
                self._in_play.add(agent)
            if self._is_first_game:
                self._room = max(self._room, len(self._in_play))
            for credit in () if is_void else info.get(CREDITS, ()):
                self._take(credit, t)
            if is_over or is_void:
                self._close(list(self._open))
                self._is_first_game, self._room = False, MOST_ABSENT

    def assign_rows(self) -> dict[int, Move]:
        """The settled moves, by row. Where they are too many, the latest wait for one rollout."""
        if not self.pays_absent:
            self._close([agent for agent, move in self._open.items() if move.exit][: -self._room])
        length = self._buffer.length
        due = [move for move in self._moves if move.is_settled][:length]
        rows = {move.t: move for move in due if move.t >= 0}
        free = [t for t in range(length) if t not in rows]
        rows |= zip(free, [move for move in due if move.t < 0], strict=False)
        placed, times = set(due), {move.t for move in due}
        for move in self._moves:  # before any row is overwritten
            if move not in placed or move.next_t not in times:
                self._keep_next_obs(move)
        self._moves = [self._lifted(move) for move in self._moves if move not in placed]
        return rows

    def backlog(self) -> State:
        """With times that count from the next rollout's start."""
        for move in self._moves:
            move.t -= self._buffer.length
            if move.next_t is not None:
                move.next_t -= self._buffer.length
        return {
            "moves": [vars(move) for move in self._moves],
            "pays_absent": self.pays_absent,
            "is_first_game": self._is_first_game,
            "room": self._room,
        }

    def _take(self, credit: Credit, t: int) -> None:
        self.pays_absent |= credit.is_late
        if (move := self._open.get(credit.agent)) is None:  # an opponent's
            return
        move.reward += credit.reward
        move.info = credit.info if self._played.keeps_infos else {}
        if exit := credit.exit:
            move.exit = exit.terminated, exit.earned, exit.length, exit.numbers
            move.next_obs = self._played.layout.convert(exit.obs)
            self._in_play.discard(credit.agent)
        else:
            move.next_t, move.is_settled = t + 1, True
            del self._open[credit.agent]

    def _close(self, agents: Iterable[int]) -> None:
        """These can be paid no more. A move has no outcome only if its game was rebuilt."""
        for agent in agents:
            move = self._open.pop(agent)
            if move.exit:
                move.is_settled = True
            else:
                self._moves.remove(move)

    def _keep_next_obs(self, move: Move) -> None:
        if move.next_obs is None and move.next_t is not None:
            move.next_obs = [leaf[move.next_t, self._i, ...].copy() for leaf in self._buffer.obs]

    def _lifted(self, move: Move) -> Move:
        """With all that it needs to outlast the buffer."""
        buffer, row = self._buffer, (move.t, self._i, ...)
        if move.t >= 0:
            move.arrays = [array[row].copy() for array in _of_a_move(buffer)]
            move.extras = {name: array[row].copy() for name, array in buffer.extras.items()}
        move.info = {key: value for key, value in move.info.items() if can_pack({key: value})}
        return move


def _write(played: Played, credited: Credited, i: int, rows: dict[int, Move]) -> None:
    buffer = played.buffer
    row_of: dict[int | None, int] = {move.t: t for t, move in rows.items()}
    for t, move in rows.items():
        buffer.rewards[t, i], buffer.invalid[t, i] = move.reward, False
        if move.next_t in row_of:
            credited.next_rows[t, i] = row_of[move.next_t] * buffer.num_envs + i
        elif move.next_obs and not move.exit:
            credited.cuts.append(Ending(t, i, move.next_obs, {}))
        if move.t < 0:
            credited.late_rows.append(t * buffer.num_envs + i)
            for array, kept in zip(_of_a_move(buffer), move.arrays, strict=True):
                array[t, i] = kept
            for name in buffer.extras.keys() & move.extras.keys():
                buffer.extras[name][t, i] = move.extras[name]
    if played.keeps_infos:
        infos = [rows[t].info if t in rows else {} for t in range(buffer.length)]
        buffer.events.step_infos[i] = infos


def _of_a_move(buffer: StepBuffer) -> list[np.ndarray]:
    return [*buffer.states, buffer.actions, buffer.log_probs, buffer.values, *buffer.memories]
