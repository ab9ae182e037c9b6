"""The distribution over flat actions: independent categorical and Gaussian columns."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from ppo.config.constants import LOG_ROOT_TWO_PI
from ppo.config.settings import DEFAULTS, parse_argument
from ppo.interfaces import Action
from ppo.nn.batches import ArrayLike, actions_tensor, flat_actions, on_device
from ppo.spaces.actions import ActionLayout
from ppo.utils.nested import Nested

# Finite, so that a forbidden action's probability times its log is 0 and not NaN.
FORBIDDEN = -1e30


class ActionDistribution(nn.Module):
    """From a layer's (rows, `in_features`) outputs to actions, log-probs and entropies.

    Each number of an action is a categorical choice or a Gaussian. Sampling is a function of
    `noise`, one draw for each, so that all engines and any number of workers choose alike.
    Under a mask over pairs, the second choice and its entropy are those given the first.
    """

    # A subclass changes the continuous columns: the "numbers", with their bounds mapped to [-1, 1].
    name = "normal"
    gaussian: Tensor
    categorical: Tensor
    order: Tensor
    mean_outputs: Tensor
    logit_outputs: Tensor
    mask_entries: Tensor
    exists: Tensor
    real_choices: Tensor
    is_choice: Tensor
    offset: Tensor
    start: Tensor
    center: Tensor
    scale: Tensor

    def __init__(
        self, action_space: spaces.Space, initial_std: float = DEFAULTS.initial_std
    ) -> None:
        super().__init__()
        self.layout = layout = ActionLayout(action_space)
        self.in_features, initial_std = (
            layout.num_outputs,
            parse_argument("initial_std", initial_std),
        )
        self.log_std = nn.Parameter(torch.full((layout.num_gaussian,), math.log(initial_std)))
        widths = np.maximum(layout.choices, 1)
        first_output = widths.cumsum() - widths
        first_mask = layout.choices.cumsum() - layout.choices
        gaussian, categorical = np.flatnonzero(layout.choices == 0), np.flatnonzero(layout.choices)
        # Categorical columns are padded to the widest, so that they take one softmax together.
        slots = np.arange(layout.choices.max())
        exists = slots < layout.choices[categorical, None]
        self._is_dense = bool(exists.all()) and not layout.num_gaussian
        # As Python's numbers, which a compiler takes for constants.
        self._choices, self._mask_widths = layout.choices.tolist(), layout.mask_widths.tolist()
        self._paired = layout.paired
        tables = {
            "offset": layout.offset,
            "gaussian": gaussian,
            "categorical": categorical,
            "order": np.argsort(np.concatenate([categorical, gaussian])),
            "mean_outputs": first_output[gaussian],
            "logit_outputs": (first_output[categorical, None] + slots) * exists,
            "mask_entries": (first_mask[categorical, None] + slots) * exists,
            "exists": exists,
            "real_choices": np.flatnonzero(exists),
            "is_choice": layout.choices > 0,
            "start": layout.offset[categorical],
            "center": layout.offset[gaussian],
            "scale": layout.scale[gaussian],
        }
        for name, table in tables.items():
            self.register_buffer(name, torch.from_numpy(table), persistent=False)

    def forward(
        self,
        outputs: Tensor,
        actions: Action = None,
        *,
        mask: ArrayLike | None = None,
        noise: ArrayLike | None = None,
    ) -> dict[str, Nested]:
        """`a`, `log_pi_a` and `ent`, of the `actions` given or else of those that `noise` picks.

        With actions given, as in a loss, it adds its parameters. For choices those are `logits`:
        the log-probabilities of all, end to end. For numbers they are `mean` and `std`, (rows,
        numbers) in the environment's units.
        """
        flat, allowed = self._settle(outputs, actions, mask, self.draws(outputs, actions, noise))
        log_p = self._log_softmax(outputs, allowed) if self.layout.mask_size else None
        # Always of the action as it is stored, so that the update finds the same log-prob.
        log_prob, entropy = self._score(outputs, log_p, flat)
        scores = {"log_pi_a": log_prob, "ent": entropy}
        if actions is None:
            return {"a": actions_tensor(self.layout, flat)} | scores
        return {"a": actions} | scores | self._parameters_of(outputs, log_p)

    def _parameters_of(self, outputs: Tensor, log_p: Tensor | None) -> dict[str, Tensor]:
        found = {} if log_p is None else {"logits": _columns(log_p.flatten(1), self.real_choices)}
        if self.layout.num_gaussian:
            means = self._likeliest(_columns(outputs, self.mean_outputs))
            found["mean"] = torch.addcmul(self.center, self.scale, means)
            found["std"] = (self.scale * self.log_std.exp()).expand_as(means)
        return found

    def _likeliest(self, means: Tensor) -> Tensor:
        return means

    def draws(self, like: Tensor, actions: Action, noise: ArrayLike | None) -> Tensor | None:
        """The noise that picks the actions of these rows, or None if they are given."""
        if actions is not None:
            return None
        return self._noise(like) if noise is None else on_device(noise, like.device)

    def index_in(
        self, column: int, outputs: Tensor, actions: Action, mask: Nested, draws: Tensor | None
    ) -> Tensor:
        """(rows,): what one choice comes to be, whatever the outputs of the columns after it."""
        return self._index(self._settle(outputs, actions, mask, draws)[0], column)

    def _index(self, flat: Tensor, column: int) -> Tensor:
        return (flat[:, column] - self.offset[column]).long()

    def _settle(
        self, outputs: Tensor, actions: Action, mask: Nested, draws: Nested
    ) -> tuple[Tensor, Tensor | None]:
        """The flat actions, and the mask of each choice given those before it."""
        device, outputs = outputs.device, outputs.detach()
        mask = None if mask is None else on_device(mask, device).bool()
        if actions is not None:
            flat = on_device(flat_actions(self.layout, actions, outputs.shape[0]), device)
        else:
            flat = self._choose(outputs, self._by_choice(mask, None), draws).detach()
        allowed = self._by_choice(mask, flat)
        if actions is None and allowed is not mask:  # now that the first of each pair is known
            flat = self._choose(outputs, allowed, draws).detach()
        return flat, allowed

    def _by_choice(self, mask: Tensor | None, flat: Tensor | None) -> Tensor | None:
        """A table of pairs allows any first choice that has a second, and then that one's row."""
        if mask is None or not (self._paired or mask.ndim == 3):
            return mask
        widths = self._mask_widths if self._paired else [math.prod(self._choices), 0]
        parts = list(mask.flatten(1).split(widths, dim=1))
        for column in self._paired or [0]:
            table = parts[column].unflatten(1, self._choices[column : column + 2])
            second = table.any(1) if flat is None else row_at(table, self._index(flat, column))
            parts[column : column + 2] = table.any(2), second
        return torch.cat([part for part in parts if part.shape[1]], dim=1)

    def _noise(self, outputs: Tensor) -> Tensor:
        """Drawn by torch: uniform for a choice, and standard normal for a number."""
        shape, device = (outputs.shape[0], self.layout.width), outputs.device
        uniform, normal = torch.rand(shape, device=device), torch.randn(shape, device=device)
        return torch.where(self.is_choice, uniform, normal)

    def _no_noise(self, outputs: Tensor) -> Tensor:
        return -self.is_choice.float().expand(outputs.shape[0], -1)

    def _choose(self, outputs: Tensor, mask: Tensor | None, noise: Tensor) -> Tensor:
        """Flat actions in the environment's units."""
        parts = []
        if self.layout.mask_size:
            log_p = self._log_softmax(outputs, mask)
            parts.append(self.start + _pick(log_p, _columns(noise, self.categorical)))
        if self.layout.num_gaussian:
            z = self._sample_numbers(
                _columns(outputs, self.mean_outputs), _columns(noise, self.gaussian)
            )
            parts.append(self.center + self.scale * z)
        return self._join(parts)

    def _score(
        self, outputs: Tensor, log_p: Tensor | None, actions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The log-prob of flat `actions` and the entropy, both (rows,)."""
        log_prob = entropy = outputs.new_zeros(outputs.shape[0])
        if log_p is not None:
            index = (_columns(actions, self.categorical) - self.start).long()
            log_prob = log_p.gather(2, index[..., None]).sum((1, 2))
            entropy = -(log_p.exp() * log_p).sum((1, 2))
        if self.layout.num_gaussian:
            numbers = _columns(outputs, self.mean_outputs), _columns(actions, self.gaussian)
            return self._add_scores(log_prob, entropy, *numbers)
        return log_prob, entropy

    def _sample_numbers(self, means: Tensor, noise: Tensor) -> Tensor:
        return means + self.log_std.exp() * noise

    def _add_scores(
        self, log_prob: Tensor, entropy: Tensor, means: Tensor, actions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Add those of the continuous `actions`, which are in the environment's units."""
        deviation = ((actions - self.center) / self.scale - means) / self.log_std.exp()
        log_width = (self.log_std + self.scale.log() + LOG_ROOT_TWO_PI).sum()
        log_prob = log_prob - 0.5 * deviation.square().sum(1) - log_width
        return log_prob, entropy + log_width + 0.5 * self.layout.num_gaussian

    def _cloning_targets(self, actions: Tensor) -> Tensor:
        """The flat actions to fit by likelihood, so that the likeliest come to be these."""
        return actions

    def _join(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, dim=1)[:, self.order] if len(parts) > 1 else parts[0]

    def _log_softmax(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        """(rows, categorical columns, most choices)."""
        if mask is None and self._is_dense:
            return outputs.unflatten(1, self.exists.shape).log_softmax(2)
        allowed = self.exists if mask is None else self.exists & mask[:, self.mask_entries]
        return outputs[:, self.logit_outputs].masked_fill(~allowed, FORBIDDEN).log_softmax(2)


def log_stds(policy: nn.Module) -> list[nn.Parameter]:
    return [p for name, p in policy.named_parameters() if name.endswith("log_std") and p.numel()]


def own_std(policy: nn.Module, actions: ActionLayout) -> float:
    """The least of a user's policy's deviations, or 0 if a default floor might misjudge them.

    A bare `log_std` may be in the actions' own units, or belong to something else.
    """
    found = log_stds(policy)
    if len(found) != 1 or found[0].numel() not in (1, actions.num_gaussian):
        return 0.0
    is_ours = any(isinstance(module, ActionDistribution) for module in policy.modules())
    return found[0].min().exp().item() if is_ours or actions.scale.min() >= 1 else 0.0


def row_at(table: Tensor, index: Tensor) -> Tensor:
    """(rows, k) from (rows, n, k), by an index for each row."""
    return table.gather(1, index[:, None, None].expand(-1, 1, table.shape[2]))[:, 0]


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
