"""A GPU in name only, to find what would fail or wait on a real one."""

import sys
import traceback

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

GPU = torch.device("cuda", 0)
# What makes the host wait for a device.
READS = {"item", "tolist", "numpy", "cpu", "nonzero", "equal", "allclose", "masked_select"}
READS |= {"__bool__", "__int__", "__float__", "__index__", "unique"}
MAY_MIX = {"copy_", "__getitem__", "__setitem__", "to", "_has_compatible_shallow_copy_type"}


def is_there(value):
    return isinstance(value, Tensor) and vars(value).get("on_gpu", False)


def is_place(value):
    return isinstance(value, torch.device | str) and str(value).startswith(("cpu", "cuda"))


class PretendGpu(TorchFunctionMode):
    """Tensors made on "cuda" are marked ones on the CPU. They can't mix with others or with NumPy.

    `reads` has the size and the calling functions of each that is read back.
    """

    def __init__(self):
        super().__init__()
        self.reads = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        there = any(map(is_there, tensors))
        if name == "__get__" and there:
            answers = {"device": GPU, "is_cpu": False, "is_cuda": True}
            if (asked := getattr(func.__self__, "__name__", "")) in answers:
                return answers[asked]
        if name == "_parse_to":
            return func(*args, **kwargs)
        if there:
            self._check(name, args, kwargs, tensors)
        places = [kwargs.get("device"), *(args[1:] if name == "to" else ())]
        place = "cpu" if name == "cpu" else next(filter(is_place, places), None)
        if name == "to" and place is None:
            place = "cuda" if is_there(tensors[-1]) else "cpu"
        goes_there = there if place is None else torch.device(place).type == "cuda"
        if place is not None:
            args = tree_map(lambda x: "cpu" if is_place(x) else x, args)
            kwargs |= {"device": "cpu"} if "device" in kwargs else {}
        result = func(*args, **kwargs)
        if place is not None and tensors and goes_there != is_there(tensors[0]):
            result = result.clone()
            if not goes_there and name != "cpu":
                self._note(tensors[0])
        if name == "__set__" and there:
            tensors[0].on_gpu = True
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor) and goes_there and name != "copy_":
                leaf.on_gpu = True
        return result.copy() if name == "numpy" and there else result

    def _check(self, name, args, kwargs, tensors):
        if name == "__array__" or (name == "numpy" and not kwargs.get("force")):
            raise TypeError("can't convert a cuda:0 tensor to numpy")
        by_flags = name == "__getitem__" and any(t.dtype == torch.bool for t in tensors[1:])
        if name in READS or by_flags:
            self._note(tensors[0])
        if name == "__getitem__" and not is_there(args[0]):
            raise RuntimeError("indices on cuda:0 for a tensor on the cpu")
        is_mixed = any(tensor.ndim and not is_there(tensor) for tensor in tensors)
        if is_mixed and name not in (*MAY_MIX, "__set__"):
            raise RuntimeError(f"{name} found two devices, cuda:0 and cpu")

    def _note(self, tensor):
        callers = [frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())]
        if "clip_grad_norm_" not in callers:  # which learns the true device from C++
            self.reads.append((tensor.numel(), callers))
