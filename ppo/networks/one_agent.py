"""A shared policy as the policy of one of its agents, to deploy or export."""

from typing import NoReturn

from torch import Tensor, nn

from ppo.errors import InputError
from ppo.interfaces import Observation, UserCode
from ppo.networks.agents import Seat
from ppo.networks.batches import actions_tensor, flat_actions
from ppo.networks.custom import ActChooser, make_policy
from ppo.networks.provenance import provenance_of
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.utils.nested import Nested


class OneAgent(nn.Module):
    """It has that agent's own spaces. It only plays: the shared policy is what learns."""

    def __init__(self, shared: UserCode, name: object) -> None:
        super().__init__()
        self.shared, self._actions = shared, ActionLayout(shared.action_space)
        self.seat = Seat(shared.provenance, name, ObservationLayout(shared.observation_space))
        self.provenance = self.seat.provenance(shared.provenance)

    def checkpoint_content(self) -> NoReturn:
        raise InputError(
            "one agent's part of a policy can't be saved alone. Save the whole policy and load it "
            "with `agent`, or export this one."
        )

    def act(
        self,
        states: Observation,
        mask: Tensor | None = None,
        noise: Tensor | None = None,
        deterministic: bool = False,
    ) -> dict[str, Nested]:
        if noise is None:
            raise InputError("the policy of one agent plays through predict(), and can't learn.")
        seat, rows = self.seat, noise.shape[0]
        mask = seat.mask(mask, rows, self.provenance)
        chooser = ActChooser(self.shared, self._actions, deterministic)
        out = chooser.act(seat.states(states), mask, None, seat.noise(noise))
        own = flat_actions(self._actions, out["a"], rows)[:, seat.columns]
        return out | {"a": actions_tensor(seat.actions, own)}


def for_agent(policy: UserCode, name: object) -> UserCode:
    if not provenance_of(policy).agents:
        raise InputError("this policy was not trained on a game of many agents: leave `agent` out.")
    one = OneAgent(policy, name)
    one.provenance.spaces = spaces = one.seat.observations.space, one.seat.actions.space
    one.provenance.own_parts = None
    return make_policy(one, spaces, {})
