"""Layers that a compiled step runs in place of torch's. They compute the same, more quickly."""

from typing import Any

import torch
from torch import Tensor, nn

LEAST_WEIGHTS = 2**18  # below this, a convolution's set-up costs what it saves
PROCESSOR = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
MKL_IS_SLOW = str(PROCESSOR.get("cpu_name")).startswith("AMD") and PROCESSOR.get("avx512_f")


class Pointwise(nn.Linear):
    """Takes the rows as the pixels of one image.

    Torch leaves products to MKL, which doesn't use AVX-512 on AMD's processors. Convolutions go to
    oneDNN, which does.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not _is_single(input) or not input.numel():
            return super().forward(input)
        image = input.reshape(1, 1, -1, input.shape[-1]).movedim(-1, 1)
        result = nn.functional.conv2d(image, self.weight[..., None, None], self.bias)
        return result.movedim(1, -1).reshape(*input.shape[:-1], -1)


class BiasApart(nn.Conv2d):
    """The bias and its gradient then join the activation's loops. oneDNN takes passes for them."""

    def forward(self, input: Tensor) -> Tensor:
        if not _is_single(input) or self.bias is None or self.padding_mode != "zeros":
            return super().forward(input)
        shape: tuple[Any, ...] = self.stride, self.padding, self.dilation, self.groups
        return nn.functional.conv2d(input, self.weight, None, *shape) + self.bias[:, None, None]


def quicker_class(module: nn.Module) -> type | None:
    if type(module) is nn.Linear and MKL_IS_SLOW and module.weight.numel() >= LEAST_WEIGHTS:
        return Pointwise
    return BiasApart if type(module) is nn.Conv2d else None


def _is_single(x: Tensor) -> bool:
    return x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
