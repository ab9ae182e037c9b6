"""The episodes in progress, while a user's own loop takes one step at a time."""

from dataclasses import replace

import numpy as np

from ppo.interfaces import Info, Observation
from ppo.vector.buffer import Events, StepBuffer, on_host
from ppo.vector.replay.episode_state import EpisodeState
from ppo.vector.stepper import FinishStep, Stepper


class SingleSteps:
    """It changes in place, since a new buffer and state would cost as much as a cheap step."""

    def __init__(self, stepper: Stepper, first: EpisodeState) -> None:
        self._stepper, self._first, self._taken = stepper, first, 0
        self.buffer = stepper.next_buffer(first.states, 1, first.masked)
        self.buffer.keeps_starts = False
        self._rows = [(array[0], array[1]) for array in self.buffer.states]
        for before, after in self._rows:
            after[...] = before
        self._returns = first.returns.copy()
        self._begun = -first.lengths  # after how many of these steps each episode began
        self._has_ended = False  # in the last step, any of them

    def step(self, finish: FinishStep) -> tuple[Observation, np.ndarray, np.ndarray, list[Info]]:
        buffer = self._cleared_buffer()
        finish(buffer, 0)
        self._taken += 1
        rewards, dones, events = buffer.rewards[0].copy(), buffer.dones[0], buffer.events
        self._returns += rewards
        infos: list[Info] = [{} for _ in range(buffer.num_envs)]
        for i, info in events.infos.items():
            infos[i] = info
        self._has_ended = bool(events.endings or np.count_nonzero(buffer.invalid))
        if self._has_ended:
            self._end_episodes(dones | buffer.invalid[0], infos)
        leaves = [after.copy() for _, after in self._rows[:-1]]
        return self._stepper.env_info.observations.nest(leaves), rewards, dones, infos

    def episodes(self) -> EpisodeState:
        """These steps are not recorded, so none of the episodes can be replayed."""
        if not self._taken:
            return self._first
        memory = self._first.memory
        return replace(
            self._first,
            states=[after.copy() for _, after in self._rows],
            masked=self.buffer.events.masked,
            returns=self._returns,
            lengths=self._taken - self._begun,
            histories=[None] * self.buffer.num_envs,
            step_count=self._first.step_count + self._taken,
            memory=None if memory is None else on_host(memory) * (self._begun <= 0)[:, None],
            backlogs=None,
        )

    def _cleared_buffer(self) -> StepBuffer:
        buffer = self.buffer
        for before, after in self._rows:
            before[...] = after
        if buffer.events.masked:
            buffer.masks[1] = True
        for flags in buffer.outcomes if self._has_ended else ():
            flags.fill(0)
        buffer.events = Events()
        return buffer

    def _end_episodes(self, ended: np.ndarray, infos: list[Info]) -> None:
        buffer = self.buffer
        self._returns[ended], self._begun[ended] = 0, self._taken
        for i, obs in final_observations(self._stepper, buffer).items():
            cut = bool(buffer.truncated[0, i] and not buffer.terminated[0, i])
            infos[i] = {**buffer.events.step_info(i), "final_obs": obs, "truncated": cut}
        for i in buffer.void_columns():
            infos[i]["valid"] = False


def final_observations(stepper: Stepper, buffer: StepBuffer) -> dict[int, Observation]:
    """The true last observation of each episode that ended in a buffer of one step."""
    nest = stepper.env_info.observations.nest
    last = {ending.env: nest(ending.obs) for ending in buffer.events.endings}
    for i in buffer.void_columns():
        if buffer.truncated[0, i]:  # a rebuilt environment's episode ends where it was last seen
            last[i] = nest([array[0, i, ...].copy() for array in buffer.obs])
    return last
