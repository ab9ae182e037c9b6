"""Acting through a policy's own `act` method."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from ppo.errors import InputError
from ppo.interfaces import Policy
from ppo.networks.actor_critic import ActorCritic
from ppo.networks.batches import device_of, states_tensor, to_numpy
from ppo.utils.importing import accepts
from ppo.utils.nested import Nested, map_leaves
from ppo.vector.buffer import StepBuffer
from ppo.vector.flaws import is_usable
from ppo.vector.stepper import EnvInfo

RESULTS = "a", "log_pi_a", "ent", "v"


def call_act(policy: Policy, rows: int, *args: Nested, **extras: Nested) -> dict[str, Nested]:
    """`policy.act` with the extras that are in use, and its three numbers as (rows,)."""
    extras = {name: value for name, value in extras.items() if value is not None}
    try:
        result = policy.act(*args, **extras)
    except TypeError:
        if refused := [name for name in extras if not accepts(policy.act, name)]:
            raise InputError(
                f"the policy's act() must take `{refused[0]}`, which is in use."
            ) from None
        raise
    if isinstance(result, tuple) and not hasattr(result, "_fields"):
        result = dict(zip(RESULTS, result, strict=False))
    elif not isinstance(result, Mapping):
        result = {k: getattr(result, k) for k in (*RESULTS, "memory") if hasattr(result, k)}
    if missing := [name for name in RESULTS if name not in result]:
        raise InputError(f"act() must return {', '.join(RESULTS)}; {missing[0]} is missing.")
    numbers = {name: torch.as_tensor(result[name]) for name in RESULTS[1:]}
    for name, values in numbers.items():
        if values.shape not in ((rows,), (rows, 1)):
            raise InputError(
                f"act() returned {name} of shape {tuple(values.shape)}, where ({rows},) is due. "
                "Sum over the action's dimensions."
            )
    return {**result, **{name: values.reshape(rows) for name, values in numbers.items()}}


class TorchActor:
    portable = False

    def __init__(self, policy: Policy, env_info: EnvInfo, memory: np.ndarray | None) -> None:
        self.policy, self.device = policy, device_of(policy)
        self.observations, self.actions = env_info.observations, env_info.actions
        self._first_memory = memory
        self._takes_noise = isinstance(policy, ActorCritic) and accepts(policy.act, "noise")
        # (T + 1, n, size): what goes into each step, before any clearing for a new episode.
        self.memory: np.ndarray | None = None

    def bind(self, buffer: StepBuffer, noise: np.ndarray) -> Callable[[int], bool]:
        self._buffer, self._noise = buffer, noise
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
        result = self._call(leaves, mask, self.memory_into(t), self._noise[t])
        buffer.log_probs[t], buffer.values[t] = to_numpy(result["log_pi_a"]), to_numpy(result["v"])
        if not np.isfinite(buffer.log_probs[t]).all():
            return False
        buffer.actions[t] = self.actions.flatten(map_leaves(to_numpy, result["a"]), buffer.num_envs)
        if self.memory is not None:
            self.memory[t + 1] = to_numpy(result["memory"])
        return True

    @torch.no_grad()
    def _call(
        self,
        leaves: list[np.ndarray],
        mask: np.ndarray | None,
        memory: np.ndarray | None,
        noise: np.ndarray,
    ) -> dict[str, Tensor]:
        inputs = {"mask": mask, "memory": memory, "noise": noise if self._takes_noise else None}
        states = states_tensor(self.observations, leaves)
        states, extras = map_leaves(
            lambda x: torch.as_tensor(x, device=self.device), (states, inputs)
        )
        return call_act(self.policy, len(leaves[0]), states, **extras)
