"""Run a policy in a simulator, with one transfer to the host at the end of the rollout."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ppo.algorithm.tensors.actors import KernelActor, TensorActor
from ppo.algorithm.tensors.buffer import TensorBuffer, bad_info
from ppo.engines.compiler import Compiler
from ppo.engines.graphs import Replay
from ppo.engines.select import make_actor
from ppo.errors import InputError, RunError, notice_once
from ppo.interfaces import Observation, Policy
from ppo.networks.batches import actions_tensor, device_of
from ppo.spaces.observations import ObservationLayout
from ppo.utils.nested import nest
from ppo.vector.build.simulators import attribute
from ppo.vector.flaws import first_flaw
from ppo.vector.parallel import parallelEnv
from ppo.vector.simulators.infos import numbers_of
from ppo.vector.simulators.simulator import Simulator
from ppo.vector.simulators.stepper import SimulatorStepper
from ppo.vector.simulators.tensors import to_host
from ppo.vector.simulators.tracker import SimulatorTracker

# A copy that ends at so many steps in a row, where episodes can be longer, is not being reset.
STUCK_STEPS = 8
SIMULATOR_STEP = "simulator's step"
Actor = TensorActor | KernelActor


class TensorSource(NamedTuple):
    """What a simulator's rollout knows beyond its fields."""

    layout: ObservationLayout
    following: list[Tensor]  # T * n rows of each leaf: what the simulator returned after them
    rows: Tensor  # in which episodes ended
    last: list[Tensor] | None  # those episodes' last observations, if all are known
    masked: int
    reward_range: tuple[float, float]

    def final_states(self) -> Observation:
        return nest(self.layout.space, self._last(), batch=True)

    def next_states(self) -> Observation:
        pairs = zip(self.following, self._last(), strict=True)
        leaves = [leaf.index_put((self.rows,), last) for leaf, last in pairs]
        return nest(self.layout.space, leaves, batch=True)

    def _last(self) -> list[Tensor]:
        if self.last is None:
            raise InputError(
                "next_states and final_states need the last observation of each episode, and this "
                "simulator has no info['final_obs']."
            )
        return self.last


class Report(NamedTuple):
    """All that the host learns of a rollout. The first five are (T, n)."""

    ended: np.ndarray
    terminated: np.ndarray
    has_last: np.ndarray
    returns: np.ndarray
    lengths: np.ndarray
    reward_range: np.ndarray
    is_usable: np.ndarray  # the steps, and then each of the `info_keys`
    numbers: list[dict[str, np.ndarray | float]]  # in each step's info


@torch.no_grad()
def collect_tensors(
    envs: parallelEnv,
    policy: Policy,
    noise: np.ndarray,
    reset: bool,
    info_keys: tuple[str, ...],
    engine: str,
    compiler: Compiler | None,
) -> dict[str, Any]:
    """The fields of a `Rollout` with a step for each row of `noise`."""
    stepper, tracker = cast(SimulatorStepper, envs.stepper), cast(SimulatorTracker, envs.tracker)
    memory, simulator = tracker.take_on_device(reset), stepper.simulator
    _check_device(policy, simulator.device)
    buffer, ticks = TensorBuffer(simulator, len(noise), info_keys), stepper.ticks
    compiler = compiler or Compiler("off")
    replay = _replay_for(simulator, compiler)
    actor: Actor
    if engine == "torch":
        actor = TensorActor(policy, buffer, noise, memory, compiler)
    else:
        kernels: Any = make_actor(policy, engine, stepper.env_info, None)
        actor = KernelActor(kernels, buffer, noise)
    for t in range(buffer.length):
        try:
            actor.act(t)
        except Exception:  # a bad observation may be the cause
            _raise_first_flaw(stepper, buffer, t, ticks)
            raise
        step = stepper.advance(buffer.actions[t], replay if t and replay else operator.call)
        buffer.write(t, step)
        actor.forget(step.ended | ~step.valid)
    infos = buffer.info_columns()
    report = _report(buffer, list(infos.values()))
    if not report.is_usable[0]:
        _raise_first_flaw(stepper, buffer, buffer.length, ticks)
    if not report.is_usable.all():
        raise bad_info(list(infos)[report.is_usable[1:].argmin()])
    _warn_if_stuck(report)
    fields = _steps(buffer, actor, report) | _episodes(report)
    tracker.leave_on_device(actor.memory)
    return fields | {"extras": actor.extras() | infos, "source": _source(buffer, report)}


def _replay_for(simulator: Simulator, compiler: Compiler) -> Replay | None:
    """Only on its word: no rehearsal could see all of its state, or the work of another library."""
    if attribute(simulator.env, "capturable"):
        return compiler.replay(SIMULATOR_STEP, simulator.device, simulator.env)
    if compiler.is_on and simulator.device.type == "cuda":
        notice_once(f"note: the {SIMULATOR_STEP} runs eagerly, since it doesn't set `capturable`.")
    return None


def _check_device(policy: Policy, device: torch.device) -> None:
    has_weights = isinstance(policy, torch.nn.Module) and list(policy.parameters())
    if has_weights and (own := device_of(policy)) != device:
        raise InputError(
            f"the simulator's tensors are on {device}, and the policy is on {own}.\n"
            f"Use --device {device}, or make the simulator on {own}."
        )


def _report(buffer: TensorBuffer, infos: Sequence[Tensor]) -> Report:
    rewards, valid = buffer.rewards, buffer.valid
    extremes = rewards.where(valid, torch.inf).min(), rewards.where(valid, -torch.inf).max()
    is_usable = torch.stack([buffer.is_usable(), *(info.isfinite().all() for info in infos)])
    fixed = [buffer.ended, buffer.terminated, buffer.has_last, buffer.returns, buffer.lengths]
    fixed += [torch.stack(extremes), is_usable]
    logged = [v for numbers in buffer.numbers for v in numbers.values() if isinstance(v, Tensor)]
    arrays = iter(to_host(fixed + logged))
    firsts: Any = [next(arrays) for _ in fixed]
    numbers = [
        {name: next(arrays) if isinstance(v, Tensor) else v for name, v in one.items()}
        for one in buffer.numbers
    ]
    return Report._make([*firsts, numbers])


def _steps(buffer: TensorBuffer, actor: Actor, report: Report) -> dict[str, Any]:
    simulator = buffer.simulator
    states = [leaf[:-1].flatten(0, 1) for leaf in buffer.obs]
    return {
        "log_probs_old": buffer.log_probs.flatten(),
        "states": nest(simulator.observations.space, states, batch=True),
        "actions": actions_tensor(simulator.actions, buffer.actions.flatten(0, 1)),
        "rewards": buffer.rewards,
        "values": buffer.values,
        "dones": buffer.ended,
        "vals_last": actor.values([leaf[-1] for leaf in buffer.obs], actor.memory),
        "terminations": buffer.terminated,
        "truncations": buffer.truncated,
        "final_values": _final_values(buffer, actor, report),
        "valid": buffer.valid,
        "masks": buffer.masks[:-1].flatten(0, 1) if simulator.masked else None,
        "memory": actor.memories_before(),
    }


def _final_values(buffer: TensorBuffer, actor: Actor, report: Report) -> Tensor:
    """What follows a time limit is worth the last observation's value, or else the one before."""
    final = buffer.values.where(buffer.ended & ~buffer.terminated, 0)
    cut = report.ended & ~report.terminated
    if (cut & ~report.has_last).any():
        notice_once(
            "note: the simulator gives no last observation in info['final_obs'], so a time limit "
            "bootstraps from the value before the step."
        )
    if len(rows := _rows(cut & report.has_last, buffer)):
        last = [leaf.flatten(0, 1)[rows] for leaf in buffer.last]
        final.view(-1)[rows] = actor.values(last, actor.memories_after(rows)).float()
    return final


def _episodes(report: Report) -> dict[str, Any]:
    each_step = map(numbers_of, map(np.flatnonzero, report.ended), report.numbers)
    return {
        "episode_returns": report.returns[report.ended].tolist(),
        "episode_lengths": report.lengths[report.ended].tolist(),
        "episode_infos": [numbers for step in each_step for numbers in step],
    }


def _source(buffer: TensorBuffer, report: Report) -> TensorSource:
    simulator, rows = buffer.simulator, _rows(report.ended, buffer)
    following = [leaf[1:].flatten(0, 1) for leaf in buffer.obs]
    is_known = np.array_equal(report.ended, report.has_last)
    last = [leaf.flatten(0, 1)[rows] for leaf in buffer.last or buffer.obs] if is_known else None
    lowest, highest = report.reward_range.tolist()
    return TensorSource(
        simulator.observations, following, rows, last, simulator.masked, (lowest, highest)
    )


def _rows(flags: np.ndarray, buffer: TensorBuffer) -> Tensor:
    """Found on the host, since a device would have to be asked how many there are."""
    return torch.as_tensor(np.flatnonzero(flags), device=buffer.simulator.device)


def _warn_if_stuck(report: Report) -> None:
    is_stuck = len(report.ended) >= STUCK_STEPS and report.ended[-STUCK_STEPS:].all(0).any()
    if is_stuck and (report.lengths[report.ended] > STUCK_STEPS).any():
        notice_once(
            "warning: a copy of the simulator ends at every step. It must reset finished copies by "
            "itself, as ManiSkill does only inside ManiSkillVectorEnv."
        )


def _raise_first_flaw(
    stepper: SimulatorStepper, buffer: TensorBuffer, steps: int, ticks: int
) -> None:
    """The simulator's or the policy's, whichever came first: either one spoils the other."""
    host, info = buffer.copy_into(stepper.new_buffer(buffer.length)), stepper.env_info
    fine = buffer.simulator.bounds.allows(buffer.actions).all(2)
    fine &= buffer.log_probs.isfinite() & buffer.values.isfinite()
    good = next((t for t in range(steps) if not fine[t].all()), steps)
    host.events.endings = [ending for ending in host.events.endings if ending.t < good]
    if flaw := first_flaw(host, good, info.observations, info.actions):
        action = None if flaw.from_reset else host.actions[flaw.t, flaw.env]
        raise stepper.bad_data(flaw.env, flaw.what, ticks + flaw.t + 1, action)
    if good < steps:
        when = stepper.moment(ticks + good + 1)
        if all(np.isfinite(a[good]).all() for a in (host.actions, host.log_probs, host.values)):
            raise InputError(f"the policy chose an action outside {info.actions.space} at {when}.")
        raise RunError(
            f"the policy gave a NaN or infinite action or value at {when}.\n"
            "Its weights have diverged: lower --lr."
        )
