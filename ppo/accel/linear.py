"""What a compiled step runs in place of a large `nn.Linear`, on a processor where that is slow.

Torch leaves matrix products to MKL, which doesn't use AVX-512 on AMD's processors. Convolutions go
to oneDNN, which does. So the rows are taken as the pixels of one image.
"""

import functools

import torch
from torch import Tensor, nn

LEAST_WEIGHTS = 2**18  # below this, a convolution's set-up costs what it saves


class Pointwise(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if input.dtype != torch.float32 or torch.is_autocast_enabled("cpu") or not input.numel():
            return nn.functional.linear(input, self.weight, self.bias)
        image = input.reshape(1, 1, -1, input.shape[-1]).movedim(-1, 1)
        result = nn.functional.conv2d(image, self.weight[..., None, None], self.bias)
        return result.movedim(1, -1).reshape(*input.shape[:-1], -1)


def is_quicker_as_convolution(module: nn.Module) -> bool:
    is_large = type(module) is nn.Linear and module.weight.numel() >= LEAST_WEIGHTS
    return is_large and _mkl_is_slow()


@functools.cache
def _mkl_is_slow() -> bool:
    processor = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    is_amd = str(processor.get("cpu_name")).startswith("AMD")
    return is_amd and bool(processor.get("avx512_f")) and torch.backends.mkl.is_available()
