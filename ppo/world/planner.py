"""A policy that plans in a model at every step."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from torch import nn

from ppo.config.settings import DEFAULTS, parse_argument
from ppo.errors import InputError
from ppo.interfaces import Action, Observation, State, UserCode
from ppo.nn.batches import actions_tensor, to_numpy
from ppo.nn.choosing import as_batch
from ppo.nn.provenance import Provenance, check_spaces
from ppo.spaces.actions import ActionLayout
from ppo.storage.trust import named_code, require_trust
from ppo.utils.importing import name_of
from ppo.utils.seeds import derive_seed
from ppo.vector.env_info import check_memory
from ppo.vector.parallel import parallelEnv
from ppo.world.ensemble import Ensemble, build_ensemble
from ppo.world.imagining import (
    FROM_ENV,
    KnownDynamics,
    calculate_sum_of_rewards,
    checked_penalty,
    reward_function,
)
from ppo.world.spaces import WorldSpaces

OPTIONS = (
    *("planner", "horizon", "candidates", "iterations"),
    *("elites", "smoothing", "warm_start", "penalty"),
)

INITIAL_STD = 1.0  # in half-ranges: the best actions are often at a bound
# Neighboring steps are alike in a good plan, and independent draws would cancel out.
CORRELATION = 0.7


class MPCPolicy(nn.Module):
    """Model-predictive control: try sequences of actions, and take the best one's first.

    `planner` is "random" for one round of uniform draws, or "cem" for the cross-entropy method. The
    other keywords mean what the flags of `ppo plan` do. `model` is an `Ensemble`, or known dynamics
    (see `calculate_sum_of_rewards`) with its spaces. With an unfitted ensemble it acts at random.
    """

    def __init__(
        self,
        model: Ensemble | KnownDynamics,
        observation_space: spaces.Space | None = None,
        action_space: spaces.Space | None = None,
        *,
        planner: str = "cem",
        horizon: int = DEFAULTS.horizon,
        candidates: int = DEFAULTS.candidates,
        iterations: int = DEFAULTS.iterations,
        elites: int = DEFAULTS.elites,
        smoothing: float = DEFAULTS.smoothing,
        warm_start: bool = DEFAULTS.warm_start,
        penalty: float = 0.0,
        reward: UserCode = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        if isinstance(model, Ensemble):
            self._spaces = model.spaces
        elif observation_space is None or action_space is None or not callable(model):
            raise InputError("the model must be an Ensemble, or a function given with both spaces.")
        else:
            self._spaces = WorldSpaces(observation_space, action_space)
        self.model = model
        self.observation_space, self.action_space = self._spaces.observations, self._spaces.actions
        self.planner = parse_argument("planner", planner) or "cem"
        self.horizon = parse_argument("horizon", horizon)
        self.candidates = parse_argument("candidates", candidates)
        self.iterations = parse_argument("iterations", iterations)
        self.elites = parse_argument("elites", elites)
        self.smoothing = parse_argument("smoothing", smoothing)
        self.warm_start = parse_argument("warm_start", warm_start)
        self.penalty, self.reward = checked_penalty(penalty, model), reward
        self._check_sizes()
        self._reward = reward if reward == FROM_ENV else reward_function(reward)
        # The last plan is the policy's memory: it is cleared and saved as an LSTM's would be.
        self.memory_size = self.horizon * self._spaces.action_size
        self._seed = derive_seed(parse_argument("seed", seed), "planning")
        self.provenance = Provenance()
        self.reset()

    def reset(self) -> None:
        """Forget the last plan. An episode played from here is the same each time."""
        self._plans: np.ndarray | None = None
        self.rng = np.random.default_rng(self._seed)

    def predict(self, obs: Observation, deterministic: bool = True, mask: Any = None) -> Action:
        """An action for one observation, or a batch of them for a batch."""
        seen = self._spaces.seen
        is_batch = np.ndim(seen.split(obs)[0]) > len(seen.leaves[0].shape)
        states = self._states(*((obs, mask) if is_batch else as_batch((obs, mask))))
        is_continued = self._plans is not None and len(self._plans) == len(states)
        flat, self._plans = self._plan_each(states, self._plans if is_continued else None)
        layout = self._spaces.layout
        return layout.to_batch(flat) if is_batch else layout.to_list(flat)[0]

    get_action = predict

    def act(
        self, states: Observation, *, mask: ArrayLike | None = None, memory: ArrayLike | None = None
    ) -> dict[str, Any]:
        """For `collect_trajectories`. A planner has no log-probs or values, so those are zero."""
        states = self._states(states, mask)
        flat, plans = self._plan_each(states, memory)
        actions = actions_tensor(self._spaces.layout, torch.from_numpy(flat).float())
        zeros = torch.zeros(len(states))
        return {"a": actions, "log_pi_a": zeros, "ent": zeros, "v": zeros, "memory": plans}

    def calculate_sum_of_rewards(
        self, obs: Any, candidate_action_sequences: Any, model: Any = None, *, beyond: bool = False
    ) -> np.ndarray:
        """The function of this name, with this planner's reward and penalty."""
        return calculate_sum_of_rewards(
            obs, candidate_action_sequences, self.model if model is None else model,
            reward=self._reward, penalty=self.penalty, beyond=beyond,
        )  # fmt: skip

    def _states(self, obs: Observation, masks: ArrayLike | None) -> np.ndarray:
        world = self._spaces
        return world.read_obs(world.states_of(list(map(to_numpy, world.seen.split(obs))), masks))

    def _plan_each(self, states: np.ndarray, last: ArrayLike | None) -> tuple[np.ndarray, ...]:
        plans = np.zeros((len(states), self.memory_size)) if last is None else to_numpy(last)
        pairs = zip(self._spaces.shape_obs(states), plans, strict=True)
        actions, later = zip(*(self._plan(obs, plan) for obs, plan in pairs), strict=True)
        return np.array(actions), np.array(later)

    def _plan(self, obs: np.ndarray, last_plan: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The flat action to take, and the plan for the steps after it."""
        proposal = Categoricals if self._spaces.is_discrete else Gaussians
        search = proposal(self._spaces.layout, last_plan.reshape(self.horizon, -1))
        no_plan = np.zeros(self.memory_size)
        if not getattr(self.model, "fits", True):
            return self._allowed(obs, search.draw_uniformly(self.rng, 1))[0, 0], no_plan
        if self.planner == "random":
            sequences = search.draw_uniformly(self.rng, self.candidates)
            return self._ranked(obs, sequences)[0, 0], no_plan
        ranked = None
        for _ in range(self.iterations):
            sequences = search.draw(self.rng, self.candidates)
            if ranked is not None:
                sequences[-1] = ranked[0]  # so that no round does worse than the one before
            ranked = self._ranked(obs, sequences)
            search.refit(ranked[: self.elites], self.smoothing)
        rest = np.concatenate([search.plan[1:], np.zeros_like(search.plan[:1])])
        return ranked[0, 0], rest.ravel() if self.warm_start else no_plan  # type: ignore[index]

    def _ranked(self, obs: np.ndarray, sequences: np.ndarray) -> np.ndarray:
        sequences = self._allowed(obs, sequences)
        shaped = sequences.reshape(*sequences.shape[:2], *self._spaces.action_shape)
        returns = self.calculate_sum_of_rewards(obs, shaped, beyond=True)
        return sequences[np.argsort(-returns, kind="stable")]

    def _allowed(self, obs: np.ndarray, sequences: np.ndarray) -> np.ndarray:
        """In their first step. The model's own masks decide the later ones."""
        if self._spaces.has_masks:
            sequences[:, 0] = self._spaces.allowed(sequences[:, 0], obs)
        return sequences

    def _check_sizes(self) -> None:
        if self.planner == "cem" and self.elites > self.candidates:
            raise InputError(f"elites is {self.elites}, of only {self.candidates} candidates.")
        numbers = 6 * self._spaces.obs_size + 4 * self._spaces.action_size + 16
        rows = self.candidates * self.horizon * getattr(self.model, "members", 1)
        check_memory(4 * rows * numbers, "the planner", "--candidates or --horizon")

    def bind_envs(self, envs: parallelEnv) -> None:
        """Called before it plays in these environments."""
        ours = self.observation_space, self.action_space
        check_spaces(ours, (envs.observation_space, envs.action_space))
        if self.reward == FROM_ENV:
            self._reward = reward_function(envs)

    def checkpoint_content(self) -> State:
        if not isinstance(self.model, Ensemble):
            raise InputError("a planner can be saved only with an Ensemble as its model.")
        is_env = not (self.reward is None or isinstance(self.reward, str) or callable(self.reward))
        reward = FROM_ENV if is_env else self.reward and name_of(self.reward)
        options = {name: getattr(self, name) for name in OPTIONS} | {"reward": reward}
        config = self.provenance.run_settings
        return {"config": config, "planner": options, **self.model.checkpoint_content()}


class Gaussians:
    """Over Box actions. A plan is (H, size) means, with -1 and 1 for the bounds."""

    def __init__(self, layout: ActionLayout, plan: np.ndarray) -> None:
        self.layout, self.plan, self.std = layout, plan, np.full(plan.shape, INITIAL_STD)
        # An integer box is planned as numbers, and rounded.
        self.center = np.where(layout.choices, (layout.low + layout.high) / 2, layout.offset)
        self.scale = np.where(layout.choices, layout.choices / 2, layout.scale)

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """(count, H, width) actions in the space. The first is the plan itself."""
        noise = rng.standard_normal((len(self.plan), count, self.plan.shape[1]))
        for t in range(1, len(noise)):
            noise[t] = CORRELATION * noise[t - 1] + (1 - CORRELATION**2) ** 0.5 * noise[t]
        noise[:, : int(count > 1)] = 0
        return self._actions(self.plan + self.std * noise.swapaxes(0, 1))

    def draw_uniformly(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self._actions(rng.uniform(-1, 1, (count, *self.plan.shape)))

    def refit(self, elites: np.ndarray, smoothing: float) -> None:
        scaled = (elites - self.center) / self.scale
        self.plan = smoothing * self.plan + (1 - smoothing) * scaled.mean(axis=0)
        self.std = smoothing * self.std + (1 - smoothing) * scaled.std(axis=0)

    def _actions(self, scaled: np.ndarray) -> np.ndarray:
        actions = np.clip(self.center + self.scale * scaled, self.layout.low, self.layout.high)
        return np.where(self.layout.whole, np.rint(actions), actions)


class Categoricals:
    """Over Discrete actions. A plan is (H, choices): probabilities less the uniform ones."""

    def __init__(self, layout: ActionLayout, plan: np.ndarray) -> None:
        # Halved, so that a plan that was sure a step ago can still change.
        self.plan, self.start, self.uniform = plan / 2, int(layout.low[0]), 1 / plan.shape[1]

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        thresholds = (self.plan + self.uniform).cumsum(axis=1)[:, :-1]
        chosen = (rng.random((count, len(self.plan), 1)) >= thresholds).sum(axis=2)
        chosen[: int(count > 1 and self.plan.any())] = self.plan.argmax(axis=1)
        return self.start + chosen[..., None]

    def draw_uniformly(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self.start + rng.integers(self.plan.shape[1], size=(count, len(self.plan), 1))

    def refit(self, elites: np.ndarray, smoothing: float) -> None:
        shares = (elites - self.start == np.arange(self.plan.shape[1])).mean(axis=0)
        self.plan = smoothing * self.plan + (1 - smoothing) * (shares - self.uniform)


def build_saved(content: State, trust: bool) -> Ensemble | MPCPolicy:
    model = build_ensemble(content["ensemble"])
    if "planner" not in content:
        return model
    for name, code in named_code({"reward": content["planner"]["reward"]}).items():
        require_trust(name, code, trust)
    policy = MPCPolicy(model, **content["planner"], seed=0)
    policy.provenance.run_settings = content["config"]
    return policy
