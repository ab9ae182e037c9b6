"""Two classic ways to sample: whole episodes side by side, and one transition at a time."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from ppo.config.parsing import count
from ppo.config.settings import parse_argument, parse_value
from ppo.episodes.recording import add_episodes
from ppo.episodes.trajectory import Episodes
from ppo.errors import InputError
from ppo.evaluation.players import NetworkPlayer, StateFilter
from ppo.evaluation.playing import Rules, first_seed
from ppo.interfaces import Action, EnvSource, Info, Observation, UserCode
from ppo.nn.acting import eval_mode
from ppo.nn.batches import device_of
from ppo.nn.choosing import as_batch, predict
from ppo.nn.provenance import spaces_of
from ppo.utils.nested import Nested, map_leaves, rows, walk
from ppo.utils.seeds import derive_seed
from ppo.vector.parallel import parallelEnv


class SinglePathSimulator:
    """One whole episode from each of `n_trajectories` copies, of at most `trajectory_len` steps.

    `policy` is a callable from a batch of states to a `torch.distributions` object, or has `act`.
    `state_filter` maps each state, as a tensor, to what the policy sees; the trajectories
    keep the raw ones. Other keywords are the environment's arguments.
    """

    def __init__(
        self,
        env_name: EnvSource,
        policy: UserCode,
        n_trajectories: int,
        trajectory_len: int,
        state_filter: StateFilter | None = None,
        *,
        seed: int | None = None,
        workers: int | None = 0,
        **env_args: object,
    ) -> None:
        self.policy, self.state_filter = policy, state_filter
        self.n_trajectories = parse_value("n_trajectories", n_trajectories, count(1))
        self.trajectory_len = parse_value("trajectory_len", trajectory_len, count(1))
        self._seed = first_seed(seed)
        self._envs = parallelEnv(
            env_name, self.n_trajectories, self._seed, workers=workers, env_kwargs=env_args
        )

    def sample_trajectories(self) -> Episodes:
        """New episodes at each call, with actions sampled from the policy as it is now."""
        policy = self.policy if _has_our_act(self.policy) else _AsPolicy(self.policy)
        player = NetworkPlayer(policy, self._envs, False, state_filter=self.state_filter)
        rules = Rules(self.n_trajectories, self._seed, self.trajectory_len)
        self._seed += self.n_trajectories
        with torch.random.fork_rng(devices=[]), eval_mode(self.policy):
            torch.default_generator.manual_seed(derive_seed(rules.seed, "distributions"))
            return add_episodes(Episodes(), player, rules)

    def close(self) -> None:
        self._envs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _has_our_act(policy: UserCode) -> bool:
    """A module with a `forward` may have an `act` that means something else."""
    forward = getattr(type(policy), "forward", policy)
    has_forward = callable(forward) and forward is not nn.Module.forward
    return bool(spaces_of(policy)) or (hasattr(policy, "act") and not has_forward)


class _AsPolicy(NamedTuple):
    """Gives `act` to a function from states to distributions. Its scores are of no use."""

    function: UserCode

    def act(self, states: Observation, mask: object = None) -> dict[str, Nested]:
        device = device_of(self.function)
        distributions = self.function(map_leaves(lambda x: x.to(device), states))
        zeros = torch.zeros(len(next(walk(states))[1]))
        return {
            "a": map_leaves(_sample, distributions),
            "log_pi_a": zeros,
            "ent": zeros,
            "v": zeros,
        }


def _sample(distribution: object) -> Tensor:
    if not isinstance(distribution, Distribution):
        kind = type(distribution).__name__
        raise InputError(f"the policy must return a torch.distributions object, not a {kind}.")
    return distribution.sample()


class EnvSampler:
    """Steps one environment, given as an object or by name, and resets it when an episode ends.

    `path_rewards` holds the returns of the finished episodes.
    """

    def __init__(
        self, env: EnvSource, max_path_length: int = 1000, *, seed: int | None = None
    ) -> None:
        self.env = env
        self.max_path_length = parse_value("max_path_length", max_path_length, count(1))
        is_made = hasattr(env, "step") and not isinstance(env, type)
        self._envs = parallelEnv((lambda: env) if is_made else env, 1, seed, workers=0)
        self._envs.action_space.seed(derive_seed(parse_argument("seed", seed), "exploring"))
        self.current_state: Observation = None
        self.path_length, self.sum_reward = 0, 0.0
        self.path_rewards: list[float] = []

    def sample(
        self, agent: UserCode, eval_t: bool = False, random_explore: bool = False
    ) -> tuple[Observation, Action, Observation, float, bool, Info]:
        """(state, action, next_state, reward, terminal, info). A time limit is not a terminal.

        `agent` has `select_action(state, eval_t)` or `predict`, which is deterministic if `eval_t`.
        With `random_explore`, the action is drawn from the space and the agent isn't asked.
        """
        if self.current_state is None:
            self.current_state = rows(self._envs.reset(), 0)
        if not self.path_length and hasattr(agent, "reset"):
            agent.reset()
        state, layout = self.current_state, self._envs.stepper.env_info.actions
        action = as_batch(self._choose(agent, eval_t, random_explore))
        flat = layout.bound(layout.flatten(action, 1))
        self.current_state, length, earned = None, self.path_length + 1, self.sum_reward
        self.path_length, self.sum_reward = 0, 0.0  # an error in the step gives the episode up
        obs, (reward,), (done,), (info,) = self._envs.step(layout.to_batch(flat))
        following = info.pop("final_obs") if done else rows(obs, 0)
        if done or length >= self.max_path_length:
            self.path_rewards.append(earned + float(reward))
        else:
            self.path_length, self.sum_reward = length, earned + float(reward)
        if done or self.path_length:
            self.current_state = map_leaves(lambda batch: batch[0].copy(), obs)
        terminal = bool(done and not info["truncated"])
        return state, layout.to_list(flat)[0], following, float(reward), terminal, info

    def close(self) -> None:
        self._envs.close()

    def _choose(self, agent: UserCode, eval_t: bool, random_explore: bool) -> Action:
        mask = rows(self._envs.action_masks(), 0)
        if random_explore:
            return self._random_action(mask)
        if hasattr(agent, "select_action"):
            return agent.select_action(self.current_state, eval_t)
        if not hasattr(agent, "predict"):
            raise InputError("the agent needs a select_action() or a predict() method.")
        return predict(agent, self.current_state, eval_t, mask)

    def _random_action(self, mask: np.ndarray | None) -> Action:
        space, layout = self._envs.action_space, self._envs.stepper.env_info.actions
        if mask is None:
            return space.sample()
        flat = layout.flatten(as_batch(space.sample()), 1)
        layout.choose_evenly(flat, mask[None], space.np_random.random(flat.shape))
        return layout.to_list(flat)[0]
