"""The agents of an environment, and the two spaces through which one policy plays them all."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from ppo.errors import InputError, suggest
from ppo.interfaces import Action, Observation, State
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.spaces.padded import Limits
from ppo.spaces.serial import decode_space, encode_space, outline
from ppo.utils.nested import KeyPath, Nested
from ppo.vector.env_info import AGENT
from ppo.vector.masks import MASK_KEYS, as_masks, mask_leaf

# The keys of the shared observation.
MASK, OWN, STATE = MASK_KEYS[0], "observation", "state"


class Agent(NamedTuple):
    name: str
    observations: ObservationLayout
    actions: ActionLayout


class Roster:
    """Agents are known by their index here, which is the shared observation's `agent`.

    Where their spaces differ, the shared space is a Dict with a slot for each kind, named after
    the first agent that has it. An agent's observation leaves the other slots blank, and only its
    own slot of an action counts.
    """

    def __init__(
        self, agents: Sequence[Agent], state: spaces.Space | None, limits: Limits | None = None
    ) -> None:
        self.agents, self.names = agents, [agent.name for agent in agents]
        self.state = None if state is None else ObservationLayout(state, limits)
        self._sees = _slots(self.names, [a.observations.space for a in agents], bounds=False)
        self._does = _slots(self.names, [a.actions.space for a in agents], bounds=True)
        seen = {slot: agents[self.index(slot)].observations for slot in self._sees}
        self._actions = {slot: agents[self.index(slot)].actions for slot in self._does}
        self._blanks = {slot: _blank(layout) for slot, layout in seen.items()}
        self._indices = [np.array(k) for k in range(len(agents))]  # which need no converting
        self._mask_leaves = [mask_leaf(agent.observations, agent.actions) for agent in agents]
        self.action_space = _joined({slot: one.space for slot, one in self._actions.items()})
        self.actions = ActionLayout(self.action_space)
        mask_size = self.actions.mask_size
        # Where all are alike, a mask in the agent's own observation serves as it is.
        is_masked = any(leaf is not None for leaf in self._mask_leaves)
        has_slots = len(self._actions) > 1 or (len(seen) > 1 and is_masked)
        self.adds_mask = bool(mask_size and has_slots)
        self._open_masks = {slot: self._open_mask(slot) for slot in self._actions}
        parts: dict[str, spaces.Space] = {}
        if self.adds_mask:  # first, since the first mask in an observation is the one that counts
            parts[MASK] = spaces.MultiBinary(mask_size)
        parts[AGENT] = spaces.Discrete(len(agents))
        parts[OWN] = _joined({slot: layout.space for slot, layout in seen.items()})
        if self.state:
            parts[STATE] = self.state.space
        self.observation_space = spaces.Dict(list(parts.items()))
        layouts = [agent.observations for agent in agents] + [self.state] * bool(self.state)
        self.left_out = list(dict.fromkeys(key for one in layouts if one for key in one.left_out))

    def as_plain(self) -> State:
        described = [
            [agent.name, encode_space(agent.observations.space), encode_space(agent.actions.space)]
            for agent in self.agents
        ]
        return {"agents": described, "state": self.state and encode_space(self.state.space)}

    @classmethod
    def from_plain(cls, plain: State) -> "Roster":
        agents = [
            Agent(name, ObservationLayout(decode_space(sees)), ActionLayout(decode_space(does)))
            for name, sees, does in plain["agents"]
        ]
        return cls(agents, plain["state"] and decode_space(plain["state"]))

    def index(self, name: object) -> int:
        if str(name) not in self.names:
            raise InputError(
                f"there is no agent {name!r}.{suggest(str(name), self.names)} "
                f"The agents are {', '.join(self.names):.200}."
            )
        return self.names.index(str(name))

    def teams(self) -> np.ndarray | None:
        """0 or 1 for each agent, if there are two agents, or two teams: red_0, red_1, blue_0."""
        teams = [re.sub(r"[\W_]*\d+$", "", name) for name in self.names]
        teams = self.names if len(teams) == 2 else teams
        if len(set(teams)) != 2:
            return None
        return np.array([team != teams[0] for team in teams], np.int64)

    def sides(self) -> np.ndarray:
        """`teams`, where there must be two."""
        if (teams := self.teams()) is None:
            raise InputError(
                f"playing against an opponent takes two sides, and the agents are "
                f"{', '.join(self.names):.200}.\nThere must be two agents, or two teams with names "
                "such as red_0, red_1, blue_0 and blue_1."
            )
        return teams

    def shared_observation(self, k: int, obs: Observation, state: Observation) -> Observation:
        """From agent k's own, which is checked. It keeps no array that the environment has."""
        layout = self.agents[k].observations
        leaves = _checked(layout, obs)
        own = layout.nest(leaves)
        shared = {
            AGENT: self._indices[k],
            OWN: self._blanks | {self._sees[k]: own} if len(self._blanks) > 1 else own,
        }
        if self.adds_mask:
            leaf = self._mask_leaves[k]
            mask = None if leaf is None else as_masks(leaves[leaf][None])[0]
            shared[MASK] = self.shared_mask(k, mask)
        if self.state:
            try:
                leaves = _checked(self.state, _blank(self.state) if state is None else state)
            except InputError as error:
                raise InputError(f"{error}, from state()") from None
            shared[STATE] = self.state.nest(leaves)
        return shared

    def shared_mask(self, k: int, mask: Nested) -> np.ndarray:
        """From agent k's own, or from None for one that allows it everything."""
        shared, layout = self._open_masks[self._does[k]].copy(), self.agents[k].actions
        if mask is not None and layout.mask_size:
            shared[self.own_choices(k)] = own = layout.convert_mask(mask)
            if not layout.has_choice(own):
                raise InputError("an action mask that allows no action")
        return shared

    def own_path(self, k: int) -> KeyPath:
        """Where agent k's observation lies in the shared one."""
        return (OWN, self._sees[k]) if len(self._blanks) > 1 else (OWN,)

    def own_columns(self, k: int) -> slice:
        """Its part of a flat shared action."""
        return _span({slot: one.width for slot, one in self._actions.items()}, self._does[k])

    def own_choices(self, k: int) -> slice:
        """Its part of a shared mask."""
        return _span({slot: one.mask_size for slot, one in self._actions.items()}, self._does[k])

    def own_action(self, k: int, shared: Action) -> Action:
        return shared[self._does[k]] if len(self._actions) > 1 else shared

    def _open_mask(self, own: str) -> np.ndarray:
        """The other slots get one choice each, which adds nothing to a log-prob or a gradient."""
        parts = []
        for slot, layout in self._actions.items():
            counts = layout.mask_widths[layout.mask_widths > 0]
            parts.append(np.full(layout.mask_size, slot == own))
            parts[-1][counts.cumsum() - counts] = True
        return np.concatenate(parts)


def _slots(names: Sequence[str], each: Sequence[spaces.Space], bounds: bool) -> list[str]:
    """For each agent, the name of the first that has such a space."""
    outlines = [outline(space, bounds=bounds) for space in each]
    return [names[outlines.index(one)] for one in outlines]


def _span(sizes: Mapping[str, int], slot: str) -> slice:
    start = sum(list(sizes.values())[: list(sizes).index(slot)])
    return slice(start, start + sizes[slot])


def _joined(slots: Mapping[str, spaces.Space]) -> spaces.Space:
    return spaces.Dict(list(slots.items())) if len(slots) > 1 else next(iter(slots.values()))


def _blank(layout: ObservationLayout) -> Observation:
    return layout.nest([leaf.blank(leaf.shape) for leaf in layout.leaves])


def _checked(layout: ObservationLayout, obs: Observation) -> list[np.ndarray]:
    leaves = layout.convert(obs)
    if complaint := layout.complaint(leaves):
        raise InputError(complaint)
    return [values.astype(leaf.dtype) for leaf, values in zip(layout.leaves, leaves, strict=True)]
