"""What every source of steps offers, and the one loop that runs a policy on it."""

import contextlib
import mmap
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from ppo.errors import InputError, RunError, blame, notice, suggest
from ppo.interfaces import Action, Actor, Info, State, Stepper
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.spaces.serial import outline
from ppo.vector.buffer import Flags, History, StepBuffer, array_specs, padded_bytes
from ppo.vector.flaws import first_flaw
from ppo.vector.replay.env_copy import MASK_SWITCH, OURS

Seeds: TypeAlias = Sequence[int | None]
FinishStep: TypeAlias = Callable[[StepBuffer, int], None]  # waits for a step, and writes it at t


class EnvInfo(NamedTuple):
    """What is known of an environment once it is built."""

    observations: ObservationLayout
    actions: ActionLayout
    metadata: Info
    render_mode: str | None
    time_limit: int | None
    wrappers_learn: bool = False  # whether `wrapper_state` has anything to give
    raw_atari_frames: bool = False  # single screens, neither shrunk nor stacked
    agents: State | None = None  # of a PettingZoo environment: its `Roster`, as plain data


def info_of(
    env: gym.Env | VectorEnv, observations: gym.Space, actions: gym.Space, limit: int | None
) -> EnvInfo:
    layouts = ObservationLayout(observations), ActionLayout(actions)
    return EnvInfo(*layouts, dict(env.metadata), getattr(env, "render_mode", None), limit)


def agreed(infos: Sequence[EnvInfo]) -> EnvInfo:
    """What holds for all the copies, once it is clear that they have the same spaces."""
    first = infos[0]
    for other in infos[1:]:
        for ours, theirs, bounds in (
            (first.observations.space, other.observations.space, False),
            (first.actions.space, other.actions.space, True),
        ):
            if outline(ours, bounds=bounds) != outline(theirs, bounds=bounds):
                raise InputError(
                    f"the copies of the environment differ: one has {ours} and another {theirs}.\n"
                    "Give them all the same spaces."
                )
    limits = [info.time_limit for info in infos if info.time_limit is not None]
    return first._replace(
        time_limit=max(limits) if len(limits) == len(infos) else None,
        wrappers_learn=any(info.wrappers_learn for info in infos),
        raw_atari_frames=any(info.raw_atari_frames for info in infos),
    )


@contextlib.contextmanager
def watching(who: str, when: str) -> Iterator[None]:
    """Around a call to an object that steps all its copies: its faults end the run, by name."""
    try:
        yield
    except RunError:
        raise
    except InputError as error:
        raise RunError(f"{who} returned {error} {when}.") from None
    except Exception as error:
        raise RunError(blame(error, f"{who} failed {when}:")) from error


class BaseStepper(Stepper[StepBuffer]):
    """All that steppers have in common. A subclass adds the methods of the protocol."""

    env_info: EnvInfo
    total_envs: int  # more than `num_envs` for a worker's shard
    first = 0  # the index of its first environment among them all
    workers = 0
    can_pause = True  # whether a step heeds `only`
    on_tensors = False  # whether it is a simulator's, whose rollouts stay on its device
    ticks = 0  # the steps that each environment has taken
    _names_checked: frozenset[str] = frozenset()

    def begin_step(self, actions: np.ndarray, infos: bool, only: Flags) -> FinishStep:
        """Start a step, and return the function that waits for it."""
        return partial(self.step, actions, infos=infos, only=only)

    def replay(self, buffer: StepBuffer, episodes: Sequence[History | None]) -> list[float | None]:
        """Repeat each environment's episode, and write the states reached into row 0.

        Returns the rewards that each earned on the way, or None where it could not be done.
        """
        return [None] * self.num_envs

    def warm_up(self, module: str) -> None:
        """Have workers call a module's `warm_up()` while this process does something else."""

    def settle(self) -> None:
        """Wait until no earlier command is under way."""

    def use_released_masks_only(self, only: bool) -> None:
        self.set_attr(MASK_SWITCH, [only] * self.num_envs)

    def wrapper_state(self) -> State:
        """What wrappers have learned: those of each of the `copies`, and the `vector` ones."""
        return {"copies": self.call(f"{OURS}wrapper_state", (), {}), "vector": {}}

    def load_wrapper_state(self, state: State) -> None:
        self.set_attr(f"{OURS}load_wrapper_state", state["copies"])

    def freeze_wrappers(self, frozen: bool) -> None:
        self.set_attr(f"{OURS}freeze_wrappers", [frozen] * self.num_envs)

    def names_in_place_of(self, name: str) -> set[str] | None:
        """The attributes that the environments have, if none of them has `name`."""
        each = self.call(f"{OURS}names_in_place_of", (name,), {})
        return None if None in each else set().union(*each)

    def warn_if_missing(self, name: str) -> None:
        """Before a user sets an attribute. It may be meant to be new, so this is no error."""
        if name in self._names_checked:
            return
        self._names_checked |= {name}
        if (others := self.names_in_place_of(name)) is not None:
            notice(
                f"warning: the environments have no attribute {name!r}, so set_attr() creates it."
                + suggest(name, sorted(others))
            )

    def new_buffer(self, length: int) -> StepBuffer:
        info = self.env_info
        specs = array_specs(info.observations, info.actions, length, self.num_envs)
        buffer = StepBuffer([np.zeros(*spec) for spec in specs])
        buffer.masks[:] = True
        return buffer

    def shared_buffer(self, file: int) -> StepBuffer:
        """One step of all the environments, in a file that has `buffer_bytes` bytes."""
        info, memory, offset, arrays = self.env_info, mmap.mmap(file, 0), 0, []
        for spec in array_specs(info.observations, info.actions, 1, self.total_envs, np.float64):
            arrays.append(np.ndarray(*spec, memory, offset))
            offset += padded_bytes(*spec)
        return StepBuffer(arrays)

    def next_buffer(self, states: Sequence[np.ndarray], length: int) -> StepBuffer:
        """A new buffer whose row 0 holds `states`: the observation's leaves, and then the masks."""
        buffer = self.new_buffer(length)
        for array, state in zip(buffer.states, states, strict=True):
            array[0] = state
        return buffer

    def run(
        self, buffer: StepBuffer, actor: Actor[StepBuffer], noise: np.ndarray, infos: bool = False
    ) -> None:
        """Fill a buffer whose row 0 holds the present states."""
        act, bound, step = actor.bind(buffer, noise), self.env_info.actions.bound, self.step
        playing = buffer.playing
        for t in range(buffer.length):
            if playing is not None and not np.count_nonzero(playing):
                return self.check(buffer, t)
            if not act(t):
                self.check(buffer, t)
                raise RunError(
                    f"the policy gave a NaN or infinite action at {self.moment(self.ticks + 1)}.\n"
                    "Its weights have diverged: lower --lr."
                )
            if playing is None:
                step(bound(buffer.actions[t]), buffer, t, infos)
                continue
            for array in buffer.states:  # those that sit out keep a state that is fit to act on
                array[t + 1] = array[t]
            step(bound(buffer.actions[t]), buffer, t, infos, playing)
            playing &= ~(buffer.terminated[t] | buffer.truncated[t])
        self.check(buffer, buffer.length)

    def moment(self, tick: int, action: np.ndarray | None = None) -> str:
        """A step as the run counts it, and as one environment does."""
        details = [f"its own step {tick:,}"] if self.total_envs > 1 else []
        if action is not None:
            layout = self.env_info.actions
            details.append(f"action: {_brief(layout.to_list(layout.bound(action[None]))[0])}")
        return f"step {tick * self.total_envs:,}" + (f" ({', '.join(details)})" if details else "")

    def bad_data(self, i: int, what: object, tick: int, action: Action = None) -> RunError:
        when = "from reset()" if action is None else f"at {self.moment(tick, action)}"
        return RunError(f"environment {self.first + i} returned {what} {when}.")

    def check(self, buffer: StepBuffer, steps: int) -> None:
        """Raise for the earliest unusable value in the first `steps` steps of a buffer."""
        if flaw := first_flaw(buffer, steps, self.env_info.observations, self.env_info.actions):
            action = None if flaw.from_reset else buffer.actions[flaw.t, flaw.env]
            raise self.bad_data(flaw.env, flaw.what, self.ticks - steps + flaw.t + 1, action)


def _brief(action: object) -> str:
    with np.printoptions(precision=3, threshold=8, legacy="1.25"):
        return f"{action!s:.80}"
