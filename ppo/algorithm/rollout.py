"""Run a policy in parallel environments, and keep what PPO needs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor

from ppo.algorithm.infos import info_column
from ppo.algorithm.tensors.collector import TensorSource, collect_tensors
from ppo.config.settings import parse_argument
from ppo.engines.compiler import Compiler
from ppo.engines.select import acting_threads, choose_engine, make_actor
from ppo.engines.torch_actor import TorchActor
from ppo.engines.transfers import UploadedStates
from ppo.errors import InputError, notice_once
from ppo.interfaces import Action, Observation, Policy
from ppo.networks.acting import takes_noise, takes_released_masks_only
from ppo.networks.batches import actions_tensor, states_tensor, to_numpy
from ppo.networks.fit import check_fit
from ppo.utils.nested import Nested
from ppo.vector.buffer import Ending, StepBuffer
from ppo.vector.limits import check_rollout_fits
from ppo.vector.parallel import parallelEnv
from ppo.vector.stepper import EnvInfo

if TYPE_CHECKING:
    from ppo.engines.compiled.actor import CompiledActor

# Independent choices cancel out, and may never reach a first reward. With continuous actions, the
# bias that correlation brings can cost more than it gains. Runs record this as "none", so a change
# here would also change the runs that resume.
CHOICE_CORRELATION = 0.5
PerStep: TypeAlias = Any  # a NumPy array, or from a simulator a tensor on its device


class Source(NamedTuple):
    """What it takes to cut a rollout into episodes."""

    buffer: StepBuffer
    env_info: EnvInfo
    lengths_before: np.ndarray  # of each environment's episode
    ticks_before: int  # the steps that each environment had taken
    uploaded: UploadedStates | None = None

    @property
    def masked(self) -> int:
        return self.buffer.events.masked

    def final_states(self) -> Observation:
        endings, layout = self.buffer.events.endings, self.env_info.observations
        leaves = [
            np.array([ending.obs[k] for ending in endings]).reshape(len(endings), *leaf.shape)
            for k, leaf in enumerate(layout.leaves)
        ]
        return states_tensor(layout, leaves)

    def next_states(self) -> Observation:
        leaves = [array[1:].copy() for array in self.buffer.obs]
        for ending in self.buffer.events.endings:
            for array, last in zip(leaves, ending.obs, strict=True):
                array[ending.t, ending.env] = last
        return states_tensor(self.env_info.observations, list(map(_rows, leaves)))


@dataclass(repr=False, eq=False)
class Rollout:
    """T steps of n environments. Tensors have T * n rows, row `t * n + i`; arrays are (T, n).

    It unpacks as its first seven fields. A simulator's arrays too are tensors, on its device.
    """

    log_probs_old: Tensor
    states: Observation  # raw
    actions: Action  # unclipped
    rewards: PerStep
    values: PerStep
    dones: PerStep
    vals_last: PerStep  # (n,): the values of the states that come next

    terminations: PerStep
    truncations: PerStep
    final_values: PerStep  # the value of the true last observation at a time limit, else 0
    valid: PerStep  # false for steps that never happened, such as a next-step reset
    masks: Tensor | None = None
    memory: Tensor | None = None  # what a recurrent policy took into each row
    # Of the episodes that ended in this rollout, whole even if they began before it.
    episode_returns: list[float] = field(default_factory=list)
    episode_lengths: list[int] = field(default_factory=list)
    episode_infos: list[dict[str, float]] = field(default_factory=list)
    source: Source | TensorSource | None = None
    # T * n rows of each: further outputs of `act`, the `info_keys`, and what a callback adds.
    extras: dict[str, Tensor] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Nested]:
        yield from (self.log_probs_old, self.states, self.actions, self.rewards, self.values)
        yield from (self.dones, self.vals_last)

    def __len__(self) -> int:
        return 7

    def __getitem__(self, index: int | slice) -> Nested:
        return tuple(self)[index]

    def __repr__(self) -> str:
        steps, envs = self.rewards.shape
        return f"Rollout({steps} steps of {envs} environments)"

    @property
    def final_rows(self) -> Tensor:
        """The row in which each episode of `episode_returns` ended."""
        return torch.as_tensor(self.dones & self.valid).flatten().nonzero()[:, 0]

    @property
    def final_states(self) -> Observation:
        """The true last observation of each of those episodes."""
        return cast(Source, self.source).final_states()

    @property
    def next_states(self) -> Observation:
        """The observation that each row's action led to: an episode's last, and not the next's."""
        return cast(Source, self.source).next_states()

    def reward_range(self) -> tuple[float, float]:
        """The lowest and highest reward. A simulator's came to the host with its episodes."""
        if isinstance(self.source, TensorSource):
            return self.source.reward_range
        rewards = self.rewards[self.valid]
        return float(rewards.min(initial=np.inf)), float(rewards.max(initial=-np.inf))

    def sequences(self) -> list[np.ndarray]:
        """The valid rows of each episode, or of its part in this rollout, in order of time."""
        valid = to_numpy(self.valid)
        rows = np.arange(valid.size).reshape(valid.shape).T.ravel()
        ends = to_numpy(self.dones) | ~valid
        ends[-1] = True
        pieces = np.split(rows, np.flatnonzero(ends.T.ravel())[:-1] + 1)
        valid = valid.ravel()
        return [piece[valid[piece]] for piece in pieces if valid[piece[0]]]


def collect_trajectories(
    envs: parallelEnv,
    policy: Policy,
    rollout_length: int = 200,
    *,
    reset: bool = False,
    engine: str = "auto",
    noise_correlation: float | None = 0.0,
    info_keys: Sequence[str] = (),
    compiler: Compiler | None = None,
) -> Rollout:
    """Take `rollout_length` steps in each environment. Episodes continue from the last call.

    `policy` is an `ActorCritic`, or any object whose `act(states)` returns `a`, `log_pi_a`, `ent`
    and `v`. After an error or an interrupt, the next call starts new episodes.
    `noise_correlation` makes an `ActorCritic`'s random draws persist over steps. None takes
    what `train` does. The `info_keys` of each step are kept in `extras`. With a
    learner's `compiler`, acting is compiled if its gradient steps are.
    """
    envs = getattr(envs, "as_parallel_env", envs)  # a learned model brings its own
    if not isinstance(envs, parallelEnv):
        raise InputError(
            f"envs must be a parallelEnv, not {type(envs).__name__}: use parallelEnv(envs)."
        )
    length, stepper = parse_argument("rollout_length", rollout_length), envs.stepper
    check_rollout_fits(stepper, length)
    check_fit(policy, envs.observation_space, envs.action_space)
    engine, _ = choose_engine(policy, engine)
    correlation = parse_argument("noise_correlation", noise_correlation)
    if correlation is None:
        correlation = 0.0 if stepper.env_info.actions.num_gaussian else CHOICE_CORRELATION
    elif correlation and not takes_noise(policy):
        notice_once(
            "warning: noise_correlation has no effect, since the policy's act() takes no noise."
        )
    keys = parse_argument("info_keys", info_keys)
    if stepper.env_info.actions.mask_size:  # a policy saved by 0.1.0 never saw some kinds of mask
        envs.tracker.use_released_masks_only(takes_released_masks_only(policy))
    envs.tracker.refuse_while_stepping()
    shape = length, stepper.num_envs
    noise = stepper.env_info.actions.draw_noise(envs.tracker.noise, shape, correlation)
    if stepper.on_tensors:
        return Rollout(**collect_tensors(envs, policy, noise, reset, keys, engine, compiler))
    return _collect_arrays(envs, policy, noise, reset, keys, engine, compiler)


def _collect_arrays(
    envs: parallelEnv,
    policy: Policy,
    noise: np.ndarray,
    reset: bool,
    keys: Sequence[str],
    engine: str,
    compiler: Compiler | None,
) -> Rollout:
    stepper, length, episodes = envs.stepper, len(noise), envs.tracker.take(reset)
    actor = make_actor(policy, engine, stepper.env_info, episodes.memory, compiler)
    buffer = stepper.next_buffer(episodes.states, length)
    buffer.events.masked = episodes.masked
    with acting_threads(policy, buffer.num_envs):
        stepper.run(buffer, actor, noise, bool(keys))
    # Workers report in the order of their environments, which must not show in the result.
    buffer.events.endings.sort(key=lambda ending: (ending.t, ending.env))
    rollout = _to_rollout(buffer, actor, envs)
    uploaded = None
    if isinstance(actor, TorchActor):
        uploaded, rollout.extras = actor.uploaded(rollout.states), actor.extras()
    rollout.source = Source(buffer, stepper.env_info, episodes.lengths, episodes.ticks, uploaded)
    rollout.extras |= {key: info_column(buffer, key) for key in keys}
    envs.tracker.state, finished = episodes.after_rollout(buffer, actor.memory_into(length))
    rollout.episode_returns, rollout.episode_lengths = finished
    return rollout


def _to_rollout(
    buffer: StepBuffer, actor: "TorchActor | CompiledActor", envs: parallelEnv
) -> Rollout:
    observations, actions = envs.stepper.env_info.observations, envs.stepper.env_info.actions
    last, everyone = np.full(buffer.num_envs, buffer.length - 1), np.arange(buffer.num_envs)
    memory = (
        None
        if actor.memory is None
        else _rows(np.array(list(map(actor.memory_into, range(buffer.length)))))
    )
    return Rollout(
        log_probs_old=torch.from_numpy(_rows(buffer.log_probs)),
        states=states_tensor(observations, [_rows(array[:-1]) for array in buffer.obs]),
        actions=actions_tensor(actions, torch.from_numpy(_rows(buffer.actions))),
        rewards=buffer.rewards.astype(np.float32),
        values=buffer.values,
        dones=buffer.dones,
        vals_last=actor.values([array[-1] for array in buffer.obs], last, everyone),
        terminations=buffer.terminated,
        truncations=buffer.truncated,
        final_values=_final_values(buffer, actor),
        valid=~buffer.invalid,
        masks=torch.from_numpy(_rows(buffer.masks[:-1])) if buffer.events.masked else None,
        memory=None if memory is None else torch.from_numpy(memory),
        episode_infos=[ending.numbers for ending in buffer.events.endings],
    )


def _final_values(buffer: StepBuffer, actor: "TorchActor | CompiledActor") -> np.ndarray:
    final = np.zeros_like(buffer.values)
    cut: list[Ending] = [e for e in buffer.events.endings if not buffer.terminated[e.t, e.env]]
    if cut:
        steps, envs = np.array([(ending.t, ending.env) for ending in cut]).T
        leaves = [np.array(leaf) for leaf in zip(*(ending.obs for ending in cut), strict=True)]
        final[steps, envs] = actor.values(leaves, steps, envs)
    return final


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
