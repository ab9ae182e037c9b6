"""A game on tensors as a simulator of one agent, in which each agent of a copy has a column."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ppo.errors import InputError
from ppo.interfaces import Action, EnvSource, Info, Observation
from ppo.utils.nested import KeyPath, Nested, map_leaves, nest, pick, rows, walk
from ppo.utils.tensors import shaped
from ppo.vector.agents.game import return_key, roster_of
from ppo.vector.agents.roster import MASK, STATE
from ppo.vector.env_info import AGENT
from ppo.vector.making.simulators import attribute, holder_of
from ppo.vector.masks import MASK_KEYS, as_masks, mask_in, mask_leaf
from ppo.vector.simulators.simulator import LAST_KEYS


class SideBySide:
    """`env` has `num_envs`, and PettingZoo's parallel interface with a row for each copy.

    Agent k of copy i is in column `i * agents + k`. A copy ends when all its agents have.
    """

    def __init__(self, env: EnvSource, with_state: bool) -> None:
        self._env, self._copies = env, int(attribute(env, "num_envs"))
        self._ids = list(attribute(env, "possible_agents"))
        state = _state_space(env) if with_state else None
        self._roster = roster = roster_of(holder_of(env, "possible_agents"), state)
        self.agents = roster.as_plain() | {"seats": len(self._ids)}
        self.num_envs = self._copies * len(self._ids)
        self.single_observation_space = roster.observation_space
        self.single_action_space = roster.action_space
        for name in ("autoreset_mode", "metadata", "cfg", "auto_reset", "is_finite_horizon"):
            if holder_of(env, name) is not None:
                setattr(self, name, attribute(env, name))

    def reset(self, *, seed: int | None = None) -> tuple[Observation, Info]:
        obs, info = _parts(self._env.reset(seed=seed), "observations", "infos")
        self._device = torch.as_tensor(next(walk(obs))[1]).device
        self._returns = torch.zeros(self._copies, len(self._ids), device=self._device)
        self._state = self._present_state()
        self._blanks = [dict(self._blank_leaves(k)) for k in range(len(self._ids))]
        return self._shared(obs), self._info(info)

    def step(self, actions: Action) -> tuple[Observation, Tensor, Tensor, Tensor, Info]:
        count = len(self._ids)
        own = {}
        for k, agent in enumerate(self._ids):
            columns = rows(self._roster.own_action(k, actions), slice(k, None, count))
            own[agent] = map_leaves(Tensor.contiguous, columns)
        names = "observations", "rewards", "terminations", "truncations", "infos"
        obs, *outcomes, info = _parts(self._env.step(own), *names)
        rewards, terminated, truncated = map(self._by_agent, outcomes, names[1:4])
        ended = (terminated.bool() | truncated.bool()).all(1, keepdim=True)
        terminated, returns = terminated.bool() & ended, self._returns + rewards
        self._returns, shared = returns * ~ended, self._info(info)
        for name, column in zip(self._roster.names, returns.T, strict=True):
            shared[return_key(name)] = column.repeat_interleave(count)
        for key in [key for key in LAST_KEYS if info.get(key) is not None]:
            shared[key] = self._shared(info[key])  # with the state before it, for want of its own
        self._state = self._present_state()
        flags = terminated.flatten(), (ended & ~terminated).flatten()
        return self._shared(obs), rewards.flatten(), *flags, shared

    def _shared(self, obs: Mapping[object, Observation]) -> Observation:
        """In the spaces through which one policy plays all agents."""
        each = [self._blanks[k] | dict(self._own_leaves(k, obs)) for k in range(len(self._ids))]
        space = self.single_observation_space
        return nest(space, [_columns([one[path] for one in each]) for path, _ in walk(space)])

    def _own_leaves(self, k: int, obs: Nested) -> Iterator[tuple[KeyPath, Tensor]]:
        (name, layout, actions), roster = self._roster.agents[k], self._roster
        leaves = layout.split(pick(obs, "observations", (self._ids[k],)))
        for leaf, values in zip(layout.leaves, leaves, strict=True):
            what = f"{leaf.name} of agent {name!r}"
            yield roster.own_path(k) + leaf.path, shaped(values, (self._copies, *leaf.shape), what)
        if roster.adds_mask and (index := mask_leaf(layout, actions)) is not None:
            yield (MASK,), self._mask(k, as_masks(leaves[index]))
        yield from walk(self._state, (STATE,)) if roster.state else ()

    def _blank_leaves(self, k: int) -> Iterator[tuple[KeyPath, Tensor]]:
        for path, space in walk(self.single_observation_space):
            blank = np.full(space.shape, k if path == (AGENT,) else getattr(space, "start", 0))
            one = torch.as_tensor(blank.astype(space.dtype), device=self._device)
            yield (
                path,
                self._mask(k, None) if path == (MASK,) else one.expand(self._copies, *one.shape),
            )

    def _mask(self, k: int, own: Tensor | None) -> Tensor:
        shared = torch.as_tensor(self._roster.shared_mask(k, None), device=self._device)
        shared = shared.repeat(self._copies, 1)
        if own is not None:
            part = shared[:, self._roster.own_choices(k)]
            part[...] = shaped(own, tuple(part.shape), "an action mask") != 0
        return shared

    def _info(self, info: Info) -> Info:
        """The numbers that every agent's has, and those of the whole game."""
        each, count = [info.get(agent) or {} for agent in self._ids], len(self._ids)
        shared = {k: v for k, v in info.items() if k not in (*self._ids, *LAST_KEYS)}
        shared = map_leaves(
            lambda x: x.repeat_interleave(count, 0) if self._has_rows(x) else x, shared
        )
        for key in [key for key in each[0] if key not in MASK_KEYS]:
            if all(self._has_rows(own.get(key)) for own in each):
                shared[key] = _columns([own[key] for own in each])
        if any(mask_in(own) is not None for own in each):
            shared[MASK] = _columns([self._mask(k, mask_in(own)) for k, own in enumerate(each)])
        return shared

    def _has_rows(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.shape[:1] == (self._copies,)

    def _by_agent(self, values: Mapping[object, Tensor], name: str) -> Tensor:
        each = [pick(values, name, (agent,)) for agent in self._ids]
        return torch.stack([shaped(x, (self._copies,), name).to(self._device) for x in each], 1)

    def _present_state(self) -> Observation:
        return self._roster.state and map_leaves(torch.clone, attribute(self._env, "state")())


def _columns(each: list[Tensor]) -> Tensor:
    return torch.stack(each, 1).flatten(0, 1)


def _parts(result: Nested, *names: str) -> Nested:
    is_whole = isinstance(result, tuple) and len(result) == len(names)
    if not (is_whole and all(isinstance(part, Mapping) for part in result)):
        raise InputError(f"other than dicts by agent of ({', '.join(names)})")
    return result


def _state_space(env: EnvSource) -> spaces.Space:
    if not isinstance(space := attribute(env, "state_space"), spaces.Space):
        raise InputError("--critic-only state needs the simulator's state() and its state_space.")
    return space
