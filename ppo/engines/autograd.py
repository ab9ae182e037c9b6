"""PPO's update in plain PyTorch: the reference, and the engine for any network on any device."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppo.engines.base import ADAM_EPSILON, METRICS, Batch, Objective, Pool
from ppo.engines.torch_actor import call_act
from ppo.errors import InputError
from ppo.networks.batches import device_of, to_numpy
from ppo.utils.nested import DictBatch, map_leaves


def clipped_objective(log_ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """PPO's pessimistic surrogate, to be maximized. Both inputs are (batch,)."""
    ratio = log_ratio.exp()
    return torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages).mean()


class AutogradEngine:
    def __init__(self, policy: Any) -> None:
        if not isinstance(policy, nn.Module) or not list(policy.parameters()):
            raise InputError("PPO needs a torch.nn.Module with parameters and an act() method.")
        self.policy: Any = policy
        self.parameters = [p for p in policy.parameters() if p.requires_grad and p.numel()]
        is_plain = all(
            p.is_cpu and p.dtype == torch.float32 and p.is_contiguous() for p in self.parameters
        )
        way: Any = {"fused" if is_plain else "foreach": True}
        self.optimizer = torch.optim.Adam(self.parameters, eps=ADAM_EPSILON, **way)

    @contextlib.contextmanager
    def updating(self, batch: Batch, objective: Objective) -> Iterator[None]:
        self._device = device = device_of(self.policy)
        self._objective = objective
        self._rows = map_leaves(lambda x: torch.as_tensor(x, device=device), DictBatch(vars(batch)))
        self._totals = torch.zeros(len(METRICS), device=device)
        before = copy.deepcopy((self.policy.state_dict(), self.optimizer.state_dict()))
        try:
            with torch.enable_grad():
                yield
        except BaseException:
            self.policy.load_state_dict(before[0])
            self.optimizer.load_state_dict(before[1])
            raise
        finally:
            self._rows = None  # a rollout of images is too large to keep beside the next

    def loss(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """The loss on these rows, and the metrics that go with it."""
        rows = self._rows[indices.to(self._device, non_blocking=True)]
        extras = {"mask": rows["masks"], "memory": rows["memory"], "starts": rows["starts"]}
        result = call_act(self.policy, len(indices), rows["states"], rows["actions"], **extras)
        clip, value_coef, entropy_coef, _ = self._objective
        log_ratio = result["log_pi_a"] - rows["log_probs"]
        policy_loss = -clipped_objective(log_ratio, rows["advantages"], clip)
        value_loss = getattr(self.policy, "value_loss", nn.functional.mse_loss)(
            result["v"], rows["returns"]
        )
        entropy = result["ent"].mean()
        with torch.no_grad():
            excess = log_ratio.expm1()
            kl, clip_fraction = (excess - log_ratio).mean(), (excess.abs() > clip).float().mean()
            metrics = torch.stack([policy_loss, value_loss, entropy, kl, clip_fraction])
        return policy_loss + value_coef * value_loss - entropy_coef * entropy, metrics

    def step(self, indices: Tensor, lr: float, pool: Pool | None = None) -> None:
        loss, metrics = self.loss(indices)
        self.optimizer.zero_grad()
        loss.backward()
        if pool:
            grads = [p.grad for p in self.parameters if p.grad is not None]
            flat = torch.cat([grad.flatten() for grad in grads])
            pool(flat)
            for grad, part in zip(grads, flat.split([g.numel() for g in grads]), strict=True):
                grad.copy_(part.view(grad.shape))
        norm = nn.utils.clip_grad_norm_(
            self.parameters, self._objective.max_grad_norm, foreach=True
        )
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.step()
        # Kept on the device: reading a number back would make each step wait for a GPU.
        self._totals += torch.cat([metrics, norm[None]])

    def totals(self) -> np.ndarray:
        return to_numpy(self._totals).astype(np.float64)

    @torch.no_grad()
    def is_healthy(self, indices: Tensor) -> bool:
        finite = [p.isfinite().all() for p in self.parameters]
        return bool(torch.stack(finite).all() and self.loss(indices)[1].isfinite().all())

    def state(self) -> dict[str, Any]:
        return {
            name: [
                int(adam["step"]),
                *(to_numpy(adam[k]).copy() for k in ("exp_avg", "exp_avg_sq")),
            ]
            for name, parameter in self.policy.named_parameters()
            if (adam := self.optimizer.state.get(parameter))
        }

    def restore(self, state: dict[str, Any]) -> None:
        for name, parameter in self.policy.named_parameters():
            if name in state and parameter.requires_grad and parameter.numel():
                step, first, second = state[name]
                self.optimizer.state[parameter] = {
                    "step": torch.tensor(float(step)),
                    "exp_avg": torch.empty_like(parameter).copy_(torch.tensor(first)),
                    "exp_avg_sq": torch.empty_like(parameter).copy_(torch.tensor(second)),
                }
