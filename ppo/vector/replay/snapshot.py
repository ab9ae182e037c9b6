"""Bring environments back to where a run left them, by replaying their episodes."""

from typing import Any

import numpy as np

from ppo.errors import notice
from ppo.storage.archive import can_pack
from ppo.utils.seeds import derive_seed
from ppo.vector.buffer import Tape
from ppo.vector.parallel import parallelEnv
from ppo.vector.replay.episode_state import Carry


def take_snapshot(envs: parallelEnv) -> dict[str, Any]:
    """Plain data that later steps leave alone. It asks nothing of the environments."""
    return {
        "carry": envs._carry and vars(envs._carry),
        "noise": envs._noise.bit_generator.state,
        "attributes": storable(envs._attributes),
    }


def storable(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: values for name, values in attributes.items() if can_pack(values)}


def restore_snapshot(envs: parallelEnv, snapshot: dict[str, Any], seed: int, replay: bool) -> None:
    """Replay the episodes where possible. The others start afresh from `seed`, with a notice."""
    envs._noise.bit_generator.state = snapshot["noise"]
    for name, values in snapshot["attributes"].items():
        envs.set_attr(name, values if len(values) == envs.num_envs else [values[0]] * envs.num_envs)
    if snapshot["carry"] is None:
        return
    stepper, carry = envs._stepper, Carry(**snapshot["carry"])
    tape = stepper.new_tape(1)
    lost = np.ones(envs.num_envs, bool)
    if replay and len(carry.histories) == envs.num_envs:
        scores = stepper.replay(tape, carry.histories)
        lost = np.array([not _reached(carry, tape, i, score) for i, score in enumerate(scores)])
    stepper.ticks = carry.ticks
    if lost.any():
        notice(
            f"note: {lost.sum()} of {len(lost)} episodes in progress could not be replayed and "
            "start afresh, so this run will differ from an unbroken one."
        )
        first = derive_seed(seed, "resume", carry.ticks)
        stepper.reset(tape, range(first, first + len(lost)), only=lost)
        fresh = Carry.at_start(tape, carry.ticks)
        carry = fresh if lost.all() else carry.restarted(lost, fresh)
    envs._first_seed, envs._carry = None, carry


def _reached(carry: Carry, tape: Tape, i: int, score: float | None) -> bool:
    if score is None or not np.isclose(score, carry.returns[i], rtol=1e-9, atol=1e-9):
        return False
    pairs = zip(tape.states, carry.states, strict=True)
    return all(np.array_equal(replayed[0, i], saved[i]) for replayed, saved in pairs)
