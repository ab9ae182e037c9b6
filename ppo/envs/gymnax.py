"""Gymnax's tasks as a simulator. DLPack hands JAX's arrays to torch with no copy, on any device.

ppo train --env ppo.envs.gymnax:Gymnax --env-kwargs '{"task": "Acrobot-v1"}'
"""

from typing import Any

import torch

from ppo.errors import missing_package

try:
    import gymnax
    import jax
    from gymnax.environments.spaces import gymnax_space_to_gym_space
except ModuleNotFoundError as error:
    raise missing_package(__name__, "gymnax>=1.1") from error


class Gymnax:
    def __init__(self, num_envs: int = 1024, task: str = "CartPole-v1") -> None:
        self.env, params = gymnax.make(task)
        self.num_envs, self.max_episode_steps = num_envs, int(params.max_steps_in_episode)
        self.single_observation_space = gymnax_space_to_gym_space(
            self.env.observation_space(params)
        )
        self.single_action_space = gymnax_space_to_gym_space(self.env.action_space(params))
        self.device = torch.from_dlpack(jax.numpy.zeros(1)).device  # wherever JAX computes
        self._key, self._step = jax.random.key(0), jax.jit(self._step_all)

    def reset(self, *, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        self._key, keys = self._split(self._key if seed is None else jax.random.key(seed))
        obs, self._states = jax.vmap(self.env.reset)(keys)
        return torch.from_dlpack(obs), {}

    def step(self, actions: torch.Tensor) -> tuple[Any, ...]:
        moves = jax.numpy.from_dlpack(actions)
        self._key, self._states, result = self._step(self._key, self._states, moves)
        return jax.tree.map(torch.from_dlpack, result)

    def _step_all(self, key: jax.Array, states: Any, actions: jax.Array) -> tuple[Any, ...]:
        key, keys = self._split(key)
        obs, states, *outcome, info = jax.vmap(self.env.step)(keys, states, actions)
        return key, states, (obs, *outcome, {"final_obs": info["final_observation"]})

    def _split(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The next key, and one for each copy."""
        keys = jax.random.split(key, 1 + self.num_envs)
        return keys[0], keys[1:]
