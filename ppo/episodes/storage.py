"""Episodes in one safetensors file. `docs/files.md` describes the format."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ppo.episodes.trajectory import Episodes, Trajectory, in_episode, lay_out
from ppo.errors import InputError, RunError
from ppo.interfaces import Info, PathLike, State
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
    return {"list": [value if can_pack(value) else repr(value) for value in values]}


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
