"""What lasts in a simulator from one rollout to the next. Its episodes can't be brought back."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ppo.errors import notice, notice_once
from ppo.interfaces import State
from ppo.utils.seeds import derive_seed
from ppo.vector.replay.episode_state import EpisodeState
from ppo.vector.simulators.stepper import SimulatorStepper
from ppo.vector.tracker import EpisodeTracker


class SimulatorTracker(EpisodeTracker):
    """After a rollout the episodes are on the device alone, and `state` is None."""

    _stepper: SimulatorStepper

    def reseed(self, seed: int | None) -> None:
        super().reseed(seed)
        self._seed, self._is_on_device = seed, False
        self._memory: Tensor | None = None

    def abandon(self) -> None:
        super().abandon()
        self._is_on_device = False

    def take_on_device(self, reset: bool) -> Tensor | None:
        """Like `take`, with `leave_on_device` to follow. Returns the policy's memory, if any."""
        self.refuse_while_stepping()
        memory = self._memory if self._is_on_device else None
        if self.state and self.state.memory is not None:
            memory = torch.as_tensor(self.state.memory, device=self._stepper.simulator.device)
        goes_on = (self._is_on_device or self.state) and not reset
        self.abandon()
        if not goes_on:
            self._stepper.start(self.first_seed)
            self.first_seed = None
        return memory if goes_on else None

    def leave_on_device(self, memory: Tensor | None) -> None:
        self._memory, self._is_on_device = memory, True

    def take(self, reset: bool = False) -> EpisodeState:
        if self._is_on_device:
            self._stepper.write_state(buffer := self._stepper.new_buffer(1), 0)
            memory = None if self._memory is None else self._memory.numpy(force=True)
            self.state = replace(EpisodeState.at_start(buffer, self._stepper.ticks), memory=memory)
            self._is_on_device = False
        return super().take(reset)

    @contextlib.contextmanager
    def keeping_episodes(self) -> Iterator[None]:
        is_cut, ticks = self.is_training and self._is_on_device, self._stepper.ticks
        yield
        if is_cut:
            notice_once("note: each evaluation on the simulator starts the run's episodes afresh.")
            self._start_afresh(self._seed, ticks)

    def snapshot(self) -> State:
        return super().snapshot() | {"carry": None, "ticks": self._stepper.ticks}

    def restore(self, snapshot: State, seed: int, replay: bool) -> None:
        super().restore(snapshot | {"carry": None}, seed, replay)
        if ticks := snapshot.get("ticks"):
            notice(
                "note: a simulator's episodes in progress are not saved and start afresh, so this "
                "run will differ from an unbroken one."
            )
            self._start_afresh(seed, ticks)

    def _start_afresh(self, seed: int | None, ticks: int) -> None:
        """From a new seed, or the run would meet the same episodes each time."""
        self.abandon()
        self.first_seed, self._stepper.ticks = derive_seed(seed, "afresh", ticks), ticks

    def _set_attr(self, name: str, values: list[object]) -> None:
        self._stepper.set_attr(name, values)
        self.attributes[name] = values[:1]
