"""Gradient steps in plain PyTorch: the reference, and the engine for any network on any device."""

import contextlib
import copy
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ppo.engines.base import Batch, Objective, Pool
from ppo.interfaces import Numbers, State
from ppo.networks.batches import device_of, to_numpy
from ppo.utils.nested import map_leaves


class AutogradEngine:
    def __init__(self, policy: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.policy, self.optimizer = policy, optimizer
        self.parameters = [p for group in optimizer.param_groups for p in group["params"]]

    @contextlib.contextmanager
    def updating(self, batch: Batch, objective: Objective) -> Iterator[None]:
        device = device_of(self.policy)
        self._batch = Batch(**map_leaves(lambda x: torch.as_tensor(x, device=device), vars(batch)))
        self._objective, self._totals = objective, torch.zeros((), device=device)
        before = copy.deepcopy((self.policy.state_dict(), self.optimizer.state_dict()))
        try:
            with torch.enable_grad():
                yield
        except BaseException:
            self.policy.load_state_dict(before[0])
            self.optimizer.load_state_dict(before[1])
            raise
        finally:
            del self._batch  # a rollout of images is too large to keep beside the next

    def step(self, rows: Tensor, lr: float, pool: Pool | None) -> None:
        loss, metrics = self._loss(rows)
        self.optimizer.zero_grad()
        loss.backward()
        if pool:
            self._pool_gradients(pool)
        most = self._objective.max_grad_norm
        metrics["grad_norm"] = nn.utils.clip_grad_norm_(self.parameters, most, foreach=True)
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.step()
        # Kept on the device: reading a number back would make each step wait for a GPU.
        self._names = list(metrics)
        self._totals = self._totals + torch.stack(list(metrics.values()))

    def totals(self) -> Numbers:
        return dict(zip(self._names, self._totals.tolist(), strict=True))

    @torch.no_grad()
    def is_healthy(self, rows: Tensor) -> bool:
        tensors = [*self.parameters, *self._loss(rows)[1].values()]
        return bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all())

    def state_dict(self) -> State:
        return {
            name: [
                int(adam["step"]),
                *(to_numpy(adam[k]).copy() for k in ("exp_avg", "exp_avg_sq")),
            ]
            for name, parameter in self.policy.named_parameters()
            if (adam := self.optimizer.state.get(parameter))
        }

    def load_state_dict(self, state: State) -> None:
        for name, parameter in self.policy.named_parameters():
            if name in state and parameter.requires_grad and parameter.numel():
                step, first, second = state[name]
                self.optimizer.state[parameter] = {
                    "step": torch.tensor(float(step)),
                    "exp_avg": torch.empty_like(parameter).copy_(torch.tensor(first)),
                    "exp_avg_sq": torch.empty_like(parameter).copy_(torch.tensor(second)),
                }

    def _loss(self, rows: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        return self._objective.loss(self._batch[rows.to(self._totals.device, non_blocking=True)])

    def _pool_gradients(self, pool: Pool) -> None:
        grads = [p.grad for p in self.parameters if p.grad is not None]
        flat = torch.cat([grad.flatten() for grad in grads])
        pool(flat)
        for grad, part in zip(grads, flat.split([g.numel() for g in grads]), strict=True):
            grad.copy_(part.view(grad.shape))
