"""The last layers of a policy, and what gives their outputs a meaning."""

from collections.abc import Sequence

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from ppo.config.parsing import count
from ppo.config.settings import DEFAULTS, parse_argument, parse_value
from ppo.errors import InputError, notice_once
from ppo.interfaces import Action
from ppo.nn.batches import ArrayLike, module_list
from ppo.nn.bounded import DISTRIBUTIONS
from ppo.nn.distributions import ActionDistribution, row_at
from ppo.nn.encoders import linear
from ppo.nn.normalizers import ValueNormalizer
from ppo.nn.tracing import may_read
from ppo.spaces.actions import ActionLayout
from ppo.utils.nested import Nested

# A policy starts out even in its actions, and with values of zero.
ACTION_GAIN, VALUE_GAIN = 0.01, 0.0
# The logit of an element that isn't there. It is above that of a forbidden one, so where a mask
# allows none of those that are there, the mask still holds.
ABSENT = -1e9


class ActionHead(nn.Module):
    """From (rows, `in_features`) to actions in any space, through one linear layer."""

    def __init__(
        self,
        in_features: int,
        action_space: spaces.Space,
        *,
        distribution: str = DEFAULTS.distribution,
        initial_std: float = DEFAULTS.initial_std,
    ) -> None:
        super().__init__()
        self._linear = _linear(in_features, ActionLayout(action_space).num_outputs, ACTION_GAIN)
        kind = DISTRIBUTIONS[parse_argument("distribution", distribution)]
        self._distribution = kind(action_space, initial_std)

    def forward(
        self,
        features: Tensor,
        actions: Action = None,
        *,
        mask: ArrayLike | None = None,
        noise: ArrayLike | None = None,
    ) -> dict[str, Nested]:
        """Sample actions, or score those given: `a`, and (rows,) `log_pi_a` and `ent`.

        Pass on the `mask` and `noise` that the trainer gives to `act`. Without `noise`, it samples
        with torch's global generator.
        """
        outputs = self._linear(_checked(features, self._linear.in_features, self))
        return self._distribution(outputs, actions, mask=mask, noise=noise)


class PairHead(nn.Module):
    """From (rows, `in_features`) to two choices, of which the second depends on the first.

    It is called as `ActionHead` is. Both follow a mask over pairs, but this one also has logits of
    the second choice for each first one.
    """

    def __init__(self, in_features: int, action_space: spaces.Space) -> None:
        super().__init__()
        self._distribution = ActionDistribution(action_space)
        self._sizes = self._distribution.layout.choices.tolist()
        if len(self._sizes) != 2 or not all(self._sizes):
            raise InputError(f"PairHead takes a space of two choices, not {action_space}.")
        self._linear = _linear(in_features, self._sizes[0] * (1 + self._sizes[1]), ACTION_GAIN)

    def forward(
        self,
        features: Tensor,
        actions: Action = None,
        *,
        mask: ArrayLike | None = None,
        noise: ArrayLike | None = None,
    ) -> dict[str, Nested]:
        table = self._linear(_checked(features, self._linear.in_features, self))
        table, distribution = table.unflatten(1, (self._sizes[0], -1)), self._distribution
        first, seconds = table[..., 0], table[..., 1:]
        draws = distribution.draws(features, actions, noise)
        index = distribution.index_in(0, torch.cat([first, seconds[:, 0]], 1), actions, mask, draws)
        outputs = torch.cat([first, row_at(seconds, index)], dim=1)
        return distribution(outputs, actions, mask=mask, noise=draws)


class ElementHead(nn.Module):
    """To actions whose first choice is the index of an element. What follows it depends on that.

    Each element is scored from its own `element_features` and the row's `in_features`, so no weight
    depends on their number or order. For several choices, give a list with the size of each one's
    elements, or None for one that is not among elements.
    """

    def __init__(
        self,
        in_features: int,
        element_features: int | Sequence[int | None],
        action_space: spaces.Space,
        *,
        distribution: str = DEFAULTS.distribution,
        initial_std: float = DEFAULTS.initial_std,
    ) -> None:
        super().__init__()
        kind = DISTRIBUTIONS[parse_argument("distribution", distribution)]
        self._distribution = kind(action_space, initial_std)
        self._is_single = not isinstance(element_features, Sequence)
        sizes: Nested = [element_features] if self._is_single else element_features
        choices = self._distribution.layout.choices
        if len(sizes) > np.count_nonzero(choices):
            raise InputError(
                f"{len(sizes)} of an action's choices are to be among elements, but {action_space} "
                f"has {np.count_nonzero(choices)}.\n"
                "Each takes a Discrete, or an entry of a MultiDiscrete."
            )
        columns = zip(np.flatnonzero(choices).tolist(), sizes, strict=False)
        pointing = {column: size for column, size in columns if size is not None}
        self._columns, self._widths = list(pointing), np.maximum(choices, 1).tolist()
        self._pointers = module_list(
            Pointer(in_features, size, is_followed=column + 1 < len(choices))
            for column, size in pointing.items()
        )
        self._in_features, self._others = in_features, nn.ModuleDict()
        for column, width in enumerate(self._widths):
            if column not in pointing:
                self._others[str(column)] = _linear(in_features, width, ACTION_GAIN)

    def forward(
        self,
        features: Tensor,
        elements: Nested,
        actions: Action = None,
        *,
        mask: ArrayLike | None = None,
        noise: ArrayLike | None = None,
    ) -> dict[str, Nested]:
        """As `ActionHead`. `elements` is what an `ElementEncoder` gives, or a list with such a pair
        for each choice among elements: their features (rows, n, size), and `present` (rows, n).
        """
        distribution, context = self._distribution, _checked(features, self._in_features, self)
        draws = distribution.draws(features, actions, noise)
        sets = [elements] if self._is_single else [one for one in elements if one is not None]
        pointers = dict(zip(self._columns, zip(self._pointers, sets, strict=True), strict=True))
        each = [context.new_zeros(context.shape[0], width) for width in self._widths]
        for column, width in enumerate(self._widths):
            if column not in pointers:
                each[column] = self._others[str(column)](context)
                continue
            pointer, (own, present) = pointers[column]
            each[column] = pointer(context, own, present.bool(), width)
            if column + 1 < len(each):
                index = distribution.index_in(column, torch.cat(each, 1), actions, mask, draws)
                context = pointer.given(context, own, present.bool(), index)
        return distribution(torch.cat(each, dim=1), actions, mask=mask, noise=draws)

    def resize(self, action_space: spaces.Space) -> bool:
        """Take a space that differs only in how many elements can be chosen, if this is one."""
        old, new = self._distribution, ActionLayout(action_space)
        if (new.paths, new.slices, new.paired) != (
            old.layout.paths,
            old.layout.slices,
            old.layout.paired,
        ):
            return False
        is_pointer = np.isin(np.arange(new.width), self._columns) & (new.choices > 0)
        if any(new.low != old.layout.low) or any((new.high != old.layout.high) & ~is_pointer):
            return False
        self._distribution = type(old)(action_space, DEFAULTS.initial_std).to(old.log_std.device)
        self._distribution.log_std, self._widths = old.log_std, np.maximum(new.choices, 1).tolist()
        return True


class Pointer(nn.Module):
    """One choice among elements (Vinyals et al., 2015)."""

    def __init__(self, in_features: int, size: int, is_followed: bool) -> None:
        super().__init__()
        size = parse_value("element_features", size, count(1))
        self.key, self.query = linear(size, size, 1.0), _linear(in_features, size, 1.0)
        self.score = linear(size, 1, ACTION_GAIN)
        if is_followed:
            self.chosen = linear(size, in_features)

    def forward(self, context: Tensor, elements: Tensor, present: Tensor, width: int) -> Tensor:
        """(rows, `width`) logits."""
        if may_read(present) and present[:, width:].any():
            notice_once(
                f"warning: only the first {width} elements can be chosen, since the action space "
                "has no more choices. An ActorCritic's for_actions(space) takes a larger one."
            )
        scores = self.score((self.key(elements) + self.query(context)[:, None]).relu())[..., 0]
        logits = nn.functional.pad(scores.masked_fill(~present, ABSENT), (0, width), value=ABSENT)
        return logits[:, :width]

    def given(self, context: Tensor, elements: Tensor, present: Tensor, index: Tensor) -> Tensor:
        """The context, once that element is chosen."""
        places = torch.arange(present.shape[1], device=index.device)
        is_other = ~present | (places != index[:, None])
        element = elements.masked_fill(is_other[..., None], 0).sum(1)
        return context + (context + self.chosen(element)).relu()


class ValueHead(nn.Module):
    """From (rows, `in_features`) to (rows,) values in reward units, through one linear layer.

    The layer predicts standardized returns, so it fits rewards of any size.
    """

    def __init__(self, in_features: int) -> None:
        super().__init__()
        self._linear = _linear(in_features, 1, VALUE_GAIN)
        self._returns = ValueNormalizer()

    def forward(self, features: Tensor) -> Tensor:
        return self._returns(self._linear(_checked(features, self._linear.in_features, self))[:, 0])

    def loss(self, v: Tensor, returns: ArrayLike) -> Tensor:
        """The mean squared error, in units of the returns' variance."""
        return self._returns.loss(v, returns)

    def update(self, returns: ArrayLike) -> None:
        """Take in returns. Once their variance is known, this changes no value (PopArt)."""
        self._returns.update(returns, self._linear)


def _linear(in_features: int, out_features: int, gain: float) -> nn.Linear:
    return linear(parse_value("in_features", in_features, count(1)), out_features, gain)


def _checked(features: Tensor, size: int, head: nn.Module) -> Tensor:
    if features.shape[1:] != (size,):
        raise InputError(
            f"{type(head).__name__} got features of shape {tuple(features.shape)}, where "
            f"(rows, {size}) is due."
        )
    return features
