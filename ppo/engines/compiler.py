"""Run the torch engine's steps through `torch.compile` or, on a GPU, as CUDA graphs.

Where that can't be done, they run eagerly.
"""

import contextlib
import math
import re
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import torch

from ppo.config.settings import Config, parse_argument
from ppo.engines.graphs import Replay
from ppo.engines.rehearsal import LIBRARIES
from ppo.engines.shortcut import GraphCall
from ppo.errors import InputError, notice
from ppo.interfaces import Numbers, State

if TYPE_CHECKING:
    from ppo.engines.tracing import Versions

T = TypeVar("T")
REMINDER_SECONDS = 15
# Seconds that compiling saves on a small network's steps, and that it takes from an empty cache.
SAVED_IN_GRADIENT, SAVED_IN_ACTING, COMPILING_SECONDS = 1.5e-3, 0.3e-3, 60


def repays_compiling(config: Config) -> bool:
    """From the settings alone, so that a seed's result doesn't depend on the machine's speed."""
    if config.device.startswith("cuda"):
        return True  # a graph is captured in the time of one step
    acting_steps = config.steps / config.num_envs
    minibatches = math.ceil(config.rollout_length * config.num_envs / config.minibatch_size)
    gradient_steps = acting_steps / config.rollout_length * minibatches * config.epochs
    saved = gradient_steps * SAVED_IN_GRADIENT + acting_steps * SAVED_IN_ACTING
    return config.device == "cpu" and saved >= COMPILING_SECONDS


class Compiler:
    """A learner's choice to compile, and the steps that it has compiled.

    The choice is saved with the learner, since a compiled step rounds differently.
    """

    def __init__(self, wanted: str | bool) -> None:
        self.wanted: str = parse_argument("compile", wanted)
        self.is_worth_it = False  # what "auto" stands for
        self.first_seen: Numbers = {}  # the learner's floats, when its step was first compiled
        self._eager: set[str] = set()  # the steps that could not be compiled
        self._compiled: dict[str, Versions] = {}
        self._replays: dict[str, tuple[object, Replay]] = {}  # the last of each step, by its key
        self.versions: Counter[str] = Counter()  # how often each step has been compiled

    @property
    def is_on(self) -> bool:
        return self.wanted == "on" or (self.wanted == "auto" and self.is_worth_it)

    def covers(self, step: str) -> bool:
        return self.wanted == "on" or (self.is_on and step not in self._eager)

    def run(self, step: str, function: Callable[..., T], *args: object) -> T | None:
        """The result of the compiled function, or None if the caller is to go on eagerly.

        Callers take an eager step first, so that a fault of the user's has shown as itself.
        """
        try:
            if step not in self._compiled:
                from ppo.engines.tracing import Versions  # which takes seconds to load

                self._compiled[step] = Versions()
            result: T | None = self._compiled[step].run_if_known(function, *args)
            if result is None:
                self.versions[step] += 1
                with _announcing(step), warnings.catch_warnings(action="ignore"):
                    result = self._compiled[step].compile_and_run(function, *args)
            return result
        except Exception as error:
            self.give_up(step, _reason_for(error), error)
            return None

    def take_call(self, step: str) -> GraphCall | None:
        """What `run` has just run, if a shortcut may repeat it. Every caller of `run` takes it."""
        calls = self._compiled[step].calls if step in self._compiled else []
        return calls.pop() if calls else None

    def replay(
        self, step: str, device: torch.device, *owners: object, key: object = None
    ) -> Replay | None:
        """A new CUDA graph for the step, or the last one while `key` stays the same."""
        if device.type != "cuda" or not self.covers(step):
            return None
        last_key, replay = self._replays.get(step, (None, None))
        if key is None or key != last_key or replay is None or replay.device != device:
            replay = Replay(device, owners, partial(self.give_up, step), replay)
            self._replays[step] = key, replay
        return replay

    def give_up(self, step: str, reason: str, cause: Exception | None = None) -> None:
        if self.wanted == "on":
            raise InputError(
                f"the {step} can't be compiled: {reason}.\nUse --compile auto or off."
            ) from cause
        self._eager.add(step)
        notice(f"note: the {step} runs eagerly, since it can't be compiled: {reason}.")

    def state_dict(self) -> State:
        choices = {"is_worth_it": self.is_worth_it, "eager": sorted(self._eager)}
        return choices | {"first_seen": dict(self.first_seen)}

    def load_state_dict(self, state: State) -> None:
        self.is_worth_it = state.get("is_worth_it", False)
        self._eager = set(state.get("eager", ()))
        self.first_seen = dict(state.get("first_seen", {}))

    def __getstate__(self) -> State:
        return vars(self) | {"_compiled": {}, "_replays": {}}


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


def _reason_for(error: Exception) -> str:
    """Torch's pages of explanation in one line, with the last place in the user's code."""
    text = f"{type(error).__name__}: {error}"
    if "InvalidCxxCompiler" in text:
        return "there is no C++ compiler"
    if re.search("(?i)recompile_?limit", text):
        return "Python values that it reads keep changing"
    places = [f"{file}:{line}" for file, line in re.findall(r'File "(.+)", line (\d+)', text)]
    users = [place for place in places if not place.startswith(LIBRARIES)]
    headline = (str(error).strip().splitlines() or [text])[0].rstrip(".")
    return ", at ".join([headline, *(users or places)[-1:]])
