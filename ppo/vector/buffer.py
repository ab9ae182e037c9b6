"""The buffer that stepping writes into. Its arrays live where the environment's do."""

import copy
import itertools
import math
import mmap
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, TypedDict

import numpy as np
from numpy.typing import DTypeLike

from ppo.interfaces import Array, Info, Numbers, State
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.spaces.tree import end_to_end

NUMBER = (float, int, np.floating, np.integer, np.bool_)
PLAIN = frozenset({float, int, bool, np.float64, np.float32})
MUTABLE = (np.ndarray, list, dict)
ALIGNMENT = 64
OUTCOMES = np.float64, bool, bool, bool  # the dtypes of rewards, terminated, truncated, invalid

Flags: TypeAlias = np.ndarray | None  # one for each environment, or None for them all
Specs: TypeAlias = list[tuple[tuple[int, ...], DTypeLike]]  # the shape and dtype of each array


# What an episode began from: the latest seed and, unless this is that seed's first episode, the
# states of the environment's own generators and of the global ones. Where it has them, also the
# states of the generators nested in its attributes, and of the wrappers that learn.
Start = TypedDict(
    "Start",
    {"seed": int | None, "own": list[object], "global": State, "nested": State, "wrappers": State},
    total=False,
)


class History(NamedTuple):
    """All that it takes to replay an episode."""

    start: Start
    actions: np.ndarray


class Ending(NamedTuple):
    """The true last observation of an episode, and the numbers in its last info."""

    t: int
    env: int
    obs: list[np.ndarray]
    numbers: Numbers


@dataclass
class Events:
    """What happens too seldom, or is too loose, for an array. Keys are the buffer's columns."""

    endings: list[Ending] = field(default_factory=list)
    starts: dict[int, Start | None] = field(default_factory=dict)  # of the latest episodes
    # Infos are kept only on request: MuJoCo, for one, fills them at every step.
    infos: dict[int, Info] = field(default_factory=dict)  # the latest state's
    step_infos: dict[int, list[Info]] = field(default_factory=dict)  # every step's
    masked: int = 0  # where masks were found, as flags: see masks.py
    reset_seconds: float = 0.0  # the part of `step_seconds` that is known to have gone on resets

    def merge(self, other: "Events", t: int, first: int) -> None:
        """Take in the events of a buffer that lies in this one from step `t` and column `first`."""
        self.endings += [Ending(e.t + t, e.env + first, e.obs, e.numbers) for e in other.endings]
        self.starts |= {i + first: start for i, start in other.starts.items()}
        self.infos |= {i + first: info for i, info in other.infos.items()}
        for i, infos in other.step_infos.items():
            self.pad_infos(i + first, t).extend(infos)
        self.masked |= other.masked

    def pad_infos(self, i: int, steps: int) -> list[Info]:
        """Give an empty info to those of the first `steps` steps that have sent none."""
        infos = self.step_infos.setdefault(i, [])
        infos += [{} for _ in range(steps - len(infos))]
        return infos

    def keep_info(self, i: int, info: object) -> None:
        """The info of a step that environment `i` has just taken."""
        self.infos[i] = info = own_info(info)
        self.step_infos.setdefault(i, []).append(info)

    def step_info(self, i: int) -> Info:
        """The info of an environment's latest step, which may have ended an episode."""
        return self.step_infos.get(i, [{}])[-1]


class StepBuffer:
    """T steps of n environments. Step t reads `obs` and `masks` at t, and writes them at t + 1."""

    def __init__(self, arrays: list[Array], first: int = 0) -> None:
        """`first` is the index of its first environment among them all."""
        self.arrays, self.first = arrays, first
        *self.states, self.actions, self.log_probs, self.values = arrays[: -len(OUTCOMES)]
        *self.obs, self.masks = self.states  # these have T + 1 rows
        self.outcomes = arrays[-len(OUTCOMES) :]  # what the environments write, beside the states
        self.rewards, self.terminated, self.truncated, self.invalid = self.outcomes
        self.length, self.num_envs = self.rewards.shape
        self.holds_tensors = not isinstance(self.rewards, np.ndarray)
        self.events = Events()
        self.keeps_starts = True  # of new episodes, without which they can't be replayed
        self.step_seconds = [0.0] * self.length  # for which each step kept the policy waiting
        # If set, only these environments are run, and each stops when its episode ends.
        self.playing: Flags = None
        # Of a recurrent policy: each copy's at present, and what went into each step and came out.
        self.memory: Array | None = None
        self.memories: list[Array] = []  # (T, n, size) each
        self.extras: dict[str, Array] = {}  # a policy's further outputs, (T, n, ...) each

    def columns(self, envs: slice) -> "StepBuffer":
        return StepBuffer([array[:, envs] for array in self.arrays], envs.start)

    def as_numpy(self) -> "StepBuffer":
        """Tensors on the CPU share their memory with the result."""
        return StepBuffer(list(map(on_host, self.arrays))) if self.holds_tensors else self

    def place(self, values: Array) -> Array:
        """An array or a tensor, as this buffer's are."""
        if not self.holds_tensors:
            return on_host(values)
        import torch

        return torch.as_tensor(values, device=self.rewards.device)

    def zeros(self, *shape: int) -> Array:
        """In float32, of this buffer's kind and on its device."""
        return self.values.new_zeros(shape) if self.holds_tensors else np.zeros(shape, np.float32)

    @cached_property
    def end_to_end(self) -> tuple[Any, Any, int]:
        """The rewards, the first leaf from row 1 on, and the length that each copy has in that."""
        rows = self.obs[0][1:]
        rows = rows if rows.ndim > 2 else rows[..., None, None]
        return end_to_end(self.rewards), end_to_end(rows), rows.shape[2]

    def __getstate__(self) -> State:
        """A memoryview can't be pickled or copied."""
        return {name: value for name, value in vars(self).items() if name != "end_to_end"}

    @property
    def dones(self) -> Array:
        return self.terminated | self.truncated

    def memory_into(self, t: int) -> Array | None:
        """The memory, cleared for step t: none of it survives the end of an episode."""
        if self.memory is not None and t:
            self.memory[self.terminated[t - 1] | self.truncated[t - 1] | self.invalid[t - 1]] = 0
        return self.memory

    def void_columns(self) -> list[int]:
        """The environments whose first step never happened."""
        return self.invalid[0].nonzero()[0].tolist()

    def void(self, steps: int | slice, envs: int | slice | np.ndarray) -> None:
        """Mark steps that never happened. They cut the episode, and are not learned from."""
        self.rewards[steps, envs] = 0
        self.terminated[steps, envs] = False
        self.truncated[steps, envs] = self.invalid[steps, envs] = True


def on_host(values: Array) -> np.ndarray:
    if isinstance(values, np.ndarray):
        return values
    is_half = values.dtype.itemsize == 2 and values.is_floating_point()  # NumPy has no bfloat16
    return (values.float() if is_half else values).numpy(force=True)


def rows_of(array: Array) -> Array:
    """From (T, n, ...) to T * n rows."""
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def copy_of(values: Array) -> Array:
    return values.copy() if isinstance(values, np.ndarray) else values.clone()


def array_specs(
    observations: ObservationLayout,
    actions: ActionLayout,
    length: int,
    num_envs: int,
    action_dtype: DTypeLike = np.float32,
) -> Specs:
    states, steps = (length + 1, num_envs), (length, num_envs)
    return [
        *[((*states, *leaf.shape), leaf.dtype) for leaf in observations.leaves],
        ((*states, actions.mask_size), bool),
        ((*steps, actions.width), action_dtype),
        *[(steps, dtype) for dtype in (np.float32, np.float32, *OUTCOMES)],
    ]


def buffer_bytes(specs: Specs) -> int:
    return sum(padded_bytes(*spec) for spec in specs)


def arrays_in(memory: mmap.mmap, specs: Specs, offset: int = 0) -> list[np.ndarray]:
    """They take `buffer_bytes` of it."""
    offsets = itertools.accumulate((padded_bytes(*spec) for spec in specs), initial=offset)
    return [np.ndarray(*spec, memory, start) for spec, start in zip(specs, offsets, strict=False)]


def padded_bytes(shape: tuple[int, ...], dtype: DTypeLike) -> int:
    return -(-math.prod(shape) * np.dtype(dtype).itemsize // ALIGNMENT) * ALIGNMENT


def own_info(info: object) -> Info:
    """An info that later steps can't change."""
    if not info or not isinstance(info, dict):
        return {}
    if PLAIN.issuperset(map(type, info.values())):
        return dict(info)
    return {k: copy.copy(v) if isinstance(v, MUTABLE) else v for k, v in info.items()}
