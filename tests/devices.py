"""A GPU in name only, to find what would fail or wait on a real one."""

import sys
import traceback
import weakref
from functools import partial
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

GPU = torch.device("cuda", 0)
# What makes the host wait for a device.
READS = {"item", "tolist", "numpy", "cpu", "nonzero", "equal", "allclose", "masked_select"}
READS |= {"__bool__", "__int__", "__float__", "__index__", "unique"}
ASK_CPP = {"clip_grad_norm_", "_fused_adam"}  # for the device, and so learn the true one
SENDS = {"to", "tensor", "as_tensor"}
MAY_MIX = {"copy_", "__getitem__", "__setitem__", "to", "_has_compatible_shallow_copy_type"}


def is_there(value):
    return isinstance(value, Tensor) and vars(value).get("on_gpu", False)


def is_place(value):
    return isinstance(value, torch.device | str) and str(value).startswith(("cpu", "cuda"))


def copy_with_its_mark(parameter, memo, copy=torch.nn.Parameter.__deepcopy__):
    result = copy(parameter, memo)
    result.on_gpu = is_there(parameter)
    return result


def callers():
    return [frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())]


class PretendGpu(TorchFunctionMode):
    """Tensors made on "cuda" are marked ones on the CPU. They can't mix with others or with NumPy.

    `reads` has the size and the calling functions of each that is read back, and `uploads` the
    bytes of each that is sent, with whether the host had to wait. `captures` counts the graphs.
    """

    def __init__(self):
        super().__init__()
        self.reads, self.uploads, self.captures = [], [], 0
        self.sync_mode, self.is_capturing, self.stream = 0, False, None

    def __enter__(self):
        cuda = mock.patch.multiple(
            torch.cuda,
            Stream=PretendStream,
            current_stream=PretendStream,
            stream=lambda stream: mock.patch.object(self, "stream", stream),
            get_sync_debug_mode=lambda: self.sync_mode,
            set_sync_debug_mode=lambda mode: setattr(self, "sync_mode", mode),
            CUDAGraph=lambda: PretendGraph(self),
        )
        copying = mock.patch.object(torch.nn.Parameter, "__deepcopy__", copy_with_its_mark)
        # Beside a real GPU, an LSTM would hand its marked weights to cuDNN.
        cudnn = mock.patch("torch.backends.cudnn.is_acceptable", return_value=False)
        self._patches = cuda, copying, cudnn
        for patch in self._patches:
            patch.start()
        return super().__enter__()

    def __exit__(self, *error):
        for patch in self._patches:
            patch.stop()
        return super().__exit__(*error)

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
        if name == "to" and there and ASK_CPP & set(callers()):
            return args[0]
        if kwargs.pop("pin_memory", False):
            return func(*args, **kwargs).fill_(77)  # it may hold anything
        if name == "__deepcopy__":  # whose memo holds tensors of any device
            result = func(*args, **kwargs)
            result.on_gpu = is_there(args[0])
            return result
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
        if goes_there and not there and name in SENDS:
            waits = not kwargs.get("non_blocking")
            self.uploads.append((result.nbytes, waits))
            if waits:
                self._wait()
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
        if name == "normal":
            self._wait()
        if name == "__getitem__" and not is_there(args[0]):
            raise RuntimeError("indices on cuda:0 for a tensor on the cpu")
        for tensor in tensors:
            tensor.is_host_number = not (tensor.ndim or is_there(tensor))
        is_mixed = any(tensor.ndim and not is_there(tensor) for tensor in tensors)
        if is_mixed and name not in (*MAY_MIX, "__set__"):
            raise RuntimeError(f"{name} found two devices, cuda:0 and cpu")

    def _note(self, tensor):
        self.reads.append((tensor.numel(), callers()))
        self._wait()

    def _wait(self):
        if self.is_capturing:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if self.sync_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")


class PretendStream:
    """Its cuBLAS workspace is freed when any graph that was captured on it is dropped."""

    def __init__(self, device=None):
        self.workspace = object()

    def wait_stream(self, other):
        pass

    def free_workspace(self):
        self.workspace = object()


class PretendGraph(TorchDispatchMode):
    """As a CUDA graph does, it repeats kernels on the very same tensors, and none of the Python.

    The capture itself leaves no trace: its results are garbage until the first replay. A lone
    number on the CPU is a kernel's argument, and so stays what it was.
    """

    def __init__(self, gpu):
        super().__init__()
        self.gpu, self.kernels = gpu, []
        self._undo = []

    def capture_begin(self, pool, mode):
        self.gpu.is_capturing, self.stream = True, self.gpu.stream
        self.workspace = self.stream.workspace
        weakref.finalize(self, self.stream.free_workspace)
        self._undo.append(partial(torch.set_rng_state, torch.default_generator.get_state()))
        self.__enter__()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, schema = kwargs or {}, func._schema
        given = dict(zip([a.name for a in schema.arguments], args, strict=False)) | kwargs
        written = [given.get(a.name) for a in schema.arguments if a.is_write]
        with torch._C.DisableTorchFunction():
            for tensor in filter(torch.is_tensor, tree_leaves(written)):
                self._undo.append(partial(tensor.data.copy_, tensor.clone()))
            if generator := kwargs.get("generator"):
                self._undo.append(partial(generator.set_state, generator.get_state()))
            result = func(*args, **kwargs)
            if not func.is_view and torch.Tag.inplace_view not in func.tags:
                # Aliases, since a tensor's shape may be changed in place later.
                fixed = tree_map_only(Tensor, self._held, (args, kwargs, result))
                self.kernels.append((func, *fixed, bool(written)))
        return result

    def _held(self, tensor):
        is_argument = vars(tensor).get("is_host_number", False)
        return tensor.detach().clone() if is_argument else tensor.detach()

    def capture_end(self):
        self.__exit__(None, None, None)
        self.gpu.is_capturing = False
        self.gpu.captures += 1
        with torch._C.DisableTorchFunction():
            for undo in reversed(self._undo):
                undo()
            for func, _, _, result, in_place in self.kernels:
                is_new = not in_place and func is not torch.ops.aten._unsafe_view.default
                for tensor in filter(torch.is_tensor, tree_leaves(result) if is_new else ()):
                    tensor.data.fill_(77)

    def pool(self):
        return id(self)

    def replay(self):
        assert self.workspace is self.stream.workspace, "CUDA error: an illegal memory access"
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for func, args, kwargs, result, in_place in self.kernels:
                new = func(*args, **kwargs)
                for fixed, values in zip(tree_leaves(result), tree_leaves(new), strict=True):
                    if torch.is_tensor(fixed) and not in_place:
                        fixed.data.copy_(values)
