"""Watch what one plain call changes, so that it can be taken back and the call made again."""

import itertools
import operator
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_hooks
from torch.overrides import TorchFunctionMode

MISSING = object()
WATCHED = 1024  # of the entries of a list or an array
# Torch's private attributes of every module, and of an LSTM. They are most of what a network has.
BOOKKEEPING = {name for name in vars(nn.LSTM(1, 1, device="meta")) if name.startswith("_")}
FORWARD_HOOKS = "_forward_hooks", "_forward_pre_hooks"
LISTS = list, deque
GENERATORS = np.random.Generator, np.random.RandomState, random.Random


class Effects(TorchFunctionMode):
    """Notes the tensors that are written inside the block, and the generators that are drawn from.

    Of the owner's variables, `assigned` then names those that have new values, and `mutated` the
    lists and the like that have changed inside, which can't be taken back.
    """

    def __init__(self, owner: object, written: Sequence[Tensor], for_gpu: bool) -> None:
        """`written` may change in ways that don't show in a function's name."""
        super().__init__()
        self.coarsest_rounding = 0.0
        # By id: the tensor, an alias whose shape stays as it is, and the values that it had.
        self._tensors = {id(x): (x, x.detach(), x.detach().clone()) for x in written}
        defaults = torch.default_generator, *torch.cuda.default_generators
        self.generators = {generator: generator.get_state() for generator in defaults}
        self._scopes = [(prefix, scope, dict(scope)) for prefix, scope in _scopes(owner)]
        named = {
            f"{prefix}{key}": value
            for prefix, scope, _ in self._scopes
            for key, value in scope.items()
            if key not in BOOKKEEPING
        }
        stock = set() if for_gpu else _stock_scopes(owner)
        self._variables = _Snapshot([scope for _, scope, _ in self._scopes], stock)
        self._containers = {k: (v, _mark(v)) for k, v in named.items() if _is_container(v, for_gpu)}
        self._sources = {k: v for k, v in named.items() if isinstance(v, GENERATORS)}
        self._draws = self._draws_in_python()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for x in _written(getattr(func, "__name__", ""), args, kwargs):
            if isinstance(x, Tensor) and id(x) not in self._tensors and 0 not in x.stride():
                self._tensors[id(x)] = x, x.detach(), x.detach().clone()
        if (generator := kwargs.get("generator")) and generator not in self.generators:
            self.generators[generator] = generator.get_state()
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.dtype in (torch.bfloat16, torch.float16):
            self.coarsest_rounding = max(self.coarsest_rounding, torch.finfo(result.dtype).eps)
        return result

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._tensors_after = [(x, x.clone()) for _, x, _ in self._tensors.values()]
        self._draws_after = {generator: generator.get_state() for generator in self.generators}
        self._assignments = [
            (f"{prefix}{key}", scope, key, before.get(key, MISSING), value)
            for prefix, scope, before in self._scopes
            for key, value in scope.items()
            if value is not before.get(key, MISSING) and key != "__warningregistry__"
        ]
        self.assigned = [name for name, *_ in self._assignments]
        self.mutated = [k for k, now in self._draws_in_python().items() if now != self._draws[k]]
        self.mutated += [name for name, value in self._edited() if not isinstance(value, Tensor)]

    def on_the_host(self) -> list[str]:
        """What has changed of torch's state on the CPU."""
        pairs = [("a CPU tensor", x, old) for _, x, old in self._tensors.values() if x.is_cpu]
        default = torch.default_generator
        pairs.append(("the CPU's random state", default.get_state(), self.generators[default]))
        return [name for name, new, old in pairs if not new.equal(old)]

    def lasting(self, read: Sequence[Tensor], scratch: tuple[type, ...]) -> list[str]:
        """What the next call may find changed, if this one has `read` these tensors from outside.

        New values of the `scratch` kinds count only if the old ones were read.
        """
        places = {x.untyped_storage().data_ptr() for x in read} - {0}
        written = [x.untyped_storage().data_ptr() for _, x, _ in self._tensors.values()]
        return ["a tensor of its own"] * bool(places.intersection(written)) + [
            name
            for name, _, _, old, new in self._assignments
            if not isinstance(new, scratch) or any(old is x for x in read)
        ]

    def is_outdated(self) -> bool:
        """Whether anything has changed one of the owner's variables since the block began."""
        return self._variables.is_outdated() or bool(self._containers and self._edited())

    def has_drawn_on_the_host(self) -> bool:
        return self._draws_in_python() != self._draws or bool(self.on_the_host())

    def undo(self) -> None:
        # The earliest copy is restored last, since views may overlap.
        _restore([(x, old) for _, x, old in reversed(self._tensors.values())], self.generators)
        for _, scope, key, old, _ in self._assignments:
            scope[key] = old
            if old is MISSING:
                del scope[key]

    def redo(self) -> None:
        _restore(self._tensors_after, self._draws_after)
        for _, scope, key, _, new in self._assignments:
            scope[key] = new

    def _edited(self) -> list[tuple[str, object]]:
        return [(k, value) for k, (value, mark) in self._containers.items() if _mark(value) != mark]

    def _draws_in_python(self) -> dict[str, object]:
        states = {"the state of np.random": np.random.get_state(legacy=False), **self._sources}
        draws: dict[str, object] = {name: pickle.dumps(state) for name, state in states.items()}
        return draws | {"the state of random": random.getstate()}


class _Snapshot:
    """Variables in columns, to be compared at every step."""

    def __init__(self, scopes: list[dict[Any, Any]], stock: set[int]) -> None:
        """Of the scopes whose ids are in `stock`, only the floats and switches count."""
        rows = [
            (scope, key, value)
            for scope in scopes
            for key, value in scope.items()
            if key not in BOOKKEEPING and (id(scope) not in stock or type(value) in (float, bool))
        ]
        self._places, self._keys, self._values = ([row[k] for row in rows] for k in range(3))
        self._may_grow = [scope for scope in scopes if id(scope) not in stock]
        self._size = sum(map(len, self._may_grow))

    def is_outdated(self) -> bool:
        now = map(dict.get, self._places, self._keys)
        has_grown = sum(map(len, self._may_grow)) != self._size
        return has_grown or any(map(operator.is_not, now, self._values))


def _stock_scopes(owner: object) -> set[int]:
    """Those of torch's modules and ours, whose tensors compiled code fetches anew at each call."""
    stock = [m for m in modules_of(owner) if type(m).__module__.startswith(("torch.", "ppo."))]
    return {id(x) for m in stock for x in (vars(m), *vars(m).values()) if type(x) is dict}


def _is_container(value: object, for_gpu: bool) -> bool:
    if isinstance(value, Tensor):  # a lone number is all that a GPU's kernels take from the CPU
        return for_gpu and value.ndim == 0 and value.is_cpu
    return isinstance(value, LISTS) or (type(value) is np.ndarray and value.size <= WATCHED)


def _mark(container: Any) -> object:
    """Something that differs once it has been edited."""
    if isinstance(container, LISTS):
        last = itertools.islice(reversed(container), WATCHED)
        return len(container), [x if type(x) in (int, float) else id(x) for x in last]
    return container.tobytes() if isinstance(container, np.ndarray) else repr(container.item())


def has_hooks(policy: Any) -> bool:
    """Those of a forward pass. Torch has no public way to ask."""
    return any(vars(module)[name] for module in policy.modules() for name in FORWARD_HOOKS) or any(
        getattr(torch_hooks, f"_global{name}") for name in FORWARD_HOOKS
    )


def modules_of(owner: object) -> list[nn.Module]:
    """All those that it is or holds."""
    held = owner, *getattr(owner, "__dict__", {}).values()
    roots = [value for value in held if isinstance(value, nn.Module)]
    return list(dict.fromkeys(module for root in roots for module in root.modules()))


def _scopes(owner: object) -> Iterator[tuple[str, dict[Any, Any]]]:
    """The attributes of the owner and its modules, a user's globals, and the dicts in those."""
    holders = [owner, *(module for module in modules_of(owner) if module is not owner)]
    scopes = [(f"{type(one).__name__}.", getattr(one, "__dict__", {})) for one in holders]
    for name in {type(one).__module__ for one in holders} & sys.modules.keys():
        if not name.startswith(("builtins", "torch.", "ppo.")):
            scopes.append(("the global ", vars(sys.modules[name])))
    for prefix, scope in scopes:
        yield prefix, scope
        for key, value in scope.items():
            if type(value) is not dict or key.startswith("__"):
                continue
            if value or key not in BOOKKEEPING:
                yield f"{prefix}{key}.", value


def _written(name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> Sequence[object]:
    """The arguments that a function of torch's writes, or hands out for writing."""
    if name.endswith("_") and (not name.endswith("__") or name.startswith(("__i", "__setitem"))):
        return args[:1]
    if name == "batch_norm":
        return args[1:3] if kwargs.get("training", True) else ()
    return args[:1] if name == "numpy" else [kwargs.get("out")]


@torch.inference_mode()  # a simulator's tensors may have been made in it
def _restore(
    tensors: Sequence[tuple[Tensor, Tensor]], draws: Mapping[torch.Generator, Tensor]
) -> None:
    for tensor, values in tensors:
        tensor.copy_(values)
    for generator, state in draws.items():
        generator.set_state(state)
