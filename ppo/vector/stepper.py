"""What every source of steps offers, and the one loop that runs a policy on it.

An adapter is a `Stepper`. It writes its source's steps into a buffer in same-step autoreset form:
the state after an episode's last step is the next episode's first.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ppo.errors import RunError, notice, suggest
from ppo.interfaces import Accelerator, Action, Actor, Array, Info, Numbers, State
from ppo.vector.buffer import (
    Ending,
    Flags,
    History,
    Specs,
    StepBuffer,
    array_specs,
    on_host,
    rows_of,
)
from ppo.vector.env_info import EnvInfo
from ppo.vector.flaws import first_flaw
from ppo.vector.infos import info_column
from ppo.vector.replay.env_copy import OURS
from ppo.vector.replay.episode_state import EpisodeState, Finished

Seeds: TypeAlias = Sequence[int | None]
Allocate: TypeAlias = Callable[[tuple[int, ...], DTypeLike], np.ndarray]
FinishStep: TypeAlias = Callable[[StepBuffer, int], None]  # waits for a step, and writes it at t


class Collected(NamedTuple):
    """A rollout's steps, in the form that every source gives them. A row is `t * n + i`."""

    env_info: EnvInfo
    buffer: StepBuffer
    outcomes: Sequence[np.ndarray]  # the buffer's, on the host
    # The rows that no row follows, and a batch of each leaf of what they led to, where known.
    # Those that end an episode come first, in order.
    last_rows: np.ndarray
    last_obs: list[Array]
    finished: Finished
    episode_infos: list[Numbers]
    infos: dict[str, Array]  # (T, n, ...) for each of the `info_keys`
    before: EpisodeState
    after: EpisodeState
    next_rows: np.ndarray | None = None  # see `Rollout`
    late_rows: Sequence[int] = ()  # those whose actions were chosen in an earlier rollout

    @property
    def masked(self) -> int:
        return self.buffer.events.masked

    def next_states(self) -> list[Array]:
        """T * n rows of each leaf and of the masks: what each step led to, or if unknown, saw."""
        _, terminated, truncated, _ = self.outcomes
        own = np.arange(terminated.size).reshape(terminated.shape)
        following = own + self.buffer.num_envs if self.next_rows is None else self.next_rows
        following = np.where(terminated | truncated | (following < 0), own, following).ravel()
        leaves = [rows_of(array)[following] for array in self.buffer.states]
        for leaf, last in zip(leaves, self.last_obs, strict=False):
            leaf[self.last_rows] = last
        return leaves


class Stepper(ABC):
    """Some environments that step together. Actions are flat and bounded: see `ActionLayout`.

    `only`, where given, flags the environments that take part. They then don't restart by
    themselves.
    """

    env_info: EnvInfo
    num_envs: int
    total_envs: int  # more than `num_envs` for a worker's shard
    first = 0  # the index of its first environment among them all
    workers = 0
    can_pause = True  # whether a step heeds `only`
    can_cut = True  # whether one copy can be restarted, while the others go on
    on_tensors = False  # whether its rollouts stay on its device
    device = "cpu"
    step_count = 0  # the steps that each environment has taken
    _names_checked: frozenset[str] = frozenset()

    @abstractmethod
    def reset(
        self, buffer: StepBuffer, seeds: Seeds, options: Info | None = None, only: Flags = None
    ) -> None:
        """Start episodes, and write their first states into row 0."""

    @abstractmethod
    def step(
        self, actions: Array, buffer: StepBuffer, t: int, infos: bool = False, only: Flags = None
    ) -> None:
        """Write the outcome into row t, and the states that follow into row t + 1."""

    @abstractmethod
    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Any]:
        """Each environment's attribute, or its result if the attribute is a method."""

    @abstractmethod
    def set_attr(self, name: str, values: Sequence[object]) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    # Collecting

    def start(self, seeds: Seeds) -> EpisodeState:
        buffer = self.new_buffer(1)
        self.reset(buffer, seeds)
        return EpisodeState.at_start(buffer, self.step_count)

    def draw_noise(self, rng: np.random.Generator, steps: int, correlation: float) -> np.ndarray:
        return self.env_info.actions.draw_noise(rng, (steps, self.num_envs), correlation)

    def collect(
        self,
        before: EpisodeState,
        actor: Actor[StepBuffer],
        noise: np.ndarray,
        info_keys: Sequence[str],
        accelerator: Accelerator | None,
        cuts: Flags = None,
    ) -> Collected:
        """Go on with these episodes, for one step for each row of `noise`, and then `cut` some."""
        allocate = getattr(actor, "allocate", np.zeros)
        buffer = self.next_buffer(before.states, len(noise), before.masked, allocate)
        # A game says in its infos what each move has earned.
        self.run(buffer, actor, noise, bool(info_keys or self.env_info.agents))
        if cuts is not None and (cuts := cuts & ~(buffer.dones | buffer.invalid)[-1]).any():
            self.cut(buffer, cuts)
            self.check(buffer, buffer.length)
        return self.collected(buffer, info_keys, before, *before.after_rollout(buffer))

    def run(
        self, buffer: StepBuffer, actor: Actor[StepBuffer], noise: np.ndarray, infos: bool = False
    ) -> None:
        """Fill a buffer whose row 0 holds the present states, and check what it got."""
        self.check(buffer, self.act_and_step(buffer, actor, noise, infos))

    def act_and_step(
        self, buffer: StepBuffer, actor: Actor[StepBuffer], noise: np.ndarray, infos: bool = False
    ) -> int:
        """The loop. Returns the number of steps taken."""
        act, step = bind(actor, buffer, noise), self.stepping(buffer, infos)
        bound, playing = self._bounding(buffer), buffer.playing
        for t in range(buffer.length):
            if playing is not None and not np.count_nonzero(playing):
                return t
            try:
                if not act(t):
                    raise self.diverged(self.step_count + 1)
            except Exception:
                self.check(buffer, t)  # a bad observation may be the cause
                raise
            if playing is None:
                began = perf_counter()
                step(t)
                buffer.step_seconds[t] = perf_counter() - began
                continue
            for array in buffer.states:  # those that sit out keep a state that is fit to act on
                array[t + 1] = array[t]
            self.step(bound(buffer.actions[t]), buffer, t, infos, playing)
            playing &= ~(buffer.terminated[t] | buffer.truncated[t])
        return buffer.length

    def stepping(self, buffer: StepBuffer, infos: bool) -> Callable[[int], None]:
        """A function of t that steps all copies with the buffer's actions."""
        actions, bound = buffer.actions, self._bounding(buffer)
        return lambda t: self.step(bound(actions[t]), buffer, t, infos)

    def _bounding(self, buffer: StepBuffer) -> Callable[[Array], Array]:
        if buffer.holds_tensors:  # which are bounded on their device, by whoever steps on them
            return lambda actions: actions
        return self.env_info.actions.bounding(buffer.num_envs)

    def collected(
        self,
        buffer: StepBuffer,
        info_keys: Sequence[str],
        before: EpisodeState,
        after: EpisodeState,
        finished: Finished,
        cuts: Sequence[Ending] = (),
    ) -> Collected:
        """From a buffer on the host. `cuts` are steps whose episode goes on outside it."""
        # Workers report in the order of their environments, which must not show in the result.
        buffer.events.endings.sort(key=lambda ending: (ending.t, ending.env))
        lasts = [*buffer.events.endings, *cuts]
        rows = np.array([last.t * buffer.num_envs + last.env for last in lasts], np.int64)
        obs = [
            np.array([last.obs[k] for last in lasts], leaf.dtype).reshape(-1, *leaf.shape)
            for k, leaf in enumerate(self.env_info.observations.leaves)
        ]
        numbers = [ending.numbers for ending in buffer.events.endings]
        infos = {key: info_column(buffer, key) for key in info_keys}
        steps = self.env_info, buffer, buffer.outcomes, rows, obs
        return Collected(*steps, finished, numbers, infos, before, after)

    def begin_step(self, actions: np.ndarray, infos: bool, only: Flags) -> FinishStep:
        """Start a step of a user's own loop, and return the function that waits for it."""
        return partial(self.step, actions, infos=infos, only=only)

    # Buffers on the host

    def specs(self, length: int, num_envs: int, action_dtype: DTypeLike = np.float32) -> Specs:
        info = self.env_info
        return array_specs(info.observations, info.actions, length, num_envs, action_dtype)

    def new_buffer(self, length: int, allocate: Allocate = np.zeros) -> StepBuffer:
        buffer = StepBuffer([allocate(*spec) for spec in self.specs(length, self.num_envs)])
        buffer.masks[:] = True
        return buffer

    def next_buffer(
        self, states: Sequence[Array], length: int, masked: int = 0, allocate: Allocate = np.zeros
    ) -> StepBuffer:
        """A new buffer whose row 0 holds `states`: the observation's leaves, and then the masks."""
        buffer = self.new_buffer(length, allocate)
        for array, state in zip(buffer.states, states, strict=True):
            array[0] = on_host(state)
        buffer.events.masked = masked
        return buffer

    # Naming faults

    def check(self, buffer: StepBuffer, steps: int) -> None:
        """Raise for the earliest unusable value in the `steps` that a buffer has had so far."""
        self.check_from(self.step_count - steps, buffer, steps)

    def check_from(self, step_count: int, buffer: StepBuffer, steps: int) -> None:
        if flaw := first_flaw(buffer, steps, self.env_info.observations, self.env_info.actions):
            action = None if flaw.from_reset else buffer.actions[flaw.t, flaw.env]
            raise self.bad_data(flaw.env, flaw.what, step_count + flaw.t + 1, action) from None

    def bad_data(self, i: int, what: object, step: int, action: Action = None) -> RunError:
        when = "from reset()" if action is None else f"at {self.describe_step(step, action)}"
        return RunError(f"environment {self.first + i} returned {what} {when}.")

    def diverged(self, step: int) -> RunError:
        return RunError(
            f"the policy gave a NaN or infinite action or value at {self.describe_step(step)}.\n"
            "Its weights have diverged: lower --lr."
        )

    def describe_step(self, step: int, action: np.ndarray | None = None) -> str:
        if action is None:
            return step_name(step, self.total_envs)
        layout = self.env_info.actions
        taken = _brief(layout.to_list(layout.bound(action[None]))[0])
        return step_name(step, self.total_envs, f"action: {taken}")

    # What only some sources have

    def warm_up(self, module: str) -> None:  # noqa: B027
        """Have workers call a module's `warm_up()` while this process does something else."""

    def cut(self, buffer: StepBuffer, only: np.ndarray) -> None:
        """Begin new episodes in the buffer's last row, and void the step that led to it."""
        raise NotImplementedError

    def settle(self) -> None:  # noqa: B027
        """Wait until no earlier command is under way."""

    def replay(self, buffer: StepBuffer, episodes: Sequence[History | None]) -> list[float | None]:
        """Repeat each environment's episode, and write the states reached into row 0.

        Returns the rewards that each earned on the way, or None where it could not be done.
        """
        return [None] * self.num_envs

    def begin_run(self) -> None:  # noqa: B027
        """Forget what `state_dict` holds of an earlier run."""

    def state_dict(self) -> State:
        """What a checkpoint keeps beside the episodes."""
        return {}

    def load_state_dict(self, state: State) -> None:  # noqa: B027
        """Called only where the task is the one that was saved."""

    def scoring(self) -> AbstractContextManager[None]:
        """Around an evaluation on the very environments that a run trains in."""
        return nullcontext()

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


def bind(actor: Actor[StepBuffer], buffer: StepBuffer, noise: np.ndarray) -> Callable[[int], bool]:
    return actor.bind(buffer.as_numpy() if actor.portable else buffer, noise)


def seats_of(env_info: EnvInfo) -> int:
    """The columns that a copy takes. Only a game on tensors has one for each agent."""
    return (env_info.agents or {}).get("seats", 1)


def turn_takers(env_info: EnvInfo) -> int:
    """The agents that share a column."""
    return len(env_info.agents["agents"]) // seats_of(env_info) if env_info.agents else 1


def step_name(step: int, copies: int, *details: str) -> str:
    """A step as the run counts it, and as one environment does."""
    details = (f"its own step {step:,}", *details) if copies > 1 else details
    return f"step {step * copies:,}" + (f" ({', '.join(details)})" if details else "")


def _brief(action: object) -> str:
    with np.printoptions(precision=3, threshold=8, legacy="1.21"):
        return f"{action!s:.80}"
