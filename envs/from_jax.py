"""Simulators written in JAX. DLPack hands their arrays to torch with no copy, on any device.

python train.py --env envs/from_jax.py:Gymnax --env-kwargs '{"task": "Pendulum-v1"}'
python train.py --env envs/from_jax.py:Playground --env-kwargs '{"task": "CartpoleBalance"}'
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from gymnasium import spaces


class JaxSimulator:
    """Many copies of the one that a subclass's `begin` and `move` describe."""

    def __init__(self, num_envs: int, max_episode_steps: int) -> None:
        self.num_envs, self.max_episode_steps = num_envs, max_episode_steps
        self._key = jax.random.key(0)
        self._reset, self._step = jax.jit(self._reset_all), jax.jit(self._step_all)

    def begin(self, key: jax.Array) -> tuple[Any, Any]:
        """One copy's first observation and state."""
        raise NotImplementedError

    def move(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, ...]:
        """One copy's next observation and state, its reward, and whether it has terminated."""
        raise NotImplementedError

    def reset(self, *, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        key = self._key if seed is None else jax.random.key(seed)
        self._key, obs, self._states = self._reset(key)
        self._ages = jnp.zeros(self.num_envs, int)
        return jax.tree.map(torch.from_dlpack, obs), {}

    def step(self, actions: torch.Tensor) -> tuple[Any, ...]:
        moved = self._step(self._key, self._states, self._ages, jnp.from_dlpack(actions))
        self._key, self._states, self._ages, result = moved
        return jax.tree.map(torch.from_dlpack, result)

    def _reset_all(self, key: jax.Array) -> tuple[Any, ...]:
        key, first = jax.random.split(key)
        return key, *jax.vmap(self.begin)(jax.random.split(first, self.num_envs))

    def _step_all(self, key: jax.Array, states: Any, ages: Any, actions: Any) -> tuple[Any, ...]:
        key, moving = jax.random.split(key)
        keys = jax.random.split(moving, self.num_envs)
        last, states, rewards, terminated = jax.vmap(self.move)(keys, states, actions)
        truncated = ages + 1 >= self.max_episode_steps
        ended = terminated | truncated

        def choose(new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where(ended.reshape(-1, *[1] * (old.ndim - 1)), new, old).astype(old.dtype)

        def restarted() -> Any:
            return jax.tree.map(choose, self._reset_all(moving)[1:], (last, states))

        # A reset can cost as much as a step, and in many steps no copy needs one.
        obs, states = jax.lax.cond(ended.any(), restarted, lambda: (last, states))
        result = obs, rewards, terminated, truncated, {"final_obs": last}
        return key, states, jnp.where(ended, 0, ages + 1), result


class Gymnax(JaxSimulator):
    def __init__(self, num_envs: int = 1024, task: str = "CartPole-v1") -> None:
        import gymnax
        from gymnax.environments.spaces import gymnax_space_to_gym_space as converted

        self._env, self._params = gymnax.make(task)
        self.single_observation_space = converted(self._env.observation_space(self._params))
        self.single_action_space = converted(self._env.action_space(self._params))
        super().__init__(num_envs, int(self._params.max_steps_in_episode))

    def begin(self, key: jax.Array) -> tuple[Any, Any]:
        return self._env.reset_env(key, self._params)

    def move(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, ...]:
        return self._env.step_env(key, state, action, self._params)[:4]


class Playground(JaxSimulator):
    def __init__(self, num_envs: int = 1024, task: str = "CartpoleBalance") -> None:
        from mujoco_playground import registry

        self._env = registry.load(task, config_overrides={"impl": "jax"})
        shapes = jax.eval_shape(self._env.reset, jax.random.key(0)).obs
        boxes = jax.tree.map(lambda x: spaces.Box(-np.inf, np.inf, x.shape, np.float32), shapes)
        self.single_observation_space = spaces.Dict(boxes) if isinstance(boxes, dict) else boxes
        self.single_action_space = spaces.Box(-1, 1, (self._env.action_size,), np.float32)
        super().__init__(num_envs, registry.get_default_config(task).episode_length)

    def begin(self, key: jax.Array) -> tuple[Any, Any]:
        state = self._env.reset(key)
        return state.obs, state

    def move(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, ...]:
        state = self._env.step(state, action)
        return state.obs, state, state.reward, state.done > 0
