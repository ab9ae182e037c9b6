"""MuJoCo Playground's tasks as a simulator, through DLPack. They have no resets or time limit.

ppo train --env ppo.envs.playground:Playground --env-kwargs '{"task": "CartpoleBalance"}'
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from ppo.errors import missing_package

try:
    import jax
    import jax.numpy as jnp
    from mujoco_playground import registry
except ModuleNotFoundError as error:
    raise missing_package(__name__, "playground") from error


class Playground:
    def __init__(self, num_envs: int = 1024, task: str = "CartpoleBalance") -> None:
        self.env = registry.load(task, config_overrides={"impl": "jax"})
        self.num_envs, settings = num_envs, registry.get_default_config(task)
        self.action_repeat = settings.action_repeat
        # Playground counts an episode's length in the task's own steps, with the repeats.
        self.max_episode_steps = math.ceil(settings.episode_length / self.action_repeat)
        self.device = torch.from_dlpack(jnp.zeros(1)).device  # wherever JAX computes
        self._key = jax.random.key(0)
        self._reset, self._step = jax.jit(self._reset_all), jax.jit(self._step_all)
        shapes = jax.eval_shape(self.env.reset, self._key).obs
        boxes = jax.tree.map(lambda x: spaces.Box(-np.inf, np.inf, x.shape, np.float32), shapes)
        self.single_observation_space = spaces.Dict(boxes) if isinstance(boxes, dict) else boxes
        self.single_action_space = spaces.Box(-1, 1, (self.env.action_size,), np.float32)

    def reset(self, *, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        self._key, first = jax.random.split(self._key if seed is None else jax.random.key(seed))
        self._states, self._ages = self._reset(first), jnp.zeros(self.num_envs, int)
        return jax.tree.map(torch.from_dlpack, self._states.obs), {}

    def step(self, actions: torch.Tensor) -> tuple[Any, ...]:
        moved = self._step(self._key, self._states, self._ages, jnp.from_dlpack(actions))
        self._key, self._states, self._ages, result = moved
        return jax.tree.map(torch.from_dlpack, result)

    def _reset_all(self, key: jax.Array) -> Any:
        return jax.vmap(self.env.reset)(jax.random.split(key, self.num_envs))

    def _repeat(self, state: Any, action: jax.Array) -> tuple[Any, jax.Array, jax.Array]:
        """One copy's state after an action's repeats, their reward, and whether it terminated."""
        total, is_over = jnp.zeros(()), jnp.zeros((), bool)
        for _ in range(self.action_repeat):
            state = self.env.step(state, action)
            # A task ends when its physics blows up, and then the reward is NaN as well.
            is_void = is_over | ((state.done > 0) & ~jnp.isfinite(state.reward))
            total, is_over = total + jnp.where(is_void, 0, state.reward), is_over | (state.done > 0)
        return state, total, is_over

    def _step_all(self, key: jax.Array, states: Any, ages: Any, actions: Any) -> tuple[Any, ...]:
        key, first = jax.random.split(key)
        reached, rewards, terminated = jax.vmap(self._repeat)(states, actions)
        truncated = ages + 1 >= self.max_episode_steps
        ended = terminated | truncated

        def choose(new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where(ended.reshape(-1, *[1] * (old.ndim - 1)), new, old).astype(old.dtype)

        def restarted() -> Any:
            return jax.tree.map(choose, self._reset_all(first), reached)

        # A reset costs as much as a step, and in most steps no copy needs one.
        states = jax.lax.cond(ended.any(), restarted, lambda: reached)
        result = states.obs, rewards, terminated, truncated, {"final_obs": reached.obs}
        return key, states, jnp.where(ended, 0, ages + 1), result
