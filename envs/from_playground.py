"""MuJoCo Playground's tasks as a simulator, through DLPack. They have no resets or time limit.

python train.py --env envs/from_playground.py:Playground --env-kwargs '{"task": "CartpoleBalance"}'
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from gymnasium import spaces
from mujoco_playground import registry


class Playground:
    def __init__(self, num_envs: int = 1024, task: str = "CartpoleBalance") -> None:
        self.env = registry.load(task, config_overrides={"impl": "jax"})
        self.num_envs = num_envs
        self.max_episode_steps = registry.get_default_config(task).episode_length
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

    def _step_all(self, key: jax.Array, states: Any, ages: Any, actions: Any) -> tuple[Any, ...]:
        key, first = jax.random.split(key)
        reached = jax.vmap(self.env.step)(states, actions)
        terminated, truncated = reached.done > 0, ages + 1 >= self.max_episode_steps
        ended = terminated | truncated

        def choose(new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where(ended.reshape(-1, *[1] * (old.ndim - 1)), new, old).astype(old.dtype)

        def restarted() -> Any:
            return jax.tree.map(choose, self._reset_all(first), reached)

        # A reset costs as much as a step, and in most steps no copy needs one.
        states = jax.lax.cond(ended.any(), restarted, lambda: reached)
        result = states.obs, reached.reward, terminated, truncated, {"final_obs": reached.obs}
        return key, states, jnp.where(ended, 0, ages + 1), result
