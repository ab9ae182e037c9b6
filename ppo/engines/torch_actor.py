"""Acting through a policy's own `act` method."""

from collections.abc import Callable
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from ppo.engines.compiler import Compiler
from ppo.engines.shortcut import Shortcut
from ppo.engines.transfers import UploadedStates, fetch, upload
from ppo.errors import InputError, RunError
from ppo.interfaces import Observation, Policy
from ppo.networks.acting import RESULTS, call_act, method_name, takes_noise
from ppo.networks.actor_critic import ActorCritic
from ppo.networks.batches import device_of, states_tensor, to_numpy
from ppo.utils.nested import Nested, map_leaves, walk
from ppo.utils.overrides import overridden
from ppo.vector.buffer import StepBuffer
from ppo.vector.flaws import is_usable
from ppo.vector.stepper import EnvInfo

ACTING_STEP = "acting step"


class TorchActor:
    portable = False

    def __init__(
        self, policy: Policy, env_info: EnvInfo, memory: np.ndarray | None, compiler: Compiler
    ) -> None:
        self.policy, self.device = policy, device_of(policy)
        self._step = ActingStep(policy, self.device, compiler)
        self._frames: dict[int, Observation] = {}  # each step's states on a GPU, if they are images
        self.observations, self.actions = env_info.observations, env_info.actions
        self._first_memory = memory
        self._takes_noise = takes_noise(policy)
        self._is_stock = isinstance(policy, ActorCritic) and not overridden(
            policy, ["act", "forward"]
        )
        self._extras: dict[str, dict[int, Nested]] = {}  # by name and step
        # (T + 1, n, size): what goes into each step, before any clearing for a new episode.
        self.memory: np.ndarray | None = None

    def bind(self, buffer: StepBuffer, noise: np.ndarray) -> Callable[[int], bool]:
        self._buffer, self._noise = buffer, noise
        is_plain = not self.actions.is_nested and (self._is_stock or not self.actions.mask_size)
        self._usual_shape = (buffer.num_envs, *self.actions.leaves[0].shape) if is_plain else None
        if size := getattr(self.policy, "memory_size", 0):
            self.memory = np.zeros((buffer.length + 1, buffer.num_envs, size), np.float32)
            if self._first_memory is not None and self._first_memory.shape[1] == size:
                self.memory[0] = self._first_memory
        return self._act

    def memory_into(self, t: int) -> np.ndarray | None:
        """The memory for step t: none of it survives the end of an episode."""
        if self.memory is None or t == 0:
            return None if self.memory is None else self.memory[0]
        buffer = self._buffer
        ended = buffer.terminated[t - 1] | buffer.truncated[t - 1] | buffer.invalid[t - 1]
        return self.memory[t] * ~ended[:, None]

    def values(self, leaves: list[np.ndarray], steps: np.ndarray, envs: np.ndarray) -> np.ndarray:
        """The values of the observations that followed these steps of these environments."""
        memory = None if self.memory is None else self.memory[steps + 1, envs]
        rows = len(leaves[0])
        mask = np.ones((rows, self.actions.mask_size), bool) if self._buffer.events.masked else None
        noise = np.zeros((rows, self.actions.width), np.float32)
        return to_numpy(self._call(leaves, mask, memory, noise)["v"])

    def _act(self, t: int) -> bool:
        buffer = self._buffer
        leaves = [array[t] for array in buffer.obs]
        mask = buffer.masks[t] if buffer.events.masked else None
        if not is_usable(self.observations, self.actions, leaves, mask):
            return False
        result = self._call(leaves, mask, self.memory_into(t), self._noise[t], t)
        buffer.log_probs[t], buffer.values[t] = to_numpy(result["log_pi_a"]), to_numpy(result["v"])
        if len(result) > len(RESULTS) and not self._is_stock:
            self._keep_extras(result, t)
        if not (self._write_usual(result["a"], t) or self._check_and_write(result, t)):
            return False
        if self.memory is not None:
            if np.shape(result.get("memory", ())) != self.memory.shape[1:]:
                act = method_name(self.policy, "act")
                raise InputError(f"{act} must return memory of shape {self.memory.shape[1:]}.")
            self.memory[t + 1] = to_numpy(result["memory"])
        return True

    def _write_usual(self, actions: Nested, t: int) -> bool:
        """Finite numbers in one tensor need no other check, and nor do the stock head's choices."""
        buffer = self._buffer
        if type(actions) is not Tensor or actions.shape != self._usual_shape:
            return False
        buffer.actions[t] = to_numpy(actions).reshape(buffer.num_envs, -1)
        row = buffer.actions[t].ravel(), buffer.log_probs[t], buffer.values[t]
        return bool(np.isfinite(np.concatenate(row)).all())

    def _check_and_write(self, result: dict[str, Nested], t: int) -> bool:
        buffer = self._buffer
        if not self._is_stock:
            self._refuse_nan(result)
        if not np.isfinite(buffer.log_probs[t]).all():
            return False
        try:
            actions = self.actions.flatten(map_leaves(to_numpy, result["a"]), buffer.num_envs)
        except InputError as error:
            raise InputError(
                f"{method_name(self.policy, 'act')} returned a wrong a: {error}"
            ) from None
        buffer.actions[t] = actions
        return True

    def extras(self) -> dict[str, Tensor]:
        """The further outputs of `act` that had a row for each environment at every step."""
        whole = {k: v for k, v in self._extras.items() if len(v) == self._buffer.length}
        return {name: torch.cat(list(steps.values())) for name, steps in whole.items()}

    def uploaded(self, states: Observation) -> UploadedStates | None:
        """`states` are the whole rollout's."""
        return UploadedStates(list(self._frames.values()), states) if self._frames else None

    def _keep_extras(self, result: dict[str, Nested], t: int) -> None:
        for name in [name for name in result if name not in (*RESULTS, "memory")]:
            value, steps = result[name], self._extras.setdefault(name, {})
            has_rows = isinstance(value, Tensor) and value.shape[:1] == (self._buffer.num_envs,)
            if has_rows and all(value.shape == kept.shape for kept in islice(steps.values(), 1)):
                steps[t] = value.to("cpu", copy=True)

    def _refuse_nan(self, result: dict[str, Nested]) -> None:
        for name in ("a", "log_pi_a", "v"):
            arrays = (to_numpy(leaf) for _, leaf in walk(result[name]))
            if any(array.dtype.kind == "f" and not np.isfinite(array).all() for array in arrays):
                raise RunError(
                    f"{method_name(self.policy, 'act')} returned NaN or infinity in {name}."
                )

    @torch.no_grad()
    def _call(
        self,
        leaves: list[np.ndarray],
        mask: np.ndarray | None,
        memory: np.ndarray | None,
        noise: np.ndarray,
        t: int | None = None,
    ) -> dict[str, Nested]:
        given = {"mask": mask, "memory": memory, "noise": noise if self._takes_noise else None}
        inputs = {name: torch.from_numpy(x) for name, x in given.items() if x is not None}
        states = states_tensor(self.observations, leaves)
        if self.device.type == "cpu":
            return self._step(len(leaves[0]), states, inputs, may_compile=bool(t))
        states, inputs = map_leaves(lambda x: upload(x, self.device), (states, inputs))
        if t is not None and self.observations.has_image:
            # A copy, since the policy may work on its input in place.
            self._frames[t] = map_leaves(lambda x: x.clone(), states)
        return fetch(self._step(len(leaves[0]), states, inputs, may_compile=bool(t)))


class ActingStep:
    """The policy's `act` for one rollout: compiled if the compiler covers it, and else eager."""

    def __init__(self, policy: Policy, device: torch.device, compiler: Compiler) -> None:
        self._policy, self._compiler = policy, compiler
        self._replay = compiler.replay(ACTING_STEP, device, policy)
        self._shortcut: Shortcut | None = None

    def __call__(
        self, rows: int, states: Nested, inputs: dict[str, Tensor], may_compile: bool
    ) -> dict[str, Nested]:
        """The next call may overwrite the results."""
        args = self._policy, rows, states, inputs
        if not (may_compile and self._compiler.covers(ACTING_STEP)):
            return _act(*args)
        if self._replay:
            return self._replay(partial(_act, self._policy, rows), states, inputs)
        leaves = [states] if type(states) is Tensor else [leaf for _, leaf in walk(states)]
        leaves += inputs.values()
        if self._shortcut and (result := self._shortcut(leaves)):
            return result
        result = self._compiler.run(ACTING_STEP, _act, *args)
        self._shortcut = Shortcut.of(self._compiler.take_call(ACTING_STEP), leaves, result)
        return result or _act(*args)


def _act(policy: Policy, rows: int, states: Nested, inputs: dict[str, Tensor]) -> dict[str, Nested]:
    return call_act(policy, rows, states, **inputs)
