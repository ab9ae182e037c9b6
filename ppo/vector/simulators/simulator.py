"""A simulator's habits made regular, with nothing read back from its device."""

from collections.abc import Mapping
from typing import NamedTuple, cast

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from torch import Tensor

from ppo.errors import InputError
from ppo.interfaces import Action, EnvSource, Info, Observation, UserCode
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.utils.nested import nest
from ppo.utils.tensors import shaped
from ppo.vector.batched import autoreset_mode
from ppo.vector.making.simulators import attribute
from ppo.vector.masks import MASK_METHOD, MaskFinder, mask_in, masked_actions

# Gymnasium's and Isaac Lab's name, and ManiSkill's.
LAST_KEYS = "final_obs", "final_observation"
LAST_INFO = "final_info"


class Step(NamedTuple):
    """Tensors have a row for each copy. They may be the simulator's, which reuses them."""

    obs: list[Tensor]
    masks: Tensor | None
    outcome: tuple[Tensor, Tensor, Tensor]  # rewards, terminated, truncated
    last: list[Tensor]  # the leaves of the true last observations, if it gives any
    has_last: Tensor  # the copies for which it does, should they have ended
    info: Info


class Simulator:
    """It keeps nothing from step to step, so a CUDA graph can stand for `step`."""

    def __init__(self, env: EnvSource) -> None:
        self.env, self.num_envs = env, int(attribute(env, "num_envs"))
        space = _gymnasium_space(attribute(env, "single_observation_space"))
        self.observations = ObservationLayout(space)
        actions = _gymnasium_space(attribute(env, "single_action_space"))
        self.actions = masked_actions(self.observations, actions, self._first_mask)
        self.masks = MaskFinder(self.observations, self.actions)
        declared = attribute(env, "autoreset_mode"), attribute(env, "metadata")
        self.mode = autoreset_mode(*declared, default=AutoresetMode.SAME_STEP)
        if self.mode is AutoresetMode.DISABLED or _option(env, "auto_reset") is False:
            raise InputError("a simulator must reset its finished copies: turn its autoreset on.")
        self._is_finite_horizon = bool(_option(env, "is_finite_horizon"))

    @torch.no_grad()
    def reset(self, seed: int | None) -> tuple[list[Tensor], Tensor | None]:
        """Returns the observations' leaves and the masks."""
        result = self.env.reset(seed=seed)
        if not isinstance(result, tuple) or len(result) != 2:
            raise InputError(f"a {type(result).__name__}, where (observations, info) is due")
        obs, masks = self._observe(result[0], _as_info(result[1]))
        self.device = obs[0].device
        self.bounds = ActionBounds(self.actions, self.device)
        return obs, masks

    @torch.no_grad()
    def step(self, flat_actions: Tensor) -> Step:
        result = self.env.step(self.bounds.to_batch(flat_actions))
        if not isinstance(result, tuple) or len(result) != 5:
            raise InputError("other than (observations, rewards, terminated, truncated, info)")
        obs, masks = self._observe(result[0], info := _as_info(result[4]))
        rewards = self._column(result[1], "rewards")
        terminated = self._column(result[2], "terminated flags").bool()
        truncated = self._column(result[3], "truncated flags").bool()
        terminated, truncated = self._as_valued(terminated, truncated, rewards, info)
        last, has_last = self._last_observations(obs, info)
        last = [_finite_where(terminated, leaf) for leaf in last]
        obs = last if self.mode is AutoresetMode.NEXT_STEP else obs
        return Step(obs, masks, (rewards, terminated, truncated), last, has_last, info)

    def _as_valued(
        self, terminated: Tensor, truncated: Tensor, rewards: Tensor, info: Info
    ) -> tuple[Tensor, Tensor]:
        """The flags as GAE reads them: nothing follows a termination, and a truncation goes on."""
        if self._is_finite_horizon:
            return terminated | truncated, truncated
        if (succeeded := _successes(info, terminated)) is None:
            return terminated, truncated
        # ManiSkill cuts an episode at a goal that would go on paying. Were that worth 0, hovering
        # beside the goal would be worth more. Where steps cost, the end is itself the reward.
        is_cut = terminated & succeeded & (rewards > 0)
        return terminated & ~is_cut, truncated | is_cut

    def _first_mask(self) -> Tensor:
        _, info = self.env.reset(seed=None)
        masks = mask_in(info) if (method := attribute(self.env, MASK_METHOD)) is None else method
        return (masks() if callable(masks) else masks)[0]

    def _column(self, values: object, name: str) -> Tensor:
        return shaped(values, (self.num_envs,), name).to(self.device)

    def _observe(self, obs: Observation, info: Info) -> tuple[list[Tensor], Tensor | None]:
        leaves = _observation_leaves(self.observations, obs, self.num_envs)
        if (masks := self.masks.find(attribute(self.env, MASK_METHOD), info, leaves)) is None:
            return leaves, None
        masks = masks.flatten(1) if self.actions.paired else masks
        return leaves, shaped(masks, (self.num_envs, self.actions.mask_size), "an action mask") != 0

    def _last_observations(self, obs: list[Tensor], info: Info) -> tuple[list[Tensor], Tensor]:
        everyone = torch.ones(self.num_envs, dtype=torch.bool, device=self.device)
        if self.mode is AutoresetMode.NEXT_STEP:
            return obs, everyone
        if (key := _last_key(info)) is None:
            return [], ~everyone
        try:
            leaves = _observation_leaves(self.observations, info[key], self.num_envs)
        except InputError as error:
            raise InputError(
                f"in info[{key!r}], which needs a row for each copy, {error}"
            ) from None
        return leaves, self._column(info.get(f"_{key}", everyone), f"info['_{key}']").bool()


class ActionBounds:
    """`ActionLayout`'s `bound` and `to_batch`, on a device."""

    def __init__(self, layout: ActionLayout, device: torch.device) -> None:
        self._layout = layout
        bounds = np.stack([layout.low, layout.high])  # in float64, as a space's own may be
        self._low, self._high = torch.as_tensor(bounds, device=device)
        self._is_number = torch.as_tensor(layout.choices == 0, device=device)

    def allows(self, flat: Tensor) -> Tensor:
        """Which entries are finite numbers, or choices that exist."""
        is_choice = flat == flat.round().double().clamp(self._low, self._high)
        return torch.where(self._is_number, flat.isfinite(), is_choice)

    def to_batch(self, flat: Tensor) -> Action:
        """New tensors, in the space. A NaN is found after the rollout, and no physics gets it."""
        layout, flat = self._layout, flat.nan_to_num().double().clamp(self._low, self._high)
        leaves = []
        for leaf, columns in zip(layout.leaves, layout.slices, strict=True):
            values = flat[:, columns].reshape(len(flat), *leaf.shape)
            values = values if leaf.dtype.kind == "f" else values.round()
            leaves.append(values.to(getattr(torch, leaf.dtype.name)).contiguous())
        return nest(layout.space, leaves)


def _gymnasium_space(space: UserCode) -> spaces.Space:
    """mjlab has classes of its own, whose bounds are plain numbers."""
    if isinstance(space, spaces.Space):
        return space
    if type(space).__name__ == "Dict":
        return spaces.Dict([(key, _gymnasium_space(part)) for key, part in space.spaces.items()])
    if type(space).__name__ == "Box":
        low, high = (np.full(space.shape, bound, space.dtype) for bound in (space.low, space.high))
        return spaces.Box(low, high, dtype=low.dtype.type)
    return space


def _observation_leaves(layout: ObservationLayout, obs: Observation, copies: int) -> list[Tensor]:
    leaves = []
    for leaf, values in zip(layout.leaves, layout.split(obs), strict=True):
        leaves.append(shaped(values, (copies, *leaf.shape), leaf.name))
        if leaf.is_image and leaf.dtype == np.uint8 and values.is_floating_point():
            raise InputError(f"{leaf.name} as {values.dtype}, where its space has uint8")
    return leaves


def _last_key(info: Info) -> str | None:
    return next((key for key in LAST_KEYS if info.get(key) is not None), None)


def _successes(info: Info, like: Tensor) -> Tensor | None:
    """The copies that have succeeded and not failed, if this is an info as ManiSkill's."""
    if _last_key(info) != "final_observation":
        return None
    last = info[LAST_INFO] if isinstance(info.get(LAST_INFO), Mapping) else info
    success, fail = (_flags(last.get(key), like) for key in ("success", "fail"))
    return success if success is None or fail is None else success & ~fail


def _flags(value: object, like: Tensor) -> Tensor | None:
    has_rows = isinstance(value, Tensor) and value.numel() == like.numel()
    return cast(Tensor, value).to(like).reshape(like.shape) if has_rows else None


def _option(env: EnvSource, name: str) -> object:
    """Isaac Lab and mjlab keep theirs in `cfg`."""
    return attribute(env, name, getattr(attribute(env, "cfg"), name, None))


def _finite_where(terminated: Tensor, leaf: Tensor) -> Tensor:
    """Playground terminates a copy whose physics has blown up. No value is taken of that state."""
    if not leaf.is_floating_point():
        return leaf
    rows = terminated.reshape(-1, *[1] * (leaf.ndim - 1))
    return torch.where(rows, leaf.float().nan_to_num(0, 0, 0), leaf)


def _as_info(info: object) -> Info:
    if info is not None and not isinstance(info, Mapping):
        raise InputError(f"a {type(info).__name__} as the info, where a dict of tensors is due")
    return dict(info or {})
