"""Play whole episodes: the core of evaluating, watching and recording."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ppo.errors import RunError
from ppo.utils.seeds import derive_seed
from ppo.vector.buffer import StepBuffer, buffer_bytes
from ppo.vector.parallel import parallelEnv

# Where an environment has no time limit, an episode is cut after this many steps.
EPISODE_CAP = 10_000
BUFFER_STEPS, BUFFER_BYTES = 256, 50_000_000


class BrokenEpisodeError(RunError):
    """An environment failed and used one of its restarts, so its episode has no score."""


class Rules(NamedTuple):
    episodes: int
    seed: int  # episode k begins with `reset(seed=seed + k)`
    cap: int
    deterministic: bool
    infos: bool = False


class Stretch(NamedTuple):
    """Some steps of one episode: the first `steps` rows of a buffer's column."""

    episode: int
    buffer: StepBuffer
    column: int
    steps: int
    is_last: bool


def play(
    envs: parallelEnv, player: Any, rules: Rules, watch: Callable[[], Any] | None = None
) -> Iterator[Stretch]:
    """Yield exactly the episodes asked for, in stretches. `watch` is called at every state.

    They run in rounds, and a round lasts until all of its episodes end: taking the first to finish
    would favor short ones. The environments' own episodes in progress are given up.
    """
    envs.tracker.abandon()
    width = envs.num_envs if player.takes_batches else 1
    for first in range(0, rules.episodes, width):
        yield from _round(
            envs, player, rules, range(first, min(first + width, rules.episodes)), watch
        )


def _round(
    envs: parallelEnv, player: Any, rules: Rules, episodes: range, watch: Callable[[], Any] | None
) -> Iterator[Stretch]:
    stepper, n = envs.stepper, envs.num_envs
    layouts = stepper.env_info[:2]
    span = 1 if watch else max(1, min(BUFFER_STEPS, BUFFER_BYTES // buffer_bytes(*layouts, 1, n)))
    seeds = [rules.seed + episodes[0] + i for i in range(n)]
    # A stream for each episode, so that it is the same whichever others are played beside it.
    count = 0 if rules.deterministic else n
    rngs = [np.random.default_rng(derive_seed(seed, "playing")) for seed in seeds[:count]]
    playing = np.arange(n) < len(episodes)
    buffer = stepper.new_buffer(0)
    stepper.reset(buffer, seeds)
    actor, length = player.begin(), 0
    while playing.any():
        if watch:
            watch()
        steps, before = min(span, rules.cap - length), buffer
        # A worker whose episodes have all ended leaves the rest of its buffer blank.
        rows = np.where(playing | (not stepper.can_pause), before.length, 0)
        buffer = stepper.next_buffer([array[rows, np.arange(n)] for array in before.states], steps)
        buffer.playing, buffer.events.masked = playing.copy(), before.events.masked
        stepper.run(buffer, actor, _noise(layouts[1], rngs, steps, n), rules.infos)
        length += steps
        for i in np.flatnonzero(playing).tolist():
            ends = np.flatnonzero(buffer.terminated[:, i] | buffer.truncated[:, i])
            taken = int(ends[0]) + 1 if len(ends) else steps
            if buffer.invalid[:taken, i].any():
                raise BrokenEpisodeError(f"environment {i} was rebuilt in mid-episode.")
            playing[i] = not len(ends) and length < rules.cap
            yield Stretch(episodes[i], buffer, i, taken, not playing[i])
    if watch:
        watch()


def _noise(actions: Any, rngs: list[np.random.Generator], steps: int, n: int) -> np.ndarray:
    if not rngs:
        return actions.no_noise((steps, n))
    return np.stack([actions.draw_noise(rng, (steps,)) for rng in rngs], axis=1)
