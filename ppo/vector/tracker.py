"""What lasts in a set of environments from one rollout to the next, and through a resume."""

import numpy as np

from ppo.errors import InputError, notice
from ppo.interfaces import State
from ppo.utils.plain import can_pack
from ppo.utils.seeds import derive_seed
from ppo.vector.buffer import StepBuffer
from ppo.vector.process_env import PendingStep, seed_list
from ppo.vector.replay.episode_state import EpisodeState
from ppo.vector.stepper import BaseStepper


class EpisodeTracker:
    def __init__(self, stepper: BaseStepper, seed: int | None) -> None:
        self._stepper = stepper
        # None before the first reset, and whenever an error has left the episodes unknown.
        self.state: EpisodeState | None = None
        self.pending = PendingStep()
        self.attributes: dict[str, list[object]] = {}  # those that were set, for each copy
        self.reseed(seed)

    def reseed(self, seed: int | None) -> None:
        """Seed the next reset, and the noise from which actions are sampled."""
        self.first_seed, self.state = seed, None
        self.noise = np.random.default_rng(derive_seed(seed, "action noise"))

    def abandon(self) -> None:
        self.state = self.pending.finish = None

    def reset(self, seed: int | None = None) -> EpisodeState:
        seeds = seed_list(self.first_seed if seed is None else seed, self._stepper.num_envs)
        self.abandon()
        buffer = self._stepper.new_buffer(1)
        self._stepper.reset(buffer, seeds)
        self.first_seed, self.state = None, EpisodeState.at_start(buffer, self._stepper.ticks)
        return self.state

    def take(self, reset: bool = False) -> EpisodeState:
        """The episodes in progress. Whoever takes them sets `state` once stepping succeeds."""
        self.refuse_while_stepping()
        state = self.reset() if reset or self.state is None else self.state
        self.state = None
        return state

    def refuse_while_stepping(self) -> None:
        if self.pending.finish:
            raise InputError("a step is under way: call step_wait() or reset() first.")

    def set_attr(self, name: str, values: list[object]) -> None:
        self.refuse_while_stepping()
        self._stepper.set_attr(name, values)
        self.attributes[name] = values

    def storable_attributes(self) -> State:
        return {name: values for name, values in self.attributes.items() if can_pack(values)}

    def snapshot(self) -> State:
        """Plain data that later steps leave alone. It asks nothing of the environments."""
        return {
            "carry": self.state and self.state.as_plain(),  # the key is in stored checkpoints
            "noise": self.noise.bit_generator.state,
            "attributes": self.storable_attributes(),
        }

    def restore(self, snapshot: State, seed: int, replay: bool) -> None:
        """Replay the episodes where possible. Others start afresh from `seed`, with a notice."""
        stepper, n = self._stepper, self._stepper.num_envs
        self.noise.bit_generator.state = snapshot["noise"]
        for name, values in snapshot["attributes"].items():
            self.set_attr(name, list(values) if len(values) == n else [values[0]] * n)
        if snapshot["carry"] is None:
            return
        state, buffer = EpisodeState.from_plain(snapshot["carry"]), stepper.new_buffer(1)
        lost = np.ones(n, bool)
        if replay and len(state.histories) == n:
            scores = stepper.replay(buffer, state.histories)
            lost = ~np.array([_reached(state, buffer, i, score) for i, score in enumerate(scores)])
        stepper.ticks = state.ticks
        if lost.any():
            notice(
                f"note: {lost.sum()} of {n} episodes in progress could not be replayed and "
                "start afresh, so this run will differ from an unbroken one."
            )
            first = derive_seed(seed, "resume", state.ticks)
            stepper.reset(buffer, range(first, first + n), only=lost)
            fresh = EpisodeState.at_start(buffer, state.ticks)
            state = fresh if lost.all() else state.restarted(lost, fresh)
        self.first_seed, self.state = None, state


def _reached(state: EpisodeState, buffer: StepBuffer, i: int, score: float | None) -> bool:
    if score is None or not np.isclose(score, state.returns[i], rtol=1e-9, atol=1e-9):
        return False
    pairs = zip(buffer.states, state.states, strict=True)
    return all(np.array_equal(replayed[0, i], saved[i]) for replayed, saved in pairs)
