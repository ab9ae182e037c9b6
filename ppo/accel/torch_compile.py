"""Run a step on a CPU through `torch.compile`."""

import contextlib
import threading
import time
import warnings
from collections.abc import Hashable, Iterator

import torch
from torch import nn

from ppo.accel.effects import Effects, modules_of
from ppo.accel.failures import UncheckedError
from ppo.accel.guarded import Direct, Guarded, Step
from ppo.accel.layers import quicker_class
from ppo.errors import notice
from ppo.nn.trunk import Trunk
from ppo.utils.nested import Nested

# The guards find a stale value more surely than a later comparison would, and more quickly.
GUARDED_CALLS = 1, 64, 512
CHECKED_EVERY = 1024  # gradient steps, and also whenever there is new code
REMINDER_SECONDS = 15
# The methods of the recurrent modules, in classes that torch doesn't know.
TWINS: dict[type, type] = {
    kind: type(kind.__name__, (nn.RNNBase,), dict(vars(kind))) for kind in (nn.RNN, nn.GRU, nn.LSTM)
}


class TorchCompile:
    """Torch's guards choose the code at the first call of a rollout or update.

    Most later calls go straight to that code, if the guards have passed it for inputs like theirs.
    """

    title = "its compiled code"
    checks = (0,)
    # It rounds differently, and now and then that tips a choice or a clipped ratio.
    tolerance, tries = 1e-2, 3

    def __init__(self, name: str, rows_vary: bool) -> None:
        self._name, self._rows_vary = name, rows_vary
        self._by_hooks: dict[tuple[int, ...], Guarded] = {}
        self._passed: set[tuple[Direct | None, Hashable]] = set()  # with the inputs' layout
        self._last_checked = -1

    def begin(self, owner: object) -> None:
        modules = modules_of(owner)
        # Torch doesn't notice a module's first hook. Hooks are among the dicts that it holds.
        dicts = [value for m in modules for value in vars(m).values() if isinstance(value, dict)]
        hooks = tuple(map(len, dicts))
        self._is_new = hooks not in self._by_hooks
        if self._is_new:
            self._by_hooks[hooks] = Guarded(self._rows_vary)
        self._guarded, self.stand_ins = self._by_hooks[hooks], StandIns(modules)
        self._direct: Direct | None = None
        self._calls, self._is_steady, self.has_gone_stale = -1, True, False

    def is_due(self, steps_taken: int) -> bool:
        """Whether this update has its check."""
        before, self._last_checked = self._last_checked, steps_taken // CHECKED_EVERY
        return self._is_new or before != self._last_checked

    def follow_changes(self) -> bool:
        """A value that the step may read has changed, so the guards choose at every call."""
        self._is_steady = False
        return True

    def would_skip(self, effects: Effects) -> list[str]:
        """Compiled code repeats a step's changes, but a check would make these twice."""
        return effects.mutated

    def try_out(self, function: Step, inputs: Nested, effects: Effects) -> Nested:
        if not self._is_new:
            return self._run(function, inputs)
        self._is_new = False
        with _announcing(self._name), warnings.catch_warnings(action="ignore"):
            return self._run(function, inputs)

    def run(self, function: Step, inputs: Nested) -> Nested:
        if self._calls >= 0:
            return self._run(function, inputs)
        try:
            with torch.compiler.set_stance("fail_on_recompile"):
                return self._run(function, inputs)
        except RuntimeError as error:  # any other comes again in the check
            self._calls = -1
            raise UncheckedError from error

    def _run(self, function: Step, inputs: Nested) -> Nested:
        self._calls += 1
        direct, layout = self._direct, _layout(inputs)
        should_hold = self._is_steady and (direct, layout) in self._passed
        with self.stand_ins:
            if direct and should_hold and self._calls not in GUARDED_CALLS:
                return direct(function, inputs)
            result, self._direct = self._guarded(function, inputs)
        self.has_gone_stale = bool(direct and should_hold and self._direct is not direct)
        self._passed.add((self._direct, layout))
        return result


class StandIns:
    """Inside `with`, torch sees other modules for those that it won't trace, or runs slowly."""

    def __init__(self, modules: list[nn.Module]) -> None:
        trunks = [m for m in modules if isinstance(m, Trunk) and m.lstm is not None]
        stock = [trunk.lstm for trunk in trunks]
        self.users_layers = [m for m in modules if isinstance(m, nn.RNNBase) and m not in stock]
        others = ((m, TWINS.get(type(m)) or quicker_class(m)) for m in modules if m not in stock)
        self._kinds = [(m, type(m), other) for m, other in others if other]
        self._trunks: list[tuple[dict[str, object], object]] = []
        if trunks:
            from ppo.accel.lstm import stand_in  # which loads numba

            self._trunks = [(vars(trunk), stand_in(trunk.lstm)) for trunk in trunks]

    def __enter__(self) -> None:
        for attributes, lstm in self._trunks:
            attributes["lstm"] = lstm  # hides the module of that name
        for module, _, other in self._kinds:
            module.__class__ = other

    def __exit__(self, *error: object) -> None:
        for attributes, _ in self._trunks:
            del attributes["lstm"]
        for module, kind, _ in self._kinds:
            module.__class__ = kind


def _layout(inputs: Nested) -> Hashable:
    if isinstance(inputs, tuple):
        return tuple(map(_layout, inputs))
    if isinstance(inputs, dict):
        return (*inputs, *map(_layout, inputs.values()))
    return None if inputs is None else (inputs.shape, inputs.stride(), inputs.dtype)


@contextlib.contextmanager
def _announcing(step: str) -> Iterator[None]:
    began, done = time.monotonic(), threading.Event()

    def remind() -> None:
        while not done.wait(REMINDER_SECONDS):
            notice(f"Still compiling, after {time.monotonic() - began:.0f} s.")

    notice(f"Compiling the {step}. That can take a minute, and is cached; --compile off skips it.")
    threading.Thread(target=remind, daemon=True).start()
    try:
        yield
    finally:
        done.set()
