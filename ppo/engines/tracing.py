"""How `torch.compile` is set up for a step.

Much of this is private to torch. Where a version lacks some of it, the run goes on eagerly.
"""

import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch import _dynamo as dynamo
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting

from ppo.engines.shortcut import GraphCall

T = TypeVar("T")
DYNAMO = {
    "trace_autograd_ops": True,  # the backward pass is in one graph with the forward one
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later would never run
    "allow_rnn": True,
    "recompile_limit": 4,  # code that needs more versions changes its own Python values
}
INDUCTOR = {"compile_threads": 1, "size_asserts": False, "cpp_wrapper": True}
INLINED_PRODUCTS = 2**16


class Versions:
    """Of one step. At each call, torch checks which of them still holds."""

    def __init__(self) -> None:
        from ppo.engines import traced_lstm  # noqa: F401 (it registers itself)

        # Torch keeps versions by the code object. With one of its own, a run is the same whatever
        # ran before it in the process.
        own = types.FunctionType(_if_compiled.__code__.replace(), globals())
        self.run_if_known = dynamo.run(own)
        compiled = torch.compile(own, fullgraph=True, dynamic=False, backend=self._backend)
        self.compile_and_run = dynamo.config.patch(DYNAMO)(compiled)
        self.calls: list[GraphCall] = []  # until the caller takes them

    def _backend(self, module: fx.GraphModule, inputs: list[Tensor]) -> object:
        is_pure, graph, calls = _is_pure(), _inductor(module, inputs), self.calls

        def noted(*args: object) -> object:
            calls.append(GraphCall(graph, args, graph(*args)))
            return calls[-1].outputs

        return noted if is_pure else graph


def _is_pure() -> bool:
    """Whether the code that has just been traced leaves Python's objects and `random` alone."""
    traced = InstructionTranslator.current_tx().output
    changed = traced.side_effects._get_modified_vars()  # noqa: SLF001
    older = AttributeMutationExisting | ValueMutationExisting
    return not (traced.random_calls or any(isinstance(v.mutation_type, older) for v in changed))


def _if_compiled(function: Callable[..., T], *args: object) -> T | None:
    return function(*args) if torch.compiler.is_compiling() else None


def _inductor(module: fx.GraphModule, inputs: list[Tensor]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    _inline_sampling(module.graph)
    if not torch.is_grad_enabled():
        _inline_small_layers(module.graph)
    module.recompile()
    return compile_fx(module, inputs, config_patches=INDUCTOR)


def _inline_sampling(graph: fx.Graph) -> None:
    """Inductor leaves `Normal.sample()` to Python, where it takes as long as all the rest."""
    for node in graph.find_nodes(op="call_function", target=torch.normal):
        if not node.kwargs and list(map(_shape, node.args)) == [_shape(node)] * 2:
            with graph.inserting_before(node):
                noise = graph.call_function(torch.randn_like, node.args[:1])
                sample = graph.call_function(torch.addcmul, (*node.args, noise))
            node.target, node.args = torch.detach, (sample,)


def _inline_small_layers(graph: fx.Graph) -> None:
    """On a few rows, calling BLAS takes longer than the sums, which Inductor can write itself."""
    for node in graph.find_nodes(op="call_function", target=torch.nn.functional.linear):
        tensors = [_example(node), *map(_example, node.args[:2])]
        if not node.kwargs and all(x is not None and x.dtype == torch.float32 for x in tensors):
            products = tensors[0].numel() * tensors[2].shape[-1]
            if type(products) is int and products <= INLINED_PRODUCTS and tensors[2].ndim == 2:
                node.target = _linear_as_sums


def _linear_as_sums(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    sums = (x.unsqueeze(-2) * weight).sum(-1)
    return sums if bias is None else sums + bias


def _example(node: object) -> Any:
    return getattr(node, "meta", {}).get("example_value")


def _shape(node: object) -> torch.Size | None:
    return getattr(_example(node), "shape", None)
