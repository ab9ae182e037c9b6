"""Run a step through an accelerator, for as long as that gives what the plain step gives."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo.accel.cuda_graph import CudaGraph
from ppo.accel.effects import Effects
from ppo.accel.failures import UncheckedError, reason_for
from ppo.accel.guarded import Step
from ppo.accel.torch_compile import TorchCompile
from ppo.engines.compiler import Compiler
from ppo.utils.nested import Nested, walk

SMALLEST_NORM = 0.01  # below it, a tolerance is absolute


class CheckedStep:
    """Made for one rollout or update. `step(function, *inputs)` stands for `function(*inputs)`.

    A check runs the plain step, takes it back, runs the accelerated one, and compares them. If
    they differ, it keeps the plain step's outcome. So a fault in a user's code shows as itself, and
    a failed check costs nothing. The next call may overwrite the results.
    """

    def __init__(
        self,
        compiler: Compiler,
        name: str,
        device: torch.device,
        owner: object,
        around: Callable[[], AbstractContextManager[None]] = nullcontext,
        state: tuple[Nested, ...] = (),
        rows_vary: bool = False,
    ) -> None:
        """The step runs the code of `owner`, and `state` has tensors that it changes.

        `around` encloses each accelerated call. `rows_vary` is about the step's first input.
        """
        self._compiler, self._name, self._owner, self._around = compiler, name, owner, around
        if (key := (name, device, rows_vary)) not in compiler.accelerators:
            made = CudaGraph(device) if device.type == "cuda" else TorchCompile(name, rows_vary)
            compiler.accelerators[key] = made
        self._fast: CudaGraph | TorchCompile = compiler.accelerators[key]
        self._fast.begin(owner)
        self._is_graph = device.type == "cuda"
        self._checks = self._fast.checks if self._fast.is_due(compiler.steps_taken) else ()
        self._state, self._calls, self._misses = state, -1, 0
        self._watch: Effects | None = None  # the owner's variables, as the first check found them

    def __call__(
        self, function: Step, *inputs: Nested, plain: Callable[[], Nested] | None = None
    ) -> Nested:
        """`plain` is the step that `function` must equal, if that is not `function` itself."""
        plain = plain or (lambda: function(*inputs))
        self._calls += 1
        if self._calls < min(self._checks, default=0) or not self._compiler.covers(self._name):
            return plain()
        # Something else, such as an environment, may have changed a value that the step reads.
        if self._watch and self._watch.is_outdated() and not self._fast.follow_changes():
            return plain()
        if not self._misses and self._calls not in self._checks:
            with suppress(UncheckedError):
                return self._run(function, inputs, plain)
        return self._check(function, inputs, plain)

    def _run(self, function: Step, inputs: Nested, plain: Callable[[], Nested]) -> Nested:
        self._watch = self._watch or Effects(self._owner, (), self._is_graph)
        try:
            with self._around():
                result = self._fast.run(function, inputs)
        except UncheckedError:
            raise
        except Exception as error:
            self._give_up(error)
        else:
            if self._fast.has_gone_stale:
                self._compiler.distrust(self._name, "a Python value that it reads keeps changing")
            if self._is_graph and not self._calls and self._watch.has_drawn_on_the_host():
                self._checks = self._fast.checks  # a habit that it didn't have at the last ones
            return result
        return plain()

    def _give_up(self, error: Exception) -> None:
        reason = reason_for(error)
        if isinstance(self._fast, TorchCompile) and self._fast.stand_ins.users_layers:
            # Torch itself compiles none of these, so `--compile on` doesn't insist.
            reason = f"it has a recurrent layer of its own, and can't be compiled: {reason}"
            return self._compiler.distrust(self._name, reason)
        return self._compiler.give_up(self._name, reason, error)

    def _check(self, function: Step, inputs: Nested, plain: Callable[[], Nested]) -> Nested:
        with Effects(self._owner, _leaves(self._state), self._is_graph) as effects:
            result = plain()
        if skipped := self._fast.would_skip(effects):
            self._compiler.distrust(self._name, f"it changes {skipped[0]} in Python")
            return result
        self._watch = self._watch or effects
        expected, keeps_plain = _numbers((result, self._state)), True
        tolerance = max(self._fast.tolerance, 16 * effects.coarsest_rounding)
        try:
            effects.undo()
            with self._around():
                outcome = self._fast.try_out(function, inputs, effects)
            is_same = _agree(_numbers((outcome, self._state)), expected, tolerance)
            # A resumed run has a check more, which must not show in how its weights are rounded.
            keeps_plain = self._is_graph or not is_same
        except Exception as error:
            self._give_up(error)
            return result
        finally:
            if keeps_plain:
                effects.redo()
        self._misses = 0 if is_same else self._misses + 1
        if self._misses >= self._fast.tries:
            self._compiler.distrust(self._name, f"{self._fast.title} gave other results")
        return result if keeps_plain else outcome


def _leaves(value: Any) -> list[Tensor]:
    if isinstance(value, Mapping | tuple | list):
        parts = value.values() if isinstance(value, Mapping) else value
        return [leaf for part in parts for leaf in _leaves(part)]
    return [torch.as_tensor(value)] if isinstance(value, Tensor | np.ndarray | int | float) else []


@torch.no_grad()
def _numbers(outcome: Nested) -> list[Tensor]:
    """Copies, as vectors. A list, such as that of the gradients, is a single one."""
    groups = filter(None, (_leaves(value) for _, value in walk(outcome)))
    return [torch.cat([x.flatten() for x in group]).float().nan_to_num(0, 0, 0) for group in groups]


def _agree(found: list[Tensor], expected: list[Tensor], tolerance: float) -> bool:
    if [tensor.shape for tensor in found] != [tensor.shape for tensor in expected]:
        return False
    pairs = zip(found, expected, strict=True)
    return all(a.dist(b) <= tolerance * (b.norm() + SMALLEST_NORM) for a, b in pairs)
