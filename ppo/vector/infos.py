"""The numbers in infos: an episode's for the metrics, and each step's for `info_keys`."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from ppo.errors import RunError, notice_once, suggest
from ppo.interfaces import Info, Numbers
from ppo.utils.nested import Nested
from ppo.vector.buffer import NUMBER, PLAIN, StepBuffer, on_host

MAX_DEPTH = 4  # which also ends the search of an info that holds itself


def numbers_in(info: object) -> Numbers:
    """The finite numbers. Those in a nested dict are named `outer/inner`."""
    if not info or not isinstance(info, Mapping):
        return {}
    if PLAIN.issuperset(map(type, info.values())):
        numbers = dict(zip(map(str, info), map(float, info.values()), strict=True))
    else:
        # Plain numbers go first, so that they have the columns if there are too few.
        numbers = {str(k): float(v) for k, v in info.items() if isinstance(v, NUMBER)}
        for key in [k for k, v in info.items() if not isinstance(v, NUMBER)]:
            for name, number in _numbers_within(str(key), info[key], MAX_DEPTH):
                numbers.setdefault(name, number)
    if all(map(math.isfinite, numbers.values())):
        return numbers
    return {key: value for key, value in numbers.items() if math.isfinite(value)}


def _numbers_within(name: str, value: Nested, depth: int) -> Iterator[tuple[str, float]]:
    if _is_array(value) and set(value.shape) <= {1}:
        value = value.item()
    if isinstance(value, NUMBER):
        yield name, float(value)
    elif isinstance(value, Mapping) and depth:
        for key, inner in value.items():
            yield from _numbers_within(f"{name}/{key}", inner, depth - 1)


def row_of(infos: Info | Sequence[Info], i: int, count: int) -> Info:
    """One environment's info. `_key`, where present, says which environments have `key`."""
    if not isinstance(infos, dict):
        return dict(infos[i] or {})
    row: Info = {}
    for key, values in infos.items():
        is_flags = isinstance(key, str) and key.startswith("_") and key[1:] in infos
        if is_flags or key in ("final_obs", "final_info"):
            continue
        if f"_{key}" in infos and not infos[f"_{key}"][i]:
            continue
        if isinstance(values, dict):
            row[key] = row_of(values, i, count)
        elif isinstance(values, np.ndarray) and values.shape[:1] == (count,):
            row[key] = values[i].copy() if values.ndim > 1 else values[i]
        elif _is_array(values) and values.shape == (count,):
            row[key] = values[i].item()
    return row


def info_column(buffer: StepBuffer, key: str) -> np.ndarray:
    """(T, n, ...) float32, from the infos that a buffer kept. A step that lacks the key gets 0."""
    each = buffer.events.step_infos
    found = {
        t * buffer.num_envs + i: info[key]
        for i, infos in each.items()
        for t, info in enumerate(infos)
        if key in info
    }
    if not found:
        warn_of_missing_info(key, {k for infos in each.values() for info in infos for k in info})
    try:
        values = np.array([on_host(v) if hasattr(v, "numpy") else v for v in found.values()], "f4")
    except (ValueError, TypeError):
        raise bad_info(key) from None
    if not np.isfinite(values).all():
        raise bad_info(key)
    column = np.zeros((buffer.rewards.size, *values.shape[1:]), np.float32)
    column[list(found)] = values
    return column.reshape(*buffer.rewards.shape, *values.shape[1:])


def warn_of_missing_info(key: str, known: Iterable[object]) -> None:
    hint = suggest(key, set(map(str, known)))
    notice_once(f"warning: no info in a rollout had {key!r}, so it is 0.{hint}")


def bad_info(key: str) -> RunError:
    return RunError(
        f"info[{key!r}] must hold finite numbers, of one shape at every step and in each copy."
    )


def _is_array(value: object) -> bool:
    """Or a tensor, which is known without importing torch."""
    return hasattr(type(value), "item") and hasattr(type(value), "shape")
