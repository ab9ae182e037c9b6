"""Numbers from the infos of each step, as a rollout's extras."""

import numpy as np
import torch
from torch import Tensor

from ppo.errors import RunError, notice_once, suggest
from ppo.networks.batches import to_numpy
from ppo.vector.buffer import StepBuffer


def info_column(buffer: StepBuffer, key: str) -> Tensor:
    """T * n rows of float32. A step whose info lacks the key gets zero."""
    found = {
        t * buffer.num_envs + i: info[key]
        for i, infos in buffer.events.step_infos.items()
        for t, info in enumerate(infos)
        if key in info
    }
    if not found:
        known = {
            str(k) for infos in buffer.events.step_infos.values() for one in infos for k in one
        }
        notice_once(f"warning: no info in a rollout had {key!r}, so it is 0.{suggest(key, known)}")
    try:
        values = np.array([to_numpy(value) for value in found.values()], np.float32)
    except (ValueError, TypeError):
        values = np.array(np.nan)
    if not np.isfinite(values).all():
        raise RunError(f"info[{key!r}] must hold finite numbers, of one shape at every step.")
    column = np.zeros((buffer.rewards.size, *values.shape[1:]), np.float32)
    column[list(found)] = values
    return torch.from_numpy(column)
