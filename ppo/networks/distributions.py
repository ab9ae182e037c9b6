"""The distribution over flat actions: independent categorical and Gaussian columns."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from ppo.config.constants import LOG_ROOT_TWO_PI
from ppo.errors import notice_once
from ppo.interfaces import Action
from ppo.networks.batches import ArrayLike, actions_tensor, flat_actions, on_device
from ppo.spaces.actions import ActionLayout
from ppo.utils.nested import Nested

# Finite, so that a forbidden action's probability times its log is 0 and not NaN.
FORBIDDEN = -1e30


class ActionHead(nn.Module):
    """Turns a network's outputs into actions, log-probs and entropies.

    Sampling is a function of `noise`, one number a column from `draw_noise`, so that both engines
    and any number of workers make the same choices. A subclass changes the distribution of the
    continuous columns, which are "numbers" here, with the bounds mapped to [-1, 1].
    """

    name = "normal"
    gaussian: Tensor
    categorical: Tensor
    order: Tensor
    mean_outputs: Tensor
    logit_outputs: Tensor
    mask_entries: Tensor
    exists: Tensor
    start: Tensor
    center: Tensor
    scale: Tensor

    def __init__(self, layout: ActionLayout, initial_std: float) -> None:
        super().__init__()
        self.layout = layout
        self.log_std = nn.Parameter(torch.full((layout.num_gaussian,), math.log(initial_std)))
        widths = np.maximum(layout.choices, 1)
        first_output = widths.cumsum() - widths
        first_mask = layout.choices.cumsum() - layout.choices
        gaussian, categorical = np.flatnonzero(layout.choices == 0), np.flatnonzero(layout.choices)
        # Categorical columns are padded to the widest, so that they take one softmax together.
        slots = np.arange(layout.choices.max())
        exists = slots < layout.choices[categorical, None]
        self._is_dense = bool(exists.all()) and not layout.num_gaussian
        tables = {
            "gaussian": gaussian,
            "categorical": categorical,
            "order": np.argsort(np.concatenate([categorical, gaussian])),
            "mean_outputs": first_output[gaussian],
            "logit_outputs": (first_output[categorical, None] + slots) * exists,
            "mask_entries": (first_mask[categorical, None] + slots) * exists,
            "exists": exists,
            "start": layout.offset[categorical],
            "center": layout.offset[gaussian],
            "scale": layout.scale[gaussian],
        }
        for name, table in tables.items():
            self.register_buffer(name, torch.from_numpy(table), persistent=False)

    def act(
        self, outputs: Tensor, actions: Action, mask: ArrayLike | None, noise: ArrayLike | None
    ) -> dict[str, Nested]:
        """`a`, `log_pi_a` and `ent`, of the `actions` given or else of those that `noise` picks."""
        device = outputs.device
        allowed = None if mask is None else on_device(mask, device).bool()
        if actions is None:
            flat = self.choose(outputs.detach(), allowed, on_device(noise, device)).detach()
            actions = actions_tensor(self.layout, flat)
        else:
            flat = on_device(flat_actions(self.layout, actions, outputs.shape[0]), device)
        # Always of the action as it is stored, so that the update finds the same log-prob.
        log_prob, entropy = self.score(outputs, allowed, flat)
        return {"a": actions, "log_pi_a": log_prob, "ent": entropy}

    def choose(self, outputs: Tensor, mask: Tensor | None, noise: Tensor) -> Tensor:
        """Flat actions in the environment's units."""
        parts = []
        if self.layout.mask_size:
            log_p = self._log_softmax(outputs, mask)
            parts.append(self.start + _pick(log_p, _columns(noise, self.categorical)))
        if self.layout.num_gaussian:
            z = self.sample_numbers(
                _columns(outputs, self.mean_outputs), _columns(noise, self.gaussian)
            )
            parts.append(self.center + self.scale * z)
        return self._join(parts)

    def likeliest(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        """What `choose` gives for no noise."""
        parts = []
        if self.layout.mask_size:
            parts.append(self.start + self._log_softmax(outputs, mask).argmax(2))
        if self.layout.num_gaussian:
            z = self.likeliest_numbers(_columns(outputs, self.mean_outputs))
            parts.append(self.center + self.scale * z)
        return self._join(parts)

    def score(self, outputs: Tensor, mask: Tensor | None, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-prob of flat `actions` and the entropy, both (rows,)."""
        log_prob = entropy = outputs.new_zeros(outputs.shape[0])
        if self.layout.mask_size:
            log_p = self._log_softmax(outputs, mask)
            index = (_columns(actions, self.categorical) - self.start).long()
            log_prob = log_p.gather(2, index[..., None]).sum((1, 2))
            entropy = -(log_p.exp() * log_p).sum((1, 2))
        if self.layout.num_gaussian:
            numbers = _columns(outputs, self.mean_outputs), _columns(actions, self.gaussian)
            return self.add_scores(log_prob, entropy, *numbers)
        return log_prob, entropy

    def sample_numbers(self, means: Tensor, noise: Tensor) -> Tensor:
        return means + self.log_std.exp() * noise

    def likeliest_numbers(self, means: Tensor) -> Tensor:
        return means

    def add_scores(
        self, log_prob: Tensor, entropy: Tensor, means: Tensor, actions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Add those of the continuous `actions`, which are in the environment's units."""
        deviation = ((actions - self.center) / self.scale - means) / self.log_std.exp()
        log_width = (self.log_std + self.scale.log() + LOG_ROOT_TWO_PI).sum()
        log_prob = log_prob - 0.5 * deviation.square().sum(1) - log_width
        return log_prob, entropy + log_width + 0.5 * self.layout.num_gaussian

    def _join(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, dim=1)[:, self.order] if len(parts) > 1 else parts[0]

    def _log_softmax(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        """(rows, categorical columns, most choices)."""
        if mask is None and self._is_dense:
            return outputs.unflatten(1, self.exists.shape).log_softmax(2)
        allowed = self.exists if mask is None else self.exists & mask[:, self.mask_entries]
        return outputs[:, self.logit_outputs].masked_fill(~allowed, FORBIDDEN).log_softmax(2)


def raise_noise(policy: nn.Module, least: float) -> None:
    """Keep a policy's standard deviations at `least` or above. Frozen ones stay as they are."""
    found = [p for name, p in policy.named_parameters() if name.endswith("log_std") and p.numel()]
    if not found:
        notice_once("warning: min_std has no effect, since the policy has no log_std to learn.")
    for log_std in found:
        if log_std.requires_grad:
            log_std.data.clamp_(min=math.log(least))


def _columns(x: Tensor, ascending: Tensor) -> Tensor:
    """Indexing and its gradient are slow, and most spaces have columns of one kind."""
    return x if ascending.shape[0] == x.shape[1] else x[:, ascending]


def _pick(log_p: Tensor, uniform: Tensor) -> Tensor:
    """The first choice whose cumulative probability passes `uniform`."""
    probabilities = log_p.exp()
    cumulative = probabilities.cumsum(2)
    passed = (cumulative > uniform[..., None] * cumulative[..., -1:]) & (probabilities > 0)
    # The likeliest serves for no noise, and where rounding has left none passed.
    return torch.where(passed.any(2) & (uniform >= 0), passed.byte().argmax(2), log_p.argmax(2))
