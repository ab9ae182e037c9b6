"""Episodes from other tools' files of arrays."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ppo.config.parsing import count, optional
from ppo.config.settings import parse_value
from ppo.episodes.trajectory import Episodes, Trajectory, as_arrays, in_episode
from ppo.errors import InputError, describe
from ppo.interfaces import Action, Observation, PathLike
from ppo.utils.files import expand_path
from ppo.utils.nested import Nested, rows, walk

NAMES = "observations", "actions", "rewards"


def convert_trajs(filename: PathLike, traj_len: int | None, *, trust: bool = False) -> Episodes:
    """Trajectories of at most `traj_len` steps, from `observations`, `actions` and `rewards`.

    Each has one row an episode, and missing rewards are zero. Where an episode has only as many
    observations as actions, its last action is dropped: what followed it is unknown. The file is
    an .npz, or with `trust=True` a pickle, whose loading can run any code.
    """
    limit = parse_value("traj_len", traj_len, optional(count(1)))
    data = _read(expand_path(filename), trust)
    for name in ("observations", "actions"):
        if name not in data:
            raise InputError(f"{filename} has no {name!r}, only {list(data)}.")
    given = {name: data[name] for name in NAMES if name in data}
    total = _count(data["observations"])
    for name, values in given.items():
        if (found := _count(values)) != total:
            raise InputError(
                f"episode {min(found, total)} is in only one of {name} and observations, "
                f"which have {found} and {total} rows."
            )
    episodes = Episodes()
    for index in range(total):
        with in_episode(index):
            fields = {name: as_arrays(rows(values, index), name) for name, values in given.items()}
            episodes.append(_trajectory(**fields)[:limit])
    return episodes


def _trajectory(observations: Observation, actions: Action, rewards: Nested = None) -> Trajectory:
    steps, seen = _count(actions), _count(observations)
    rewards = np.zeros(steps) if rewards is None else rewards
    if seen not in (steps, steps + 1):
        raise InputError(f"observations has {seen} entries, where {steps} actions need {steps + 1}")
    if len(rewards) != steps:
        raise InputError(f"rewards has {len(rewards)} entries, where {steps} actions need {steps}")
    return Trajectory(observations, rows(actions, slice(seen - 1)), rewards[: seen - 1])


def _count(values: Nested) -> int:
    leaf = next(walk(values))[1]
    return len(leaf) if isinstance(leaf, list) or np.ndim(leaf) else 0


def _read(path: Path, trust: bool) -> Mapping[str, Nested]:
    refusal = InputError(
        f"{path} is not an .npz file of plain arrays. If it is a pickle or holds one, loading it "
        "can run any code: pass trust=True to convert_trajs only if you trust it."
    )
    try:
        with path.open("rb") as file:
            if zipfile.is_zipfile(file):
                with np.load(path, allow_pickle=trust) as archive:
                    return {name: name in NAMES and archive[name] for name in archive.files}
            if not trust:
                raise refusal
            file.seek(0)
            data = pickle.load(file)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror or error}.") from None
    except Exception as error:
        if "allow_pickle" in str(error):
            raise refusal from None
        raise InputError(f"{path} is corrupt, or of another format: {describe(error)}") from None
    if isinstance(data, list) and data and all(isinstance(item, Mapping) for item in data):
        data = {name: [item.get(name) for item in data] for name in data[0]}  # a dict an episode
    if not isinstance(data, Mapping):
        raise InputError(f"{path} holds a {type(data).__name__}, where a dict of arrays is due.")
    return data
