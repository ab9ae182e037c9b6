"""A `state_dict` as arrays and plain data that later changes leave alone, and back."""

from collections.abc import Mapping

import numpy as np
import torch

from ppo.utils.nested import Nested
from ppo.utils.plain import pack

TENSOR = "torch.Tensor"


def freeze(value: object) -> Nested:
    """Raises TypeError for an object."""
    if isinstance(value, torch.Tensor):
        # numpy lacks some of torch's dtypes. A wider one holds their values exactly.
        wide = value.float() if value.dtype == torch.bfloat16 else value
        return {TENSOR: wide.numpy(force=True).copy(), "dtype": str(value.dtype)}
    if isinstance(value, Mapping):
        return {freeze(key): freeze(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(freeze, value))
    pack(value, "", {})
    return value.copy() if isinstance(value, np.ndarray) else value


def thaw(value: Nested) -> Nested:
    if isinstance(value, dict) and TENSOR in value:
        return torch.tensor(value[TENSOR], dtype=getattr(torch, value["dtype"].split(".")[-1]))
    if isinstance(value, dict):
        return {key: thaw(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(thaw, value))
    return value.copy() if isinstance(value, np.ndarray) else value
