"""Whether the torch engine's steps are accelerated. Only then is `ppo.accel` loaded."""

import math
import operator
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import nn

from ppo.config.settings import Config, parse_argument
from ppo.errors import InputError, notice
from ppo.interfaces import Numbers, State
from ppo.nn.acting import parts_in

ACTING_STEP = "acting step"
# Seconds that compiling saves on a small network's gradient step, and that it takes at first.
SAVED_WITH_ADAM, SAVED_WITH_MUON, COMPILING_SECONDS = 1.5e-3, 2.1e-3, 30
WIDE_LSTM = 256  # from which torch's own, on all its threads, is as quick as ours or quicker
# Exporting takes some seconds. It saves those on any environment from 60k steps, and long before
# on one that is slow and uneven. It also adds the time of some 20 eager steps to each rollout.
STEPS_FOR_EXPORT, LENGTH_FOR_EXPORT = 20_000, 32
# Gradient steps that a run on a CPU takes, and saves, before it waits for the compiler.
EAGER_STEPS = 2_000


def repays_compiling(config: Config, policy: object, has_sets: bool = False) -> bool:
    """From sizes alone, so that a seed's result doesn't depend on the machine's speed."""
    if config.device.startswith("cuda"):
        return True  # a graph is captured in the time of one step
    has_wide_lstm = any(lstm.hidden_size >= WIDE_LSTM for lstm in parts_in(policy, nn.LSTM))
    if has_wide_lstm or has_sets:  # only the plain step skips the padding of sets
        return False
    rows = config.rollout_length * config.num_envs
    gradient_steps = config.steps / rows * math.ceil(rows / config.minibatch_size) * config.epochs
    saved = SAVED_WITH_MUON if config.muon else SAVED_WITH_ADAM
    return config.device == "cpu" and gradient_steps * saved >= COMPILING_SECONDS


def repays_exporting(config: Config) -> bool:
    return config.steps >= STEPS_FOR_EXPORT and config.rollout_length >= LENGTH_FOR_EXPORT


class Compiler:
    """A learner's choice to compile, and the steps that it has compiled.

    The choice is saved with the learner, since a compiled step rounds differently.
    """

    def __init__(self, wanted: str | bool) -> None:
        self.wanted: str = parse_argument("compile", wanted)
        self.is_worth_it = self.is_worth_exporting = False  # what "auto" stands for
        self.steps_taken = 0  # gradient steps
        self.exported: list[str] = []  # the digest of each acting step that has been
        self.first_seen: Numbers = {}  # the learner's floats, when its step was first compiled
        self._eager: set[str] = set()  # the steps that could not be compiled
        self._distrusted: set[str] = set()  # those that could, but not faithfully
        self.accelerators: dict[object, Any] = {}  # by the step, for `ppo.accel`
        self._replays: dict[str, tuple[object, Any]] = {}  # the last of each step, by its key

    @property
    def is_on(self) -> bool:
        return self.wanted == "on" or (self.wanted == "auto" and self.is_worth_it)

    def covers(self, step: str) -> bool:
        can_try = self.wanted == "on" or (self.is_on and step not in self._eager)
        return can_try and step not in self._distrusted

    def caller(self, step: str, device: torch.device, owner: object = None) -> Callable[..., Any]:
        """Stands for `operator.call` during one rollout. The step runs the code of `owner`."""
        if not self.covers(step):
            return operator.call
        return import_module("ppo.accel.checked").CheckedStep(self, step, device, owner)

    def export(self, actor: object, stepper: Any, episodes: object) -> Any:
        """What acts in the place of a torch actor on the CPU during one rollout, or None."""
        is_wanted = self.wanted == "on" or (self.wanted == "auto" and self.is_worth_exporting)
        is_on_cpu = getattr(actor, "weights_device", None) == torch.device("cpu")
        if not (is_wanted and is_on_cpu) or stepper.on_tensors or ACTING_STEP in self._distrusted:
            return None
        export = import_module("ppo.accel.onnx.acting").Exporting(actor, stepper, episodes, self)
        return export if export.actor else None

    def gradient_step(self, engine: Any) -> Callable[..., None] | None:
        """Stands for the engine's plain step during one update."""
        is_early = self.steps_taken < EAGER_STEPS and engine.device.type == "cpu"
        if not self.is_on or (is_early and self.wanted == "auto"):
            return None
        return import_module("ppo.accel.learning").GradientStep(engine, self)

    def replay(self, step: str, device: torch.device, key: object) -> Callable[..., Any] | None:
        """A `caller` on a GPU alone, which is kept for as long as `key` stays the same."""
        if device.type != "cuda" or not self.covers(step):
            return None
        if (key, device) != self._replays.get(step, (None,))[0]:
            self._replays[step] = (key, device), self.caller(step, device)
        return self._replays[step][1]

    def give_up(self, step: str, reason: str, cause: Exception | None = None) -> None:
        if self.wanted == "on":
            raise InputError(
                f"the {step} can't be compiled: {reason}.\nUse --compile auto or off."
            ) from cause
        self._eager.add(step)
        notice(f"note: the {step} runs eagerly, since it can't be compiled: {reason}.")

    def distrust(self, step: str, reason: str) -> None:
        self._distrusted.add(step)
        notice(f"note: the {step} runs eagerly, since {reason}.")

    def state_dict(self) -> State:
        steps = {"eager": sorted(self._eager), "distrusted": sorted(self._distrusted)}
        choices = {"is_worth_it": self.is_worth_it, "is_worth_exporting": self.is_worth_exporting}
        seen = {"first_seen": dict(self.first_seen), "exported": list(self.exported)}
        return steps | choices | seen | {"steps_taken": self.steps_taken}

    def load_state_dict(self, state: State) -> None:
        self.is_worth_it = state.get("is_worth_it", False)
        self.is_worth_exporting = state.get("is_worth_exporting", self.is_worth_exporting)
        self.steps_taken = state.get("steps_taken", EAGER_STEPS)
        self.exported = list(state.get("exported", ()))
        self._eager, self._distrusted = (set(state.get(k, ())) for k in ("eager", "distrusted"))
        self.first_seen = dict(state.get("first_seen", {}))

    def __getstate__(self) -> State:
        return vars(self) | {"accelerators": {}, "_replays": {}}
