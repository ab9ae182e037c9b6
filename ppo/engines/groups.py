"""An optimizer's parameter groups: their rates, and what a user has changed in them."""

import torch

from ppo.interfaces import State
from ppo.networks.frozen import freeze, thaw


class ParameterGroups:
    """Each group's rate keeps its ratio to the learner's.

    A rate that something else has written, as torch's schedulers do, gives the group a new ratio.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, lr: float) -> None:
        self._optimizer, self._as_made = optimizer, self._options(optimizer)
        # While the learner's rate is `_base`, those of the groups are `_rates`.
        self._base, self._rates = lr, [group.get("lr", lr) for group in optimizer.param_groups]
        self._written, self._share, self._was_set = list(self._rates), 1.0, False

    def follow(self, lr: float) -> list[float]:
        """Give the groups their rates for this one of the learner's, and return them."""
        self._heed_changes()
        self._share = lr / self._base if self._base else 1
        self._write([lr if rate == self._base else rate * self._share for rate in self._rates])
        return self._written

    def state_dict(self) -> State:
        """Only what has been changed, so that the rest follows a resumed run's settings."""
        self._heed_changes()
        options = [
            {name: value for name, value in now.items() if repr(value) != repr(then.get(name))}
            for now, then in zip(self._options(self._optimizer), self._as_made, strict=True)
        ]
        state: State = {"options": freeze(options)} if any(options) else {}
        if self._was_set:
            state["rates"] = freeze([self._base, self._rates, self._share, self._written])
        return state

    def load_state_dict(self, state: State) -> None:
        groups = self._optimizer.param_groups
        for group, options in zip(groups, thaw(state.get("options", [])), strict=False):
            group.update(options)
        if "rates" in state and len(state["rates"][1]) == len(groups):
            self._base, self._rates, self._share, written = thaw(state["rates"])
            self._was_set = True
            self._write(written)

    def _write(self, rates: list[float]) -> None:
        self._written = rates
        for group, rate in zip(self._optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def _heed_changes(self) -> None:
        for index, group in enumerate(self._optimizer.param_groups):
            rate = group.get("lr", self._written[index])
            if rate != self._written[index] and self._share:
                self._rates[index], self._written[index] = rate / self._share, rate
                self._was_set = True

    @staticmethod
    def _options(optimizer: torch.optim.Optimizer) -> list[State]:
        return [
            {name: value for name, value in group.items() if name not in ("params", "lr")}
            for group in optimizer.param_groups
        ]
