"""Replay a step on a GPU as a CUDA graph, which launches all its kernels in one call."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from ppo.engines.rehearsal import attributes, rehearsing, without_waiting
from ppo.utils.nested import Nested, map_leaves, walk

T = TypeVar("T")
GiveUp = Callable[[str, Exception | None], None]


class Replay:
    """Calls a function: first as a rehearsal, then to capture it, and from there on as a graph.

    A graph holds the Python values and the tensors' addresses that it was captured with. So one
    serves for a single rollout or update, and what a callback changes in between takes effect.
    Only `inputs` may differ between calls, and each call overwrites the results of the last.
    """

    def __init__(
        self,
        device: torch.device,
        owners: Sequence[object],
        give_up: GiveUp,
        earlier: "Replay | None",
    ) -> None:
        """`owners` are the objects whose code the function runs. `earlier` is of the same step."""
        self.device, self._owners, self._give_up = device, owners, give_up
        # A graph takes over the memory of the one before it, which must live until then.
        earlier = earlier if earlier and earlier.device == device else None
        self.stream: Any = earlier.stream if earlier else torch.cuda.Stream(device)
        self.graph: Any = earlier.graph if earlier else None
        self._shapes: list[object] | None = None
        self._inputs: Nested = None
        self._results: Any = None
        self._is_eager = False

    def __call__(self, function: Callable[..., T], *inputs: Nested) -> T:
        shapes: list[object] = [(path, x.shape, x.dtype) for path, x in walk(inputs)]
        if self._shapes is None:
            self._shapes = shapes
            return self._rehearse(function, inputs)
        if self._is_eager or shapes != self._shapes:
            return function(*inputs)
        if self._inputs is not None:
            map_leaves(lambda fixed, new: fixed.copy_(new), self._inputs, inputs)
        elif not self._capture(function, inputs):
            return function(*inputs)
        self.graph.replay()
        return self._results

    def _rehearse(self, function: Callable[..., T], inputs: Nested) -> T:
        """On the stream of the capture, since libraries set up each stream at its first use."""
        usual = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(usual)
        try:
            with torch.cuda.stream(self.stream), rehearsing(self._owners) as obstacles:
                result = function(*inputs)
        finally:
            usual.wait_stream(self.stream)
        if obstacles:
            self._stop(obstacles[0], None)
        return result

    def _capture(self, function: Callable[..., object], inputs: Nested) -> bool:
        """No kernel runs here. `torch.cuda.graph` would wait for the GPU, and empty its caches."""
        fixed, graph = map_leaves(lambda x: x.clone(), inputs), torch.cuda.CUDAGraph()
        try:
            with torch.cuda.stream(self.stream), without_waiting():
                self._register_generators(graph)
                # Other threads, such as nccl's, go on using the GPU.
                graph.capture_begin(self.graph and self.graph.pool(), "thread_local")
                try:
                    self._results = function(*fixed)
                finally:
                    graph.capture_end()
        except Exception as error:
            headline = str(error).strip().partition("\n")[0].rstrip(".")
            self._stop(f"capturing its CUDA graph failed: {headline}", error)
            return False
        self.graph, self._inputs = graph, fixed
        return True

    def _register_generators(self, graph: Any) -> None:
        if torch.__version__ < "2.14":  # later ones find them by themselves
            for value in attributes(self._owners).values():
                if isinstance(value, torch.Generator) and value.device.type == "cuda":
                    graph.register_generator_state(value)

    def _stop(self, reason: str, cause: Exception | None) -> None:
        self._is_eager = True
        self._give_up(reason, cause)
