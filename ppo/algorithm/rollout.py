"""Run a policy in parallel environments, and keep what PPO needs."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from ppo.algorithm.sequences import episode_rows
from ppo.config.settings import DEFAULTS, parse_argument
from ppo.engines.compiler import Compiler
from ppo.engines.select import acting_threads, choose_engine, make_actor
from ppo.engines.torch_actor import as_states
from ppo.errors import InputError, notice_once
from ppo.interfaces import Action, Array, Critic, Observation, Policy
from ppo.nn.acting import call_act, eval_mode, takes_noise
from ppo.nn.batches import actions_tensor, device_of, library_of, to_numpy
from ppo.nn.provenance import check_fit
from ppo.utils.nested import Nested, map_leaves
from ppo.vector.buffer import StepBuffer, on_host, rows_of
from ppo.vector.env_info import check_rollout_size
from ppo.vector.parallel import parallelEnv
from ppo.vector.stagger import Lockstep
from ppo.vector.stepper import Collected

PerStep: TypeAlias = Array
RESCORED_ROWS = 256  # at a time, so that images fit in memory


@dataclass(repr=False, eq=False)
class Rollout:
    """T steps of n environments. Tensors have T * n rows, row `t * n + i`; arrays are (T, n).

    It unpacks as its first seven fields. Where the environment steps on tensors, the arrays too
    are tensors on its device.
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
    # The value of what a step led to, where it bootstraps and no row follows it, and else 0.
    final_values: PerStep
    valid: PerStep  # false for steps that don't count, such as a next-step reset or a cut
    masks: Tensor | None = None
    memory: Tensor | None = None  # what a recurrent policy took into each row
    # Of the episodes that ended in this rollout, whole even if they began before it.
    episode_returns: list[float] = field(default_factory=list)
    episode_lengths: list[int] = field(default_factory=list)
    episode_infos: list[dict[str, float]] = field(default_factory=list)
    source: Collected | None = None
    # T * n rows of each: further outputs of `act`, the `info_keys`, and what a callback adds.
    extras: dict[str, Tensor] = field(default_factory=dict)
    # What `compute_gae` takes if it is given none. A learner puts its own here.
    gamma: float = DEFAULTS.gamma
    gae_lambda: float = DEFAULTS.gae_lambda
    # Where agents share a column: the row of the same agent's next move in the episode, or -1 if
    # that isn't in this rollout. None where a step is followed by the next in its column.
    next_rows: PerStep | None = None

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
        source, ended = self._source_with_last_states()
        return as_states(source.env_info.observations, [leaf[:ended] for leaf in source.last_obs])

    @property
    def next_states(self) -> Observation:
        """The observation that each row's action led to: an episode's last, and not the next's."""
        source, _ = self._source_with_last_states()
        return as_states(source.env_info.observations, source.next_states()[:-1])

    def _source_with_last_states(self) -> tuple[Collected, int]:
        """And the number of episodes that ended."""
        source = self.source
        if source is None or len(source.last_rows) < len(source.finished.returns):
            raise InputError(
                "next_states and final_states need the last observation of each episode, and this "
                "rollout's environment gave no info['final_obs']."
            )
        return source, len(source.finished.returns)

    def reward_range(self) -> tuple[float, float]:
        """The lowest and highest reward, as the environment gave them."""
        if self.source is None:
            rewards = to_numpy(self.rewards[self.valid])
        else:  # with no further read from a device
            given, _, _, invalid = self.source.outcomes
            rewards = given[~invalid].astype(np.float32)
        return float(rewards.min(initial=np.inf)), float(rewards.max(initial=-np.inf))

    def sequences(self) -> list[np.ndarray]:
        """The valid rows of each episode, or of its part in this rollout, in order of time."""
        # An earlier policy has made a late move, and the memory that came of it.
        cut = self.source.late_rows if self.source and self.memory is not None else ()
        return episode_rows(to_numpy(self.dones), to_numpy(self.valid), self.next_rows, cut)


def collect_trajectories(
    envs: parallelEnv,
    policy: Policy,
    rollout_length: int = 200,
    *,
    reset: bool = False,
    engine: str = "auto",
    noise_correlation: float = DEFAULTS.noise_correlation,
    stagger: bool = DEFAULTS.stagger,
    info_keys: Sequence[str] = (),
    compiler: Compiler | None = None,
) -> Rollout:
    """Take `rollout_length` steps in each environment. Episodes continue from the last call.

    `policy` is an `ActorCritic`, or any object whose `act(states)` returns `a`, `log_pi_a`, `ent`
    and `v`. After an error or an interrupt, the next call starts new episodes.
    `noise_correlation` makes an `ActorCritic`'s random draws persist over steps, which biases the
    update. With `stagger`, long episodes that all end together are cut once, each at its own time.
    The `info_keys` of each step are kept in `extras`. With a learner's `compiler`, acting is
    accelerated as that has chosen.
    """
    envs = getattr(envs, "as_parallel_env", envs)  # a learned model brings its own
    if not isinstance(envs, parallelEnv):
        raise InputError(
            f"envs must be a parallelEnv, not {type(envs).__name__}: use parallelEnv(envs)."
        )
    length, stepper = parse_argument("rollout_length", rollout_length), envs.stepper
    check_rollout_size(stepper.env_info, stepper.num_envs, length)
    check_fit(policy, envs.observation_space, envs.action_space)
    engine, _ = choose_engine(policy, engine)
    correlation = parse_argument("noise_correlation", noise_correlation)
    if correlation and not takes_noise(policy):
        notice_once(
            "warning: noise_correlation has no effect, since the policy's act() takes no noise."
        )
    if (stagger := parse_argument("stagger", stagger)) and not stepper.can_cut:
        notice_once("warning: stagger has no effect, since these copies can only restart together.")
        stagger = False
    keys = parse_argument("info_keys", info_keys)
    episodes = envs.tracker.take(reset)
    lockstep = envs.tracker.lockstep if stagger else None
    cuts = lockstep.cuts(episodes.step_count, length, stepper.num_envs) if lockstep else None
    noise = stepper.draw_noise(envs.tracker.noise, length, correlation)
    with eval_mode(policy if engine == "torch" else None):  # the kernels have no modes
        actor = make_actor(policy, engine, stepper.env_info, episodes.memory, compiler)
        with acting_threads(policy, stepper.num_envs):
            export = compiler.export(actor, stepper, episodes) if compiler else None
            steps = stepper.collect(
                episodes, export.actor if export else actor, noise, keys, compiler, cuts
            )
        rollout = _to_rollout(steps, actor)
        is_wrong = export and not export.holds_for(steps)
        if rows := range(len(rollout.log_probs_old)) if is_wrong else steps.late_rows:
            _rescore(policy, rollout, rows)
    rollout.extras |= {key: _tensor_rows(column) for key, column in steps.infos.items()}
    envs.tracker.state = steps.after
    envs.tracker.lockstep = (Lockstep.seen_in(steps) or lockstep) if stagger else None
    return rollout


def _to_rollout(steps: Collected, critic: Critic) -> Rollout:
    buffer, xp = steps.buffer, library_of(steps.buffer.rewards)
    last_step, everyone = np.full(buffer.num_envs, buffer.length - 1), np.arange(buffer.num_envs)
    return Rollout(
        log_probs_old=_tensor_rows(buffer.log_probs),
        states=as_states(steps.env_info.observations, [rows_of(leaf[:-1]) for leaf in buffer.obs]),
        actions=actions_tensor(steps.env_info.actions, _tensor_rows(buffer.actions)),
        rewards=xp.asarray(buffer.rewards, dtype=xp.float32),
        values=buffer.values,
        dones=buffer.dones,
        vals_last=_values(critic, buffer, [leaf[-1] for leaf in buffer.obs], last_step, everyone),
        terminations=buffer.terminated,
        truncations=buffer.truncated,
        final_values=_final_values(steps, critic),
        valid=~buffer.invalid,
        masks=_tensor_rows(buffer.masks[:-1]) if steps.masked else None,
        memory=_tensor_rows(buffer.memories[0]) if buffer.memories else None,
        episode_returns=steps.finished.returns,
        episode_lengths=steps.finished.lengths,
        episode_infos=steps.episode_infos,
        source=steps,
        extras={name: _tensor_rows(column) for name, column in buffer.extras.items()},
        next_rows=steps.next_rows,
    )


def _final_values(steps: Collected, critic: Critic) -> PerStep:
    """What follows a time limit is worth the last observation's value, or else the one before."""
    buffer, (_, terminated, _, _) = steps.buffer, steps.outcomes
    is_cut = buffer.truncated & ~buffer.terminated & ~buffer.invalid
    final = library_of(is_cut).where(is_cut, buffer.values, 0)
    if len(going_on := np.flatnonzero(~terminated.ravel()[steps.last_rows])):
        t, envs = np.divmod(steps.last_rows[going_on], buffer.num_envs)
        last = [leaf[going_on] for leaf in steps.last_obs]
        final[t, envs] = _values(critic, buffer, last, t, envs)
    return final


def _values(
    critic: Critic, buffer: StepBuffer, leaves: list[Array], t: np.ndarray, envs: np.ndarray
) -> PerStep:
    leaves = list(map(on_host, leaves)) if critic.portable else leaves
    values = buffer.place(critic.values(leaves, buffer, t, envs))
    return library_of(values).asarray(values, dtype=buffer.values.dtype)


@torch.no_grad()
def _rescore(policy: Policy, rollout: Rollout, late_rows: Sequence[int]) -> None:
    """Another policy chose these actions. Scored by this one, their ratios too start at 1."""
    parameters = inspect.signature(policy.act).parameters.values()
    if sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters) == 1:
        return  # an `act(states)` that only samples, from which no ratio can be had
    given = rollout.states, rollout.actions, rollout.masks, rollout.memory
    device = device_of(policy)
    scores = {"log_pi_a": rollout.log_probs_old, "v": torch.from_numpy(rollout.values).view(-1)}
    for start in range(0, len(late_rows), RESCORED_ROWS):
        rows = torch.tensor(late_rows[start : start + RESCORED_ROWS])
        states, actions, mask, memory = map_leaves(lambda x: x[rows].to(device), given)  # noqa: B023
        with acting_threads(policy, len(rows)):
            out = call_act(policy, len(rows), states, actions, mask=mask, memory=memory)
        for name, column in (rollout.extras | scores).items():
            if isinstance(new := out.get(name), Tensor) and new.shape == column[rows].shape:
                column[rows] = new.to("cpu", column.dtype)


def _tensor_rows(array: Array) -> Tensor:
    return torch.as_tensor(rows_of(array))
