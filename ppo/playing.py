"""Play whole episodes: the one loop under evaluation, watching and recording."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ppo.errors import InputError
from ppo.importing import accepts
from ppo.policy.actor_critic import ActorCritic
from ppo.policy.batches import map_leaves, to_numpy
from ppo.policy.fit import check_fit
from ppo.seeds import derive_seed
from ppo.vector.parallel import parallelEnv
from ppo.vector.tape import Tape


class Step(NamedTuple):
    tape: Tape  # one step of all the environments
    first: int  # environment i is playing episode `first + i`
    playing: np.ndarray  # which environments took the step
    ending: np.ndarray  # for which it was the last, by the episode's own end or by the cap


class Player:
    """Chooses actions with `predict`, a batch at a time if the policy is known to take one."""

    def __init__(self, policy: Any, envs: parallelEnv, deterministic: bool, seed: int) -> None:
        if not hasattr(policy, "predict"):
            raise InputError(f"the policy needs a predict() method, and {policy!r:.60} has none.")
        check_fit(policy, envs.observation_space, envs.action_space)
        self.observations, self.actions = envs._stepper.description[:2]
        self.is_batched = takes_batches(policy)
        self.width = envs.num_envs if self.is_batched else 1
        self.policy = policy
        if isinstance(policy, ActorCritic):
            # The same weights, with a memory and a random stream that are not the caller's.
            self.policy = copy.copy(policy)
            self.policy._reseed(derive_seed(seed, "playing"))
        takes_choice = accepts(policy.predict, "deterministic")
        self.keywords = {"deterministic": deterministic} if takes_choice else {}

    def begin(self) -> None:
        if hasattr(self.policy, "reset"):
            self.policy.reset()

    def choose(self, tape: Tape, playing: np.ndarray) -> np.ndarray:
        """Flat actions for the states in row 0."""
        rows: Any = slice(None) if self.is_batched else 0
        obs = self.observations.nest([array[0, rows, ...].copy() for array in tape.obs])
        keywords: dict[str, Any] = dict(self.keywords)
        if tape.events.masked and accepts(self.policy.predict, "mask"):
            keywords["mask"] = tape.masks[0, rows]
        actions = self.policy.predict(obs, **keywords)
        if self.is_batched:
            return self.actions.flatten(actions, tape.num_envs)
        flat = self.actions.flatten(map_leaves(lambda a: to_numpy(a)[None], actions), 1)
        return self.actions.bound(flat).repeat(tape.num_envs, axis=0)


def takes_batches(policy: Any) -> bool:
    return getattr(type(policy), "predict", None) is ActorCritic.predict


def play(
    envs: parallelEnv,
    player: Any,
    episodes: int,
    seed: int,
    cap: float,
    *,
    infos: bool = False,
    after_reset: Callable[[], Any] | None = None,
) -> Iterator[Step]:
    """Yield the steps of exactly `episodes` episodes. Episode k begins with `reset(seed + k)`.

    They run in rounds, and a round lasts until all of its episodes end: taking the first to finish
    would favor short ones. The environments' own episodes in progress are given up.
    """
    stepper = envs._stepper
    envs._carry = envs._pending = None
    for first in range(0, episodes, player.width):
        playing = np.arange(envs.num_envs) < min(player.width, episodes - first)
        tape = stepper.new_tape(1)
        stepper.reset(tape, range(seed + first, seed + first + envs.num_envs))
        stepper.check(tape, 0)
        player.begin()
        if after_reset:
            after_reset()
        length = 0
        while playing.any():
            for array in tape.states:  # those that have finished keep a state that is fit to act on
                array[1] = array[0]
            actions = tape.actions[0] = player.choose(tape, playing)
            stepper.step(actions, tape, 0, infos, playing)
            stepper.check(tape, 1)
            length += 1
            ending = playing & (tape.dones[0] | (length >= cap))
            yield Step(tape, first, playing, ending)
            playing = playing & ~ending
            tape = _next_tape(envs, tape, playing)


def _next_tape(envs: parallelEnv, tape: Tape, playing: np.ndarray) -> Tape:
    following = envs._stepper.next_tape([array[0] for array in tape.states], 1)
    for array, before in zip(following.states, tape.states, strict=True):
        array[0, playing] = before[1, playing]
    following.events.masked = tape.events.masked
    return following
