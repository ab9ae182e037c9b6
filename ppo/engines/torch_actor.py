"""Acting through a policy's own `act` method."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor, nn

from ppo.engines.compiler import ACTING_STEP, Compiler
from ppo.errors import InputError, RunError
from ppo.interfaces import Action, Array, Observation, Policy
from ppo.nn.acting import RESULTS, call_act, method_name, takes_noise
from ppo.nn.batches import device_of, states_tensor, to_numpy
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.utils.nested import Nested, label, map_leaves, nest, walk
from ppo.utils.tensors import fetch, shaped, upload
from ppo.vector.buffer import StepBuffer
from ppo.vector.env_info import EnvInfo
from ppo.vector.flaws import is_usable
from ppo.vector.memory import FirstMemory, RolloutMemory

Result = dict[str, Nested]
PINNED_BYTES = range(2**20, 2**28)  # torch rounds them up to a power of two, and never frees them


class TorchActor:
    """Made for one rollout, whose buffer may hold arrays or tensors.

    Arrays are checked at each step. Tensors are left to their stepper, since a check would wait
    for the device.
    """

    portable = False

    def __init__(
        self, policy: Policy, env_info: EnvInfo, memory: Array | None, compiler: Compiler
    ) -> None:
        self.policy, self._device = policy, device_of(policy)
        self._weights = list(policy.parameters()) if isinstance(policy, nn.Module) else []
        self.weights_device = self._device if self._weights else None
        self._observations, self._actions = env_info.observations, env_info.actions
        self._env_info, self._kept, self._compiler = env_info, memory, compiler
        self._takes_noise = takes_noise(policy)
        self._extras: dict[str, list[Tensor]] = {}
        self._accelerated: Callable[..., Result] = operator.call

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """An array of the buffer. A GPU reads frames from pinned memory with no copy on the way."""
        is_frames = np.dtype(dtype) == np.uint8 and math.prod(shape) in PINNED_BYTES
        if not (is_frames and self._device.type == "cuda"):
            return np.zeros(shape, dtype)
        return torch.empty(shape, dtype=torch.uint8, pin_memory=True).numpy()

    def bind(self, buffer: StepBuffer, noise: np.ndarray) -> Callable[[int], bool]:
        self._buffer, self._noise = buffer, buffer.place(noise)
        device = buffer.rewards.device if buffer.holds_tensors else self._device
        if device.type == "cuda":
            self._accelerated = self._compiler.caller(ACTING_STEP, device, self.policy)
        first = self.first_memory(buffer.num_envs)
        self._memory = RolloutMemory(first, buffer) if first else None
        return self._act

    def first_memory(self, copies: int) -> FirstMemory | None:
        size = getattr(self.policy, "memory_size", 0)
        return FirstMemory.of(size, self._env_info, copies, self._kept) if size else None

    def values(
        self, leaves: list[Array], buffer: StepBuffer, steps: np.ndarray, envs: np.ndarray
    ) -> Array:
        self._buffer, rows = buffer, len(steps)
        memory = buffer.memories[1][steps, envs] if buffer.memories else None
        mask = buffer.place(np.ones((rows, self._actions.mask_size), bool))
        noise = buffer.place(np.zeros((rows, self._actions.width), np.float32))
        states = as_states(self._observations, leaves)
        call = self._accelerated if rows == buffer.num_envs else operator.call
        return buffer.place(self._call(call, states, mask, memory, noise)["v"].clone())

    def _act(self, t: int) -> bool:
        buffer = self._buffer
        leaves, mask = [array[t] for array in buffer.obs], buffer.masks[t]
        if not buffer.holds_tensors and not is_usable(
            self._observations, self._actions, leaves, mask if buffer.events.masked else None
        ):
            return False
        states = as_states(self._observations, leaves)
        memory = self._memory.read(t) if self._memory else None
        result = self._call(self._accelerated, states, mask, memory, self._noise[t])
        buffer.log_probs[t] = buffer.place(result["log_pi_a"])
        buffer.values[t] = buffer.place(result["v"])
        if self._memory and memory is not None:
            self._memory.write(t, self._memory_in(result, memory.shape))
        if len(result) > len(RESULTS):
            self._keep_extras(result)
        try:
            if not buffer.holds_tensors:
                return self._write_usual(result["a"], t) or self._check_and_write(result, t)
            buffer.actions[t] = flat_tensor(self._actions, result["a"], buffer.num_envs)
        except InputError as error:
            raise InputError(f"{self._name} returned a wrong a: {error}") from None
        return True

    @torch.no_grad()
    def _call(
        self,
        call: Callable[..., Result],
        states: Observation,
        mask: Array,
        memory: Array | None,
        noise: Array,
    ) -> Result:
        """The next call may overwrite the results."""
        given = {
            "mask": mask if self._buffer.events.masked else None,
            "memory": memory,
            "noise": noise if self._takes_noise else None,
        }
        inputs = {name: _as_tensor(x) for name, x in given.items() if x is not None}
        act, arguments = partial(_call_act, self.policy, len(noise)), (states, inputs)
        if not self._buffer.holds_tensors and self._device.type != "cpu":
            return fetch(call(act, *map_leaves(partial(upload, device=self._device), arguments)))
        return call(act, *arguments)

    def _write_usual(self, actions: Action, t: int) -> bool:
        """The quick way, for one tensor of finite numbers or of choices that exist."""
        buffer, layout = self._buffer, self._actions
        shape = buffer.num_envs, *layout.leaves[0].shape
        if layout.is_nested or type(actions) is not Tensor or actions.shape != shape:
            return False
        flat = buffer.actions[t]
        flat[:] = buffer.place(actions).reshape(flat.shape)
        if not np.isfinite(
            np.concatenate((flat.ravel(), buffer.log_probs[t], buffer.values[t]))
        ).all():
            return False
        if not layout.mask_size:
            return True
        nearest = np.minimum(np.maximum(np.rint(flat), layout.low), layout.high)
        return not np.count_nonzero(nearest != flat)

    def _check_and_write(self, result: Result, t: int) -> bool:
        for name in ("a", "log_pi_a", "v"):
            arrays = (to_numpy(leaf) for _, leaf in walk(result[name]))
            if any(array.dtype.kind == "f" and not np.isfinite(array).all() for array in arrays):
                if not all(weight.isfinite().all() for weight in self._weights):
                    return False
                raise RunError(f"{self._name} returned NaN or infinity in {name}.")
        actions = map_leaves(to_numpy, result["a"])
        self._buffer.actions[t] = self._actions.flatten(actions, self._buffer.num_envs)
        return True

    def _memory_in(self, result: Result, shape: tuple[int, ...]) -> Array:
        if getattr(result.get("memory"), "shape", None) != shape:
            raise InputError(f"{self._name} must return memory of shape {tuple(shape)}.")
        return result["memory"]

    def _keep_extras(self, result: Result) -> None:
        """The further outputs of `act` that have a row for each copy, alike at every step."""
        buffer = self._buffer
        for name in [name for name in result if name not in (*RESULTS, "memory")]:
            if isinstance(value := result[name], Tensor) and value.shape[:1] == (buffer.num_envs,):
                steps = self._extras.setdefault(name, [])
                steps.append(value.clone())
                if len(steps) == buffer.length and len({step.shape for step in steps}) == 1:
                    buffer.extras[name] = buffer.place(torch.stack(steps))

    @property
    def _name(self) -> str:
        return method_name(self.policy, "act")


def as_states(layout: ObservationLayout, leaves: Sequence[Array]) -> Observation:
    """A batch of a buffer's observations, as a policy takes them."""
    if isinstance(leaves[0], Tensor):
        return nest(layout.space, leaves, batch=True)
    return states_tensor(layout, leaves)


def flat_tensor(layout: ActionLayout, actions: Action, rows: int) -> Tensor:
    parts = []
    for path, leaf, part in zip(layout.paths, layout.leaves, layout.split(actions), strict=True):
        batch = shaped(part, (rows, *leaf.shape), label("actions", path))
        parts.append(batch.reshape(rows, -1).float())
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


def _as_tensor(values: Array) -> Tensor:
    return torch.from_numpy(values) if type(values) is np.ndarray else values


def _call_act(policy: Policy, rows: int, states: Nested, inputs: dict[str, Tensor]) -> Result:
    return call_act(policy, rows, states, **inputs)
