"""What lasts in a set of environments from one rollout to the next, and through a resume."""

import contextlib
from collections.abc import Iterator

import numpy as np

from ppo.errors import InputError, RunError, notice, notice_once
from ppo.interfaces import State
from ppo.utils.seeds import derive_seed
from ppo.vector.attributes import STORABLE, restored_values, storable, stored_values
from ppo.vector.buffer import StepBuffer
from ppo.vector.process_env import PendingStep, seed_list
from ppo.vector.replay.episode_state import STORED_COUNT, EpisodeState
from ppo.vector.single_steps import SingleSteps
from ppo.vector.stagger import Lockstep
from ppo.vector.stepper import Stepper


class EpisodeTracker:
    def __init__(self, stepper: Stepper, seed: int | None) -> None:
        self._stepper = stepper
        # None before the first reset, and whenever an error has left the episodes unknown.
        self._state: EpisodeState | SingleSteps | None = None
        self.wrappers: State | None = None  # as they were when `state` was last set
        self._has_warned = self.is_training = False
        self.pending = PendingStep()
        self.lockstep: Lockstep | None = None
        self.attributes: dict[str, list[object]] = {}  # those that were set, for each copy
        self.reseed(seed)

    @property
    def state(self) -> EpisodeState | None:
        if isinstance(self._state, SingleSteps):
            self._state = self._state.episodes()
        return self._state

    @state.setter
    def state(self, state: EpisodeState | None) -> None:
        # The environments have just answered. By the time of a snapshot they may have crashed.
        if state is not None and self._stepper.env_info.wrappers_learn:
            self.wrappers = self._stepper.wrapper_state()
        self._state = state

    def take_for_steps(self) -> SingleSteps:
        """As `take`, for one who will `put_back` what it got."""
        if isinstance(steps := self._state, SingleSteps):
            self._state = None
            return steps
        return SingleSteps(self._stepper, self.take())

    def put_back(self, steps: SingleSteps) -> None:
        """The wrappers are not asked, which would double the cost of a step."""
        self._state = steps

    def reseed(self, seed: int | None) -> None:
        """Seed the next reset, and the noise from which actions are sampled."""
        self._seed = self.first_seed = seed
        self.state = self.lockstep = None
        self.noise = np.random.default_rng(derive_seed(seed, "action noise"))
        self._stepper.begin_run()

    def abandon(self) -> None:
        self.state = self.lockstep = self.pending.finish = None

    def reset(self, seed: int | None = None) -> EpisodeState:
        seeds = seed_list(self.first_seed if seed is None else seed, self._stepper.num_envs)
        self.abandon()
        state = self._stepper.start(seeds)
        self.first_seed, self.state = None, state
        return state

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
        self._stepper.warn_if_missing(name)
        try:
            kept = stored_values(values, self._stepper.device)
        except TypeError as error:
            if self.is_training:  # what is set before then is set again when the run resumes
                raise InputError(
                    f"set_attr({name!r}) would be lost when the run resumes: {error}.\n"
                    f"A checkpoint holds {STORABLE}. Set anything else in a Callback's on_start."
                ) from None
            kept = None
        self._set_attr(name, values)
        if kept and self._stepper.workers:  # whose copies don't follow later edits of the values
            self.attributes[name] = restored_values(name, kept, self._stepper.device)

    @contextlib.contextmanager
    def keeping_episodes(self) -> Iterator[None]:
        """While a run trains here, its episodes come back after whatever is played inside."""
        state = self.state if self.is_training else None
        # Only copies that are made one by one can replay their episodes.
        snapshot = self.snapshot() if state and self._stepper.can_pause else None
        yield
        if snapshot:
            self.restore(snapshot | {"attributes": {}}, 0, replay=True)
        elif state:
            notice_once("note: each evaluation on the simulator starts the run's episodes afresh.")
            self._start_afresh(self._seed, state.step_count)

    def scoring(self) -> contextlib.AbstractContextManager[None]:
        return self._stepper.scoring()

    def restart(self) -> None:
        """Where episodes were given up, begin new ones now, and not with the next rollout."""
        if self.state is None:
            self.reset()

    def load_wrapper_state(self, state: State | None) -> None:
        """Give the wrappers a snapshot's "wrappers", and freeze them. None changes nothing."""
        if state is not None:
            self._load_wrappers(state)
            self.freeze_wrappers(True)

    def freeze_wrappers(self, frozen: bool) -> None:
        if self._stepper.env_info.wrappers_learn:
            self._stepper.freeze_wrappers(frozen)

    @contextlib.contextmanager
    def frozen_wrappers(self) -> Iterator[None]:
        """Wrappers learn nothing from the steps taken inside."""
        self.freeze_wrappers(True)
        try:
            yield
        except BaseException:
            with contextlib.suppress(RunError):  # the first error says why they can't answer
                self.freeze_wrappers(False)
            raise
        self.freeze_wrappers(False)

    def snapshot(self) -> State:
        """Plain data that later steps leave alone. It asks nothing of the environments."""
        self._warn_of_unsaved_wrappers()
        stepper = self._stepper
        attributes = storable(self.attributes, stepper.device)
        # Episodes on a device can't be replayed, so they are not read back.
        episodes = self.state.as_plain() if self.state and not stepper.on_tensors else None
        return stepper.state_dict() | {
            "carry": episodes,
            "lockstep": self.lockstep and tuple(self.lockstep),
            "noise": self.noise.bit_generator.state,
            "attributes": attributes,
            "unsaved_attributes": sorted(self.attributes.keys() - attributes.keys()),
            "wrappers": self.wrappers,
        }

    def restore(self, snapshot: State, seed: int, replay: bool) -> None:
        """Replay the episodes where possible. Others start afresh from `seed`, with a notice."""
        self.noise.bit_generator.state = snapshot["noise"]
        self._restore_attributes(snapshot)
        if replay:
            self._stepper.load_state_dict(snapshot)
        if snapshot["carry"] and not self._stepper.on_tensors:
            return self._restore_episodes(snapshot, seed, replay)
        self._load_wrappers(snapshot.get("wrappers"))
        if step_count := snapshot.get(STORED_COUNT):
            notice(
                "note: a simulator's episodes in progress are not saved and start afresh, so this "
                "run will differ from an unbroken one."
            )
            self._start_afresh(seed, step_count)

    def _start_afresh(self, seed: int | None, step_count: int) -> None:
        """From a new seed, or the run would meet the same episodes each time."""
        self.abandon()
        self.first_seed = derive_seed(seed, "afresh", step_count)
        self._stepper.step_count = step_count

    def _restore_episodes(self, snapshot: State, seed: int, replay: bool) -> None:
        stepper, n = self._stepper, self._stepper.num_envs
        state, buffer = EpisodeState.from_plain(snapshot["carry"]), stepper.new_buffer(1)
        lost = np.ones(n, bool)
        if replay and len(state.histories) == n:
            scores = stepper.replay(buffer, state.histories)
            lost = ~np.array([_reached(state, buffer, i, score) for i, score in enumerate(scores)])
        self._load_wrappers(snapshot.get("wrappers"))  # after a replay, from which they also learn
        stepper.step_count = state.step_count
        if lost.any():
            notice(
                f"note: {lost.sum()} of {n} episodes in progress could not be replayed and "
                "start afresh, so this run will differ from an unbroken one."
            )
            first = derive_seed(seed, "resume", state.step_count)
            stepper.reset(buffer, range(first, first + n), only=lost)
            fresh = EpisodeState.at_start(buffer, state.step_count)
            state = fresh if lost.all() else state.restarted(lost, fresh)
        seen = None if lost.all() else snapshot.get("lockstep")
        self.lockstep = seen and Lockstep(*seen)
        self.first_seed, self.state = None, state

    def _restore_attributes(self, snapshot: State) -> None:
        for name in snapshot.get("unsaved_attributes", []):
            if name not in self.attributes:
                raise InputError(
                    f"this run's set_attr({name!r}) had an object or a secret that is not saved.\n"
                    "Set it again, on the parallelEnv or in a Callback's on_start."
                )
        for name, kept in snapshot["attributes"].items():
            values = restored_values(name, kept, self._stepper.device)
            self._set_attr(name, [values[i % len(values)] for i in range(self._stepper.num_envs)])

    def _set_attr(self, name: str, values: list[object]) -> None:
        self._stepper.set_attr(name, values)
        self.attributes[name] = values

    def _load_wrappers(self, state: State | None) -> None:
        """Copy i gets the state of copy i, counting round again where there are more of them."""
        if state is None:
            return
        stepper, saved = self._stepper, state["copies"]
        if stepper.env_info.wrappers_learn:
            copies = [saved[i % len(saved)] for i in range(stepper.num_envs)]
            stepper.load_wrapper_state(state | {"copies": copies})
            self.wrappers = stepper.wrapper_state()
        if unused := _wrapper_names(state, True) - _wrapper_names(self.wrappers, True):
            notice(
                f"warning: the run kept the statistics of {', '.join(sorted(unused))}, but these "
                "environments have no such wrapper to take them. Give them the run's wrappers."
            )

    def _warn_of_unsaved_wrappers(self) -> None:
        if not self._has_warned and (names := _wrapper_names(self.wrappers, False)):
            self._has_warned = True
            notice(
                f"warning: what {', '.join(sorted(names))} learns can't be kept with the run.\n"
                "A state_dict() must hold only plain data, arrays and tensors. In place of an "
                "AsyncVectorEnv, pass its list of functions."
            )


def _wrapper_names(state: State | None, saved: bool) -> set[str]:
    """Those whose state is there, or those whose state could not be saved."""
    parts = [] if state is None else [state["vector"], *state["copies"]]
    return {name for part in parts for name, kept in part.items() if (kept is not None) == saved}


def _reached(state: EpisodeState, buffer: StepBuffer, i: int, score: float | None) -> bool:
    if score is None or not np.isclose(score, state.returns[i], rtol=1e-9, atol=1e-9):
        return False
    pairs = zip(buffer.states, state.states, strict=True)
    return all(np.array_equal(replayed[0, i], saved[i]) for replayed, saved in pairs)
