"""A learned model as a vector environment."""

import functools

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from ppo.config.settings import DEFAULTS, parse_argument
from ppo.interfaces import Action, Info, Observation, UserCode
from ppo.nn.batches import to_numpy
from ppo.vector.parallel import parallelEnv
from ppo.world.buffer import ReplayBuffer
from ppo.world.ensemble import Ensemble
from ppo.world.imagining import ModelStepper


class ModelEnv(VectorEnv):
    """`n` branches, each from a real state in `env_pool`, and cut after `horizon` steps.

    It follows later changes to the model and the pool. `penalty` takes the model's uncertainty
    off the reward. `reward` is a function of (obs, actions), or an environment with `get_reward`.
    """

    def __init__(
        self,
        model: Ensemble,
        env_pool: ReplayBuffer,
        n: int = 256,
        *,
        horizon: int = DEFAULTS.horizon,
        penalty: float = 0.0,
        reward: UserCode = None,
        seed: int | None = None,
    ) -> None:
        self._stepper, self._pool = ModelStepper(model, penalty, reward), env_pool
        self.num_envs = parse_argument("num_envs", n)
        self.horizon = parse_argument("horizon", horizon)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self._world = world = model.spaces
        self.single_observation_space = world.observations
        if world.is_plain:  # a prediction falls between whole numbers
            low, high = (
                to_numpy(b).reshape(world.state_shape) for b in (model.lowest, model.highest)
            )
            self.single_observation_space = spaces.Box(low, high, dtype=np.float32)
        self.single_action_space = model.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._seed = parse_argument("seed", seed)
        self._rng = np.random.default_rng(self._seed)

    @functools.cached_property
    def as_parallel_env(self) -> parallelEnv:
        """What `collect_trajectories` steps when it is given this environment as it is."""
        return parallelEnv(self, seed=self._seed)

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Observation, Info]:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self._obs = self._pool.sample(self.num_envs, self._rng).obs
        self._ages = np.zeros(self.num_envs, int)
        return self._world.observe(self._obs.copy()), self._masks()

    def step(self, actions: Action) -> tuple[Observation, np.ndarray, np.ndarray, np.ndarray, Info]:
        self._obs, rewards, terminated = self._stepper.step(self._obs, actions, self._rng)
        self._ages += 1
        truncated = (self._ages >= self.horizon) & ~terminated
        infos: Info = {}
        if (done := terminated | truncated).any():
            infos = {"final_obs": self._world.observe(self._obs.copy()), "_final_obs": done}
            self._obs[done] = self._pool.sample(int(done.sum()), self._rng).obs
            self._ages[done] = 0
        obs = self._world.observe(self._obs.copy())
        return obs, rewards, terminated, truncated, infos | self._masks()

    def _masks(self) -> Info:
        return {"action_mask": self._world.masks_in(self._obs)} if self._world.masked else {}
