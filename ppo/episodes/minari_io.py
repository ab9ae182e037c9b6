"""To and from the local datasets of Minari, the offline-RL library."""

import contextlib
import dataclasses
import itertools
import os
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from ppo.episodes.storage import SPACES, checked
from ppo.episodes.trajectory import Episodes, Trajectory, in_episode
from ppo.errors import InputError, RunError, missing_package, suggest
from ppo.interfaces import Info, Settings
from ppo.redaction import missing_secrets, redacted
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.utils.nested import Nested, map_leaves, nest, rows
from ppo.utils.plain import pack, unpack
from ppo.vector.buffer import NUMBER

# Our entry in a dataset's metadata: the environment's name, and the keys as they were, in order.
NOTES = "brisk_ppo"


def to_minari(episodes: Iterable[Trajectory], dataset_id: str, **metadata: object) -> Any:
    """Create a dataset such as "cartpole/expert-v0", losslessly, and return it.

    `metadata` goes to `minari.create_dataset_from_buffers`: `env`, `author` and so on.
    """
    minari, episodes = _minari(), checked(episodes)
    keywords: Settings = {"jpeg_encoding": False, "data_format": "hdf5", **metadata}
    infos = [_info_arrays(episode.infos or [{}]) for episode in episodes]
    buffers = [_buffer(minari, k, episode, infos[k]) for k, episode in enumerate(episodes)]
    with _creating(minari, dataset_id), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is (set to )?None")  # one for each optional field
        notes = {"env": episodes.env, "infos": dict.fromkeys(itertools.chain(*infos))}
        for name, space in _spaces(episodes, keywords).items():
            keywords[name], notes[name] = _as_stored(space), nest(space, itertools.repeat(None))
        keywords |= {k: _without_secrets(keywords[k]) for k in ("env", "eval_env") if k in keywords}
        dataset = minari.create_dataset_from_buffers(dataset_id, buffers, **keywords)
        dataset.storage.update_metadata({NOTES: pack(notes, "", {})})
    return dataset


def from_minari(dataset: Any) -> Episodes:
    """The episodes of a `MinariDataset`, or of the local dataset with this id."""
    minari = _minari()
    if isinstance(dataset, str):
        try:
            dataset = minari.load_dataset(dataset)
        except (FileNotFoundError, ValueError):
            nearest = suggest(dataset, minari.list_local_datasets())
            raise InputError(f"Minari has no local dataset {dataset!r}.{nearest}") from None
    notes = unpack(dataset.storage.metadata.get(NOTES, {}), {})
    obs_keys, action_keys = map(notes.get, SPACES)
    observations = ObservationLayout(_restored(dataset.observation_space, obs_keys))
    actions = ActionLayout(_restored(dataset.action_space, action_keys))
    episodes = Episodes(observation_space=observations.space, action_space=actions.space)
    episodes.env = dataset.env_spec.id if dataset.env_spec else notes.get("env")
    metadata = dataset.storage.get_episode_metadata(dataset.episode_indices)
    for index, (data, about) in enumerate(zip(dataset.iterate_episodes(), metadata, strict=True)):
        with in_episode(index):
            obs, acts = _restored(data.observations, obs_keys), _restored(data.actions, action_keys)
            episode = Trajectory(
                nest(observations.space, observations.split(obs)),
                nest(actions.space, actions.split(acts)),
                data.rewards,
                _step_infos(_restored(data.infos, notes.get("infos")), len(data.rewards)),
                data.terminations[-1],
                seed=about.get("seed"),
            )
        episodes.append(episode)
    return episodes


@contextlib.contextmanager
def _creating(minari: ModuleType, dataset_id: str) -> Iterator[None]:
    """Leave a whole new dataset or none. Minari makes the folder before it checks anything."""
    try:
        minari.dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (ValueError, TypeError):
        raise InputError(
            f"a dataset's id is like cartpole/expert-v0, not {dataset_id!r}."
        ) from None
    folder = minari.storage.get_dataset_path(dataset_id)
    if os.path.lexists(folder):
        raise InputError(f"the dataset {dataset_id!r} already exists. Choose another version.")
    with contextlib.ExitStack() as undo:
        undo.callback(shutil.rmtree, folder, ignore_errors=True)
        try:
            yield
        except InputError:
            raise
        except (ValueError, TypeError, AssertionError, gym.error.Error) as error:
            raise InputError(f"Minari refused {dataset_id!r}: {error}") from error
        except OSError as error:
            raise RunError(f"can't write {folder}: {error.strerror or error}.") from error
        undo.pop_all()


def _spaces(episodes: Episodes, keywords: Settings) -> dict[str, gym.Space]:
    """Those that were given, or else the episodes' own, or else the environment's."""
    spaces = {name: keywords.get(name) or getattr(episodes, name) for name in SPACES}
    if all(spaces.values()):
        return spaces
    if (env := keywords.get("env")) is None:
        raise InputError(
            "Minari needs the spaces: pass env, or observation_space and action_space."
        )
    with contextlib.nullcontext(env) if isinstance(env, gym.Env) else gym.make(env) as made:
        return {name: space or getattr(made, name) for name, space in spaces.items()}


def _without_secrets(env: Any) -> object:
    """Minari stores the spec of an environment, which has its arguments."""
    spec = gym.spec(env) if isinstance(env, str) else getattr(env, "spec", env)
    if not isinstance(spec, EnvSpec) or not missing_secrets(kwargs := redacted(spec.kwargs), ""):
        return env
    stand_in: gym.Env = gym.Env()  # given a spec alone, Minari would make it
    stand_in.spec = dataclasses.replace(spec, kwargs=kwargs)
    return stand_in


def _minari() -> ModuleType:
    try:
        import h5py  # noqa: F401
        import minari
        import minari.data_collector
    except ImportError:
        raise missing_package("Minari", "minari[hdf5]") from None
    return minari


def _buffer(minari: ModuleType, index: int, episode: Trajectory, infos: Info) -> object:
    is_last = np.arange(len(episode)) == len(episode) - 1
    return minari.data_collector.EpisodeBuffer(
        id=index,
        seed=episode.seed,
        observations=_as_stored(episode.obs),
        actions=_as_stored(episode.acts),
        rewards=episode.rews,
        terminations=is_last & episode.terminal,
        truncations=is_last & (not episode.terminal),
        infos=_as_stored(infos),
    )


def _info_arrays(infos: list[Info]) -> dict[str, np.ndarray]:
    """The numbers that every step has. Minari's first row is the reset's, which here is zeros."""
    arrays = {}
    for key, first in infos[0].items():
        values: list[Nested] = [info.get(key) for info in infos]
        numeric = (isinstance(v, (*NUMBER, np.ndarray)) for v in values)
        if isinstance(key, str) and all(numeric) and len(set(map(np.shape, values))) == 1:
            arrays[key] = np.array([np.zeros_like(first), *values])
    return arrays


def _step_infos(infos: Nested, steps: int) -> list[Info] | None:
    if not infos:
        return None
    if isinstance(infos, list):
        return infos[-steps:]
    last = map_leaves(lambda values: values[-steps:], infos)
    try:
        return [rows(last, t) for t in range(steps)]
    except IndexError:
        raise InputError(f"infos has fewer entries than its {steps} steps") from None


def _as_stored(tree: Nested) -> Nested:
    """A space or its values, under keys that Minari can store.

    It sorts keys, takes only text, and reads a slash as a folder.
    """
    if isinstance(tree, Mapping):
        parts = {_stored_key(key): _as_stored(part) for key, part in tree.items()}
        if len(parts) < len(tree):
            raise InputError(f"Minari can't tell the keys {list(tree)} apart: rename one.")
        return _like(tree, parts)
    if isinstance(tree, tuple | spaces.Tuple):
        return _like(tree, tuple(map(_as_stored, tree)))
    return tree


def _restored(tree: Nested, keys: Nested) -> Nested:
    """Undo `_as_stored`. `keys` is the tree as it was, with None for each leaf."""
    if isinstance(keys, tuple):
        return _like(tree, tuple(map(_restored, tree, keys)))
    if not (keys and isinstance(tree, Mapping)):
        return tree
    rest = dict(tree.items())
    present = [key for key in keys if _stored_key(key) in rest]  # episodes differ in their infos
    parts = {key: _restored(rest.pop(_stored_key(key)), keys[key]) for key in present}
    return _like(tree, parts | rest)


def _stored_key(key: object) -> str:
    if not isinstance(key, str | int) or key in ("", "."):
        raise InputError(f"Minari can't store the key {key!r}: rename it.")
    return str(key).replace("/", "%2F")


def _like(tree: Nested, parts: Nested) -> Nested:
    if isinstance(tree, spaces.Dict):
        return spaces.Dict(list(parts.items()))  # given as pairs, which keep their order
    return spaces.Tuple(parts) if isinstance(tree, spaces.Tuple) else parts
