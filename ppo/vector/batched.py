"""What the adapters share whose source is one object that steps all its copies."""

import contextlib
from collections.abc import Iterator, Sequence

from gymnasium.vector import AutoresetMode, VectorEnv

from ppo.errors import InputError, RunError, blame
from ppo.interfaces import Array, EnvSource, Info
from ppo.vector.buffer import Ending, StepBuffer
from ppo.vector.masks import MaskFinder
from ppo.vector.stepper import Stepper

ALL = slice(None)


class BatchedStepper(Stepper):
    """It takes arrays or tensors, and writes them into a buffer of either kind."""

    can_pause = can_cut = False
    who: str  # for messages
    mode: AutoresetMode
    masks: MaskFinder
    resetting: Array | None = None  # the copies whose next step only resets them

    def write_state(
        self,
        buffer: StepBuffer,
        row: int,
        obs: Sequence[Array],
        masks: Array | None,
        envs: Array | slice = ALL,
    ) -> None:
        for array, values in zip(buffer.obs, obs, strict=True):
            array[row, envs] = buffer.place(values)[envs]
        if masks is not None:
            buffer.masks[row, envs] = buffer.place(masks)[envs]
        buffer.events.masked = self.masks.found

    def write_outcome(self, buffer: StepBuffer, t: int, outcome: Sequence[Array]) -> Array:
        """The rewards and both flags, after `write_state`. Returns where episodes have ended."""
        resetting = None if self.resetting is None else buffer.place(self.resetting)
        for array, values in zip(buffer.outcomes, outcome, strict=False):
            row = array[t]
            row[...] = buffer.place(values)
            if resetting is not None:
                row[resetting] = 0
        if resetting is not None:
            buffer.invalid[t] = resetting
        ended = buffer.terminated[t] | buffer.truncated[t]
        if self.mode is AutoresetMode.NEXT_STEP:
            self.resetting = ended
            if self.masks.found:  # the action that answers a last state is ignored
                buffer.masks[t + 1] |= ended[:, None]
        return ended

    def show_last(self, endings: Sequence[Ending], buffer: StepBuffer) -> None:
        """Whoever plays whole episodes expects a finished copy not to have restarted."""
        for ending in endings:
            for array, last in zip(buffer.obs, ending.obs, strict=True):
                array[ending.t + 1, ending.env] = last

    @contextlib.contextmanager
    def watching(self, when: str) -> Iterator[None]:
        """Around a call to the source: its faults end the run, by name."""
        try:
            yield
        except RunError:
            raise
        except InputError as error:
            raise RunError(f"{self.who} returned {error} {when}.") from None
        except Exception as error:
            raise RunError(blame(error, f"{self.who} failed {when}:")) from error


def autoreset_mode(attribute: EnvSource, metadata: Info, default: AutoresetMode) -> AutoresetMode:
    """From the attribute of that name if there is one, or else from the metadata."""
    return AutoresetMode(attribute or own_metadata(metadata).get("autoreset_mode") or default)


def own_metadata(metadata: Info | None) -> Info:
    """Not the dict that all of Gymnasium's vector classes share, into which ALE writes its mode."""
    return {} if metadata is VectorEnv.metadata else dict(metadata or {})
