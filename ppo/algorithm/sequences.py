"""Which rows of a rollout follow each other. A row is `t * n + i`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppo.vector.buffer import on_host
from ppo.vector.stepper import Collected


class Piece(NamedTuple):
    """The part of one episode that lies in a rollout."""

    stream: tuple[int, int]  # its column, and its agent where those take turns
    rows: np.ndarray
    continues: bool  # whether it goes on from the stream's last piece in the rollout before


def episode_rows(
    dones: np.ndarray, valid: np.ndarray, next_rows: np.ndarray | None, cut: Sequence[int] = ()
) -> list[np.ndarray]:
    """The valid rows of each episode, in order of time. The rows in `cut` each end a list too."""
    if next_rows is not None:
        following = next_rows.flatten()
        following[list(cut)] = -1
        chains = [[row] for row in np.setdiff1d(np.flatnonzero(valid), following)]
        for chain in chains:
            while following[chain[-1]] >= 0:
                chain.append(following[chain[-1]])
        return list(map(np.array, chains))
    rows, ends = np.arange(valid.size).reshape(valid.shape).T.ravel(), dones | ~valid
    ends[-1] = True
    pieces, valid = np.split(rows, np.flatnonzero(ends.T.ravel())[:-1] + 1), valid.ravel()
    return [piece[valid[piece]] for piece in pieces if valid[piece[0]]]


def pieces_of(steps: Collected) -> list[Piece]:
    """Those of one stream come in order of time."""
    (_, terminated, truncated, invalid), n = steps.outcomes, steps.buffer.num_envs
    late, takes_turns = set(steps.late_rows), steps.next_rows is not None
    episodes = episode_rows(terminated | truncated, ~invalid, steps.next_rows)
    agents = np.zeros(invalid.size, int)
    if takes_turns:
        agents = on_host(steps.env_info.observations.nest(steps.buffer.obs)["agent"]).ravel()
    pieces, seen = [], set()
    for rows in sorted(episodes, key=lambda rows: (rows[0] not in late, rows[0])):
        first = int(rows[0])
        stream = first % n, int(agents[first])
        was_running = steps.before.lengths[first % n] > 0 and (takes_turns or first < n)
        pieces.append(Piece(stream, rows, stream not in seen and (first in late or was_running)))
        seen.add(stream)
    return pieces
