"""Episodes in one safetensors file, as `docs/files.md` describes, and in other tools' arrays."""

import itertools
import pickle
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ppo.config.parsing import count, optional
from ppo.config.settings import parse_value
from ppo.episodes.trajectory import Episodes, Trajectory, as_arrays, in_episode, lay_out
from ppo.errors import InputError, RunError, describe
from ppo.interfaces import Action, Info, Observation, PathLike, State
from ppo.redaction import redacted, redacted_message
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.spaces.serial import decode_space, encode_space
from ppo.storage.archive import read_archive, write_archive
from ppo.storage.locations import no_such_run
from ppo.utils.files import expand_path
from ppo.utils.nested import Nested, label, map_leaves, rows, walk
from ppo.utils.plain import can_pack
from ppo.vector.buffer import NUMBER

KIND = "set of episodes"
SPACES = "observation_space", "action_space"

ARRAY_NAMES = "observations", "actions", "rewards"


def save_episodes(episodes: Iterable[Trajectory], path: PathLike) -> None:
    """Write trajectories atomically. An info's value that isn't plain data is kept as its repr."""
    episodes = checked(episodes)
    content: State = {
        "env": episodes.env,
        "lengths": np.array([len(episode) for episode in episodes]),
        "terminals": np.array([episode.terminal for episode in episodes]),
        "seeds": [episode.seed for episode in episodes],
        "has_infos": np.array([episode.infos is not None for episode in episodes]),
        "infos": _by_key([info for e in episodes for info in e.infos or [{}] * len(e)]),
    }
    for name in ("obs", "acts", "rews"):
        each = (getattr(episode, name) for episode in episodes)
        content[name] = map_leaves(lambda *parts: np.concatenate(parts), *each)
    for name in SPACES:
        space = getattr(episodes, name)
        content[name] = None if space is None else encode_space(space)
    path = expand_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_archive(path, KIND, content)
    except OSError as error:
        raise RunError(f"can't write {path}: {error.strerror}.") from error


def load_episodes(path: PathLike) -> Episodes:
    path = expand_path(path)
    if not path.is_file():
        raise InputError(f"{path} is a folder, not a file.") if path.exists() else no_such_run(path)
    content = read_archive(path, KIND)
    try:
        return _split(content)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is corrupt: {error}") from None


def checked(trajectories: Iterable[Trajectory]) -> Episodes:
    """The trajectories as `Episodes`, once they are known to agree with each other."""
    episodes = trajectories if isinstance(trajectories, Episodes) else Episodes(trajectories)
    if not episodes:
        raise InputError("there are no episodes.")
    for index, episode in enumerate(episodes):
        with in_episode(index):
            if not isinstance(episode, Trajectory):
                raise InputError(f"a {type(episode).__name__} is not a Trajectory")
            episode.__post_init__()  # its fields may have been changed since it was made
            for name in ("obs", "acts"):
                first, found = (_shapes(name, getattr(e, name)) for e in (episodes[0], episode))
                if found != first:
                    raise InputError(f"its steps have shapes {found}, and episode 0's {first}")
    if episodes.observation_space is not None and episodes.action_space is not None:
        observations = ObservationLayout(episodes.observation_space)
        actions = ActionLayout(episodes.action_space)
        episodes.observation_space, episodes.action_space = observations.space, actions.space
        lay_out(episodes, observations, actions)
    return episodes


def _shapes(name: str, values: Nested) -> dict[str, tuple[int, ...]]:
    return {label(name, path): array.shape[1:] for path, array in walk(values)}


def _split(content: State) -> Episodes:
    spaces: State = {name: content[name] and decode_space(content[name]) for name in SPACES}
    episodes = Episodes(env=content["env"], **spaces)
    ends = list(itertools.accumulate(content["lengths"].tolist()))
    if ends[-1] != len(content["rews"]):
        raise ValueError("its lengths don't add up to its steps")
    infos = _by_step(content["infos"], ends[-1])
    for k, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        with in_episode(k):
            episode = Trajectory(
                rows(content["obs"], slice(start + k, end + k + 1)),
                rows(content["acts"], slice(start, end)),
                content["rews"][start:end],
                infos[start:end] if content["has_infos"][k] else None,
                content["terminals"][k],
                seed=content["seeds"][k],
            )
        episodes.append(episode)
    return episodes


def _by_key(infos: Sequence[Info]) -> list[State]:
    """Infos as columns: for each key, the steps that have it and their values."""
    return [
        {"key": key if can_pack(key) else repr(key), "steps": np.array(steps), **_column(values)}
        for key, (steps, values) in _gathered(infos).items()
    ]


def _gathered(infos: Sequence[Info]) -> dict[object, tuple[Any, list[Nested]]]:
    keys = dict.fromkeys(itertools.chain.from_iterable(infos))
    if sum(map(len, infos)) == len(keys) * len(infos):  # as usual, every step has every key
        return {key: (np.arange(len(infos)), [info[key] for info in infos]) for key in keys}
    columns: dict[object, tuple[Any, list[Nested]]] = {key: ([], []) for key in keys}
    for step, info in enumerate(infos):
        for key, value in info.items():
            columns[key][0].append(step)
            columns[key][1].append(value)
    return columns


def _column(values: list[Nested]) -> State:
    """One array where the values are alike, since a list in the metadata is slow and limited."""
    kinds = set(map(type, values))
    if kinds == {dict}:
        return {"columns": _by_key(values)}
    are_numbers = all(issubclass(kind, NUMBER) for kind in kinds)
    are_alike = kinds == {np.ndarray} and len({(v.shape, v.dtype) for v in values}) == 1
    if (are_numbers or are_alike) and (array := np.array(values)).dtype.kind in "biuf":
        return {"array": array, "python": kinds <= {bool, int, float}}
    return {"list": list(map(_storable, values))}


def _storable(value: Nested) -> Nested:
    """An info may quote a secret that its environment was given."""
    value = value if can_pack(value) else repr(value)
    return redacted_message(value) if isinstance(value, str) else redacted(value)


def _by_step(columns: list[State], steps: int) -> list[Info]:
    infos: list[Info] = [{} for _ in range(steps)]
    for column in columns:
        if "columns" in column:
            values = _by_step(column["columns"], len(column["steps"]))
        elif "array" in column:
            values = column["array"].tolist() if column["python"] else column["array"]
        else:
            values = column["list"]
        for step, value in zip(column["steps"].tolist(), values, strict=True):
            infos[step][column["key"]] = value
    return infos


def convert_trajs(filename: PathLike, traj_len: int | None, *, trust: bool = False) -> Episodes:
    """Trajectories of at most `traj_len` steps, from `observations`, `actions` and `rewards`.

    Each has one row an episode, and missing rewards are zero. Where an episode has only as many
    observations as actions, its last action is dropped: what followed it is unknown. The file is
    an .npz, or with `trust=True` a pickle, whose loading can run any code.
    """
    limit = parse_value("traj_len", traj_len, optional(count(1)))
    data = _read_arrays(expand_path(filename), trust)
    for name in ("observations", "actions"):
        if name not in data:
            raise InputError(f"{filename} has no {name!r}, only {list(data)}.")
    given = {name: data[name] for name in ARRAY_NAMES if name in data}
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


def _read_arrays(path: Path, trust: bool) -> Mapping[str, Nested]:
    refusal = InputError(
        f"{path} is not an .npz file of plain arrays. If it is a pickle or holds one, loading it "
        "can run any code: pass trust=True to convert_trajs only if you trust it."
    )
    try:
        with path.open("rb") as file:
            if zipfile.is_zipfile(file):
                with np.load(path, allow_pickle=trust) as archive:
                    return {name: name in ARRAY_NAMES and archive[name] for name in archive.files}
            if not trust:
                raise refusal
            file.seek(0)
            data = pickle.load(file)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror or error}.") from None
    except Exception as error:
        if isinstance(error, ValueError) and not trust:  # as for an array of objects
            raise refusal from None
        raise InputError(f"{path} is corrupt, or of another format: {describe(error)}") from None
    if isinstance(data, list) and data and all(isinstance(item, Mapping) for item in data):
        data = {name: [item.get(name) for item in data] for name in data[0]}  # a dict an episode
    if not isinstance(data, Mapping):
        raise InputError(f"{path} holds a {type(data).__name__}, where a dict of arrays is due.")
    return data
