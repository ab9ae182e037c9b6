"""A simulator's habits made regular, with nothing read back from its device."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from ppo.errors import InputError
from ppo.interfaces import EnvSource, Info, Observation
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.vector import masks
from ppo.vector.build.simulators import attribute
from ppo.vector.simulators.infos import last_key
from ppo.vector.simulators.tensors import ActionBounds, gymnasium_space, observation_leaves, shaped


class Step(NamedTuple):
    """Tensors have a row for each copy. They may be the simulator's, which reuses them."""

    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    ended: Tensor
    valid: Tensor  # false for a step that only resets its copy
    returns: Tensor  # of each episode, up to and with this step
    lengths: Tensor
    last: list[Tensor] | None  # the leaves of the true last observations, in the rows of `has_last`
    has_last: Tensor
    info: Info


class Simulator:
    """`obs` and `mask` are the present state, and hold only until the next step."""

    obs: list[Tensor]
    mask: Tensor | None

    def __init__(self, env: EnvSource) -> None:
        self.env, self.num_envs = env, int(attribute(env, "num_envs"))
        space = gymnasium_space(attribute(env, "single_observation_space"))
        self.observations = ObservationLayout(space)
        self.actions = ActionLayout(gymnasium_space(attribute(env, "single_action_space")))
        self._mask_leaf = masks.mask_leaf(self.observations, self.actions)
        self.metadata = _own_metadata(env)
        mode = attribute(env, "autoreset_mode") or self.metadata.get("autoreset_mode")
        self.mode = AutoresetMode(mode or AutoresetMode.SAME_STEP)
        if self.mode == AutoresetMode.DISABLED or attribute(env, "auto_reset") is False:
            raise InputError("a simulator must reset its finished copies: turn its autoreset on.")
        self.released_masks_only = False
        self.masked = 0  # where masks were found, as flags: see masks.py

    @torch.no_grad()
    def reset(self, seed: int | None) -> None:
        result = self.env.reset(seed=seed)
        if not isinstance(result, tuple) or len(result) != 2:
            raise InputError(f"a {type(result).__name__}, where (observations, info) is due")
        self.masked = 0
        self._observe(result[0], _as_info(result[1]))
        self.device = self.obs[0].device
        self.bounds = ActionBounds(self.actions, self.device)
        self.returns = torch.zeros(self.num_envs, dtype=torch.float64, device=self.device)
        self.lengths = torch.zeros(self.num_envs, dtype=torch.int32, device=self.device)
        self._valid = torch.ones(self.num_envs, dtype=torch.bool, device=self.device)

    @torch.no_grad()
    def step(self, flat_actions: Tensor) -> Step:
        result = self.env.step(self.bounds.to_batch(flat_actions))
        if not isinstance(result, tuple) or len(result) != 5:
            raise InputError("other than (observations, rewards, terminated, truncated, info)")
        self._observe(result[0], info := _as_info(result[4]))
        valid = self._valid.clone()  # all state changes in place, as a CUDA graph needs
        rewards = self._column(result[1], "rewards").where(valid, 0)
        terminated = self._column(result[2], "terminated flags").bool() & valid
        truncated = self._column(result[3], "truncated flags").bool() & valid
        ended = terminated | truncated
        returns, lengths = self.returns + rewards, self.lengths + valid
        self.returns.copy_(returns).masked_fill_(ended, 0)
        self.lengths.copy_(lengths).masked_fill_(ended, 0)
        if self.mode == AutoresetMode.NEXT_STEP:
            self._valid.copy_(~ended)
            if self.mask is not None:  # the action that answers a last state is ignored
                self.mask = self.mask | ended[:, None]
        last = self._last_observations(info, ended)
        return Step(rewards, terminated, truncated, ended, valid, returns, lengths, *last, info)

    def _column(self, values: object, name: str) -> Tensor:
        return shaped(values, (self.num_envs,), name).to(self.device)

    def _observe(self, obs: Observation, info: Info) -> None:
        self.obs = observation_leaves(self.observations, obs, self.num_envs)
        self.mask = self._find_mask(info) if self.actions.mask_size else None

    def _last_observations(self, info: Info, ended: Tensor) -> tuple[list[Tensor] | None, Tensor]:
        if self.mode == AutoresetMode.NEXT_STEP:
            return self.obs, ended
        if (key := last_key(info)) is None:
            return None, torch.zeros_like(ended)
        try:
            leaves = observation_leaves(self.observations, info[key], self.num_envs)
        except InputError as error:
            raise InputError(
                f"in info[{key!r}], which needs a row for each copy, {error}"
            ) from None
        if f"_{key}" in info:
            ended = ended & self._column(info[f"_{key}"], f"info['_{key}']").bool()
        return leaves, ended

    def _find_mask(self, info: Info) -> Tensor | None:
        keys = masks.RELEASED_MASK_KEYS if self.released_masks_only else masks.MASK_KEYS
        key, leaf = masks.mask_key(info, keys), self._mask_leaf
        if (method := attribute(self.env, masks.MASK_METHOD)) is not None:
            found, is_released = method() if callable(method) else method, True
        elif key:
            found, is_released = info[key], key in masks.RELEASED_MASK_KEYS
        elif leaf is not None and not self.released_masks_only:
            found, is_released = masks.as_masks(self.obs[leaf]), False
        else:
            return None
        self.masked = masks.IN_RELEASED_PLACE if is_released else masks.IN_NEWER_PLACE
        return shaped(found, (self.num_envs, self.actions.mask_size), "an action mask") != 0


def _own_metadata(env: EnvSource) -> Info:
    """Not the dict that all of Gymnasium's vector classes share, into which ALE writes its mode."""
    metadata = attribute(env, "metadata")
    return {} if metadata is VectorEnv.metadata else dict(metadata or {})


def _as_info(info: object) -> Info:
    if info is not None and not isinstance(info, Mapping):
        raise InputError(f"a {type(info).__name__} as the info, where a dict of tensors is due")
    return dict(info or {})
