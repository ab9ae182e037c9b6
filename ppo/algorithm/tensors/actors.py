"""Acting on a simulator's tensors, which stay on their device."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ppo.algorithm.tensors.buffer import TensorBuffer
from ppo.engines.compiler import Compiler
from ppo.engines.torch_actor import ActingStep
from ppo.errors import InputError, RunError
from ppo.interfaces import Action, Policy
from ppo.networks.acting import RESULTS, method_name, takes_noise
from ppo.utils.nested import Nested, label, nest
from ppo.vector.buffer import StepBuffer
from ppo.vector.simulators.tensors import shaped

if TYPE_CHECKING:
    from ppo.engines.compiled.actor import CompiledActor


class TensorActor:
    """Made for one rollout. `memory` is what a recurrent policy takes into its next step."""

    def __init__(
        self,
        policy: Policy,
        buffer: TensorBuffer,
        noise: np.ndarray,
        memory: Tensor | None,
        compiler: Compiler,
    ) -> None:
        self._buffer, simulator = buffer, buffer.simulator
        self._noise = torch.as_tensor(noise, device=simulator.device)
        self._policy, self._simulator = policy, simulator
        self._step = ActingStep(policy, simulator.device, compiler)
        self._takes_noise = takes_noise(policy)
        self._extras: dict[str, list[Tensor]] = {}
        self._before: list[Tensor] = []
        self._after: list[Tensor] = []
        shape = simulator.num_envs, getattr(policy, "memory_size", 0)
        if memory is None or memory.shape != shape:
            memory = torch.zeros(shape, device=simulator.device) if shape[1] else None
        self.memory = memory

    def act(self, t: int) -> None:
        """Fill in the buffer's actions, log-probs and values at t."""
        buffer, noise = self._buffer, self._noise[t]
        mask = buffer.masks[t] if self._simulator.masked else None
        leaves = [leaf[t] for leaf in buffer.obs]
        result = self._call(leaves, mask, self.memory, noise, may_compile=t > 0)
        if self.memory is not None:
            self._remember(self.memory, result.get("memory"))
        for name, value in result.items():
            has_rows = isinstance(value, Tensor) and value.shape[:1] == noise.shape[:1]
            if has_rows and name not in (*RESULTS, "memory"):
                self._extras.setdefault(name, []).append(value.clone())
        buffer.actions[t] = self._flat(result["a"])
        buffer.log_probs[t], buffer.values[t] = result["log_pi_a"], result["v"]

    def forget(self, ended: Tensor) -> None:
        if self.memory is not None:
            self.memory = self.memory.masked_fill(ended[:, None], 0)

    def values(self, leaves: list[Tensor], memory: Tensor | None) -> Tensor:
        actions, rows = self._simulator.actions, len(leaves[0])
        noise = torch.zeros(rows, actions.width, device=self._simulator.device)
        mask = noise.new_ones(rows, actions.mask_size).bool() if self._simulator.masked else None
        return self._call(leaves, mask, memory, noise, may_compile=False)["v"]

    def memories_before(self) -> Tensor | None:
        return torch.cat(self._before) if self._before else None

    def memories_after(self, rows: Tensor) -> Tensor | None:
        """What came out of these rows, before any clearing for a new episode."""
        return torch.cat(self._after)[rows] if self._after else None

    def extras(self) -> dict[str, Tensor]:
        """The further outputs of `act` that had a row for each copy, alike at every step."""
        return {
            name: torch.cat(steps)
            for name, steps in self._extras.items()
            if [step.shape for step in steps] == [steps[0].shape] * self._buffer.length
        }

    def _remember(self, before: Tensor, after: object) -> None:
        if not isinstance(after, Tensor) or after.shape != before.shape:
            act = method_name(self._policy, "act")
            raise InputError(f"{act} must return memory of shape {tuple(before.shape)}.")
        self.memory = after.to(before, copy=True)
        self._before.append(before)
        self._after.append(self.memory)

    def _flat(self, actions: Action) -> Tensor:
        layout, rows, parts = self._simulator.actions, self._simulator.num_envs, []
        try:
            for path, leaf, part in zip(
                layout.paths, layout.leaves, layout.split(actions), strict=True
            ):
                batch = shaped(part, (rows, *leaf.shape), label("actions", path))
                parts.append(batch.reshape(rows, -1).float())
        except InputError as error:
            act = method_name(self._policy, "act")
            raise InputError(f"{act} returned a wrong a: got {error}.") from None
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]

    def _call(
        self,
        leaves: list[Tensor],
        mask: Tensor | None,
        memory: Tensor | None,
        noise: Tensor,
        may_compile: bool,
    ) -> dict[str, Nested]:
        given = {"mask": mask, "memory": memory, "noise": noise if self._takes_noise else None}
        inputs = {name: tensor for name, tensor in given.items() if tensor is not None}
        states = nest(self._simulator.observations.space, leaves, batch=True)
        return self._step(len(noise), states, inputs, may_compile)


class KernelActor:
    """The compiled engine's actor, for a simulator on the CPU. It writes into the same memory."""

    memory = None

    def __init__(self, actor: "CompiledActor", buffer: TensorBuffer, noise: np.ndarray) -> None:
        self._actor = actor
        self._act = actor.bind(StepBuffer([tensor.numpy() for tensor in buffer.as_steps()]), noise)

    def act(self, t: int) -> None:
        if not self._act(t):
            raise RunError(
                "the policy gave a NaN or infinite action.\nIts weights have diverged: lower --lr."
            )

    def forget(self, ended: Tensor) -> None:
        pass

    def values(self, leaves: list[Tensor], memory: Tensor | None) -> Tensor:
        return torch.from_numpy(self._actor.values([leaf.numpy() for leaf in leaves]))

    def memories_before(self) -> Tensor | None:
        return None

    def memories_after(self, rows: Tensor) -> Tensor | None:
        return None

    def extras(self) -> dict[str, Tensor]:
        return {}
