"""Replay a step on a GPU as a CUDA graph, which launches all its kernels in one call."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppo.accel.effects import Effects
from ppo.accel.failures import UncheckedError
from ppo.nn.tracing import tracing
from ppo.utils.importing import without_collecting
from ppo.utils.nested import Nested, map_leaves, walk

CHECKED_FIRST, CHECKED_EVERY = 2, 64  # rollouts or updates


class CudaGraph:
    """A graph holds the Python values and the tensors' addresses that it was captured with.

    So each rollout or update captures its own, and what a callback changes takes effect. That
    costs about one eager step, as it would to find out whether the last graph still holds.
    """

    title = "its CUDA graph"
    # A value that has gone stale shows only in a call after the capture. The first call, which
    # may set things up, is left alone.
    checks = 1, 2, 8, 64, 512
    tolerance, tries = 1e-4, 1  # the kernels are the same
    has_gone_stale = False  # only a comparison can tell

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._first: Any = None  # kept for its memory pool, which the later ones use again
        self._generators: set[torch.Generator] = set()  # those that the step draws from
        self._owner, self._captures, self._needs_stand_in = id(None), 0, False
        self.begin(None)

    def begin(self, owner: object) -> None:
        if id(owner) != self._owner:
            self._owner, self._captures = id(owner), 0
        # Dropping a graph frees its stream's cuBLAS workspace, so it must not follow a capture.
        self._graph: Any = None
        self._inputs: Nested = None
        self._results: Nested = None

    def is_due(self, steps_taken: int) -> bool:
        """Whether this rollout or update has its `checks`."""
        return self._captures < CHECKED_FIRST or not self._captures % CHECKED_EVERY

    def follow_changes(self) -> bool:
        """Whether it can go on, now that a value that the step may read has changed."""
        return False

    def would_skip(self, effects: Effects) -> list[str]:
        return effects.assigned + effects.mutated + effects.on_the_host()

    def try_out(self, function: Callable[..., Nested], inputs: Nested, effects: Effects) -> Nested:
        if self._graph is None:
            own = effects.generators.keys() - set(torch.cuda.default_generators)
            self._generators = {generator for generator in own if generator.device.type == "cuda"}
            with self._on_own_stream(), _without_waiting(), _WithoutWaits() as stand_in:
                function(*inputs)  # libraries set up each stream at its first use
            self._needs_stand_in = stand_in.was_needed
            effects.undo()
            self._capture(function, inputs)
        return self.run(function, inputs)

    def run(self, function: Callable[..., Nested], inputs: Nested) -> Nested:
        if self._graph is None:
            try:
                self._capture(function, inputs)
            except Exception as error:  # the step may have new needs, which a check finds
                raise UncheckedError from error
        if _layout(inputs) != self._layout:
            return function(*inputs)
        map_leaves(lambda fixed, new: fixed.copy_(new), self._inputs, inputs)
        self._graph.replay()
        return self._results

    def _capture(self, function: Callable[..., Nested], inputs: Nested) -> None:
        """No kernel runs here. `torch.cuda.graph` would wait for the GPU, and empty its caches."""
        graph = torch.cuda.CUDAGraph()
        self._inputs, self._layout = map_leaves(torch.clone, inputs), _layout(inputs)
        stand_in = _WithoutWaits() if self._needs_stand_in else contextlib.nullcontext()
        if torch.__version__ < "2.14":  # later ones find the generators by themselves
            for generator in self._generators:
                graph.register_generator_state(generator)
        # An earlier run's graph may be among the garbage, and can't be destroyed during a capture.
        with self._on_own_stream(), without_collecting():
            try:  # from here, since a Ctrl-C that left the capture open would prevent saving
                # Other threads, such as nccl's, go on using the GPU.
                graph.capture_begin(self._first and self._first.pool(), "thread_local")
                with _without_waiting(), stand_in:
                    self._results = function(*self._inputs)
            finally:
                graph.capture_end()
        self._graph, self._first = graph, self._first or graph
        self._captures += 1

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        usual = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(usual)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            usual.wait_stream(self._stream)


@contextlib.contextmanager
def _without_waiting() -> Iterator[None]:
    """A wait for the GPU is an error inside, and so is found before it can break a capture.

    Torch's distributions would wait to check their arguments. In the plain steps they still do.
    """
    mode = torch.cuda.get_sync_debug_mode()
    # That mode calls itself a prototype, and a capturable Adam objects to a rehearsal.
    with warnings.catch_warnings(action="ignore"), tracing():
        try:
            torch.cuda.set_sync_debug_mode("error")
            with torch.autograd.set_multithreading_enabled(False):  # which is quicker
                yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)


class _WithoutWaits(TorchFunctionMode):
    """Stands in for the two calls by which `Normal(mean, 0.5).sample()` would wait for the GPU."""

    was_needed = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        match args:
            case (Tensor() as mean, Tensor() as std) if func is torch.normal and not kwargs:
                if mean.shape == std.shape:
                    self.was_needed = True
                    return (mean + std * mean.new_empty(mean.shape).normal_()).detach()
            case (number,) if func is torch.tensor and type(number) in (int, float):
                self.was_needed = True
                return torch.full((), number, **kwargs or {})
        return func(*args, **kwargs or {})


def _layout(inputs: Nested) -> list[object]:
    return [(path, x.shape, x.dtype) for path, x in walk(inputs) if x is not None]
