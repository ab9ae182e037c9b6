"""How `torch.compile` is set up for a step.

Much of this is private to torch. Where a version lacks some of it, the run goes on eagerly.
"""

import types
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import _dynamo as dynamo
from torch import fx

T = TypeVar("T")
DYNAMO = {
    "trace_autograd_ops": True,  # the backward pass is in one graph with the forward one
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later would never run
    "allow_rnn": True,
    "recompile_limit": 4,  # code that needs more versions changes its own Python values
}
INDUCTOR = {"compile_threads": 1, "size_asserts": False, "cpp_wrapper": True}


class Versions:
    """Of one step. At each call, torch checks which of them still holds."""

    def __init__(self) -> None:
        from ppo.engines import traced_lstm  # noqa: F401 (it registers itself)

        # Torch keeps versions by the code object. With one of its own, a run is the same whatever
        # ran before it in the process.
        own = types.FunctionType(_if_compiled.__code__.replace(), globals())
        self.run_if_known = dynamo.run(own)
        compiled = torch.compile(own, fullgraph=True, dynamic=False, backend=_inductor)
        self.compile_and_run = dynamo.config.patch(DYNAMO)(compiled)


def _if_compiled(function: Callable[..., T], *args: object) -> T | None:
    return function(*args) if torch.compiler.is_compiling() else None


def _inductor(module: fx.GraphModule, inputs: list[torch.Tensor]) -> object:
    from torch._inductor.compile_fx import compile_fx

    # Inductor leaves `Normal.sample()` to Python, where it takes as long as all the rest.
    for node in module.graph.find_nodes(op="call_function", target=torch.normal):
        if not node.kwargs and list(map(_shape, node.args)) == [_shape(node)] * 2:
            with module.graph.inserting_before(node):
                noise = module.graph.call_function(torch.randn_like, node.args[:1])
                sample = module.graph.call_function(torch.addcmul, (*node.args, noise))
            node.target, node.args = torch.detach, (sample,)
    module.recompile()
    return compile_fx(module, inputs, config_patches=INDUCTOR)


def _shape(node: object) -> torch.Size | None:
    return getattr(getattr(node, "meta", {}).get("example_value"), "shape", None)
