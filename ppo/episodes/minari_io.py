"""To and from the local datasets of Minari, the offline-RL library."""

import warnings
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import numpy as np

from ppo.episodes.storage import checked
from ppo.episodes.trajectory import Episodes, Trajectory, in_episode
from ppo.errors import InputError, missing_package, suggest
from ppo.interfaces import Info
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.utils.nested import Nested, map_leaves, nest, rows
from ppo.vector.buffer import NUMBER


def to_minari(episodes: Iterable[Trajectory], dataset_id: str, **metadata: object) -> Any:
    """Create a dataset such as "cartpole/expert-v0", losslessly, and return it.

    `metadata` goes to `minari.create_dataset_from_buffers`: `env`, `author` and so on.
    """
    minari, episodes = _minari(), checked(episodes)
    spaces = {name: getattr(episodes, name) for name in ("observation_space", "action_space")}
    keywords = {"jpeg_encoding": False, "data_format": "hdf5", **spaces, **metadata}
    if keywords.get("env") is None and any(keywords[name] is None for name in spaces):
        raise InputError(
            "Minari needs the spaces: pass env, or observation_space and action_space."
        )
    buffers = [_buffer(minari, index, episode) for index, episode in enumerate(episodes)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is (set to )?None")  # one for each optional field
        try:
            return minari.create_dataset_from_buffers(dataset_id, buffers, **keywords)
        except (ValueError, TypeError) as error:
            raise InputError(f"Minari refused {dataset_id!r}: {error}") from error


def from_minari(dataset: Any) -> Episodes:
    """The episodes of a `MinariDataset`, or of the local dataset with this id."""
    minari = _minari()
    if isinstance(dataset, str):
        try:
            dataset = minari.load_dataset(dataset)
        except (FileNotFoundError, ValueError):
            nearest = suggest(dataset, minari.list_local_datasets())
            raise InputError(f"Minari has no local dataset {dataset!r}.{nearest}") from None
    observations = ObservationLayout(dataset.observation_space)
    actions = ActionLayout(dataset.action_space)
    episodes = Episodes(observation_space=observations.space, action_space=actions.space)
    episodes.env = dataset.env_spec and dataset.env_spec.id
    metadata = dataset.storage.get_episode_metadata(dataset.episode_indices)
    for index, (data, about) in enumerate(zip(dataset.iterate_episodes(), metadata, strict=True)):
        with in_episode(index):
            episode = Trajectory(
                nest(observations.space, observations.split(data.observations)),
                nest(actions.space, actions.split(data.actions)),
                data.rewards,
                _step_infos(data.infos, len(data.rewards)),
                data.terminations[-1],
                seed=about.get("seed"),
            )
        episodes.append(episode)
    return episodes


def _minari() -> ModuleType:
    try:
        import h5py  # noqa: F401
        import minari
        import minari.data_collector
    except ImportError:
        raise missing_package("Minari", "minari[hdf5]") from None
    return minari


def _buffer(minari: ModuleType, index: int, episode: Trajectory) -> object:
    is_last = np.arange(len(episode)) == len(episode) - 1
    return minari.data_collector.EpisodeBuffer(
        id=index,
        seed=episode.seed,
        observations=episode.obs,
        actions=episode.acts,
        rewards=episode.rews,
        terminations=is_last & episode.terminal,
        truncations=is_last & (not episode.terminal),
        infos=_info_arrays(episode.infos or [{}]),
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
