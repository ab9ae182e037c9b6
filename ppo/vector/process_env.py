"""A Gymnasium vector environment on worker processes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from ppo.config.settings import DEFAULTS, parse_argument
from ppo.errors import InputError
from ppo.interfaces import Action, EnvSource, Info, Observation, UserCode
from ppo.spaces.padded import Limits
from ppo.utils.machine import available_cores
from ppo.utils.processes import POSIX
from ppo.vector.buffer import StepBuffer
from ppo.vector.group import EnvGroup, EnvShard
from ppo.vector.making.factory import EnvFactory, collectors, is_list
from ppo.vector.single_steps import final_observations
from ppo.vector.status import Status
from ppo.vector.stepper import FinishStep, Seeds, Stepper
from ppo.vector.workers.pool import WorkerPool

MAX_WORKERS = 256


class PendingStep:
    """The step between `step_async` and `step_wait`."""

    finish: FinishStep | None = None

    def refuse_another(self) -> None:
        if self.finish:
            raise InputError("step_async() was called twice; call step_wait() between.")

    def take(self) -> FinishStep:
        finish, self.finish = self.finish, None
        if finish is None:
            raise InputError("step_wait() needs a step_async() before it.")
        return finish


class ProcessVectorEnv(VectorEnv):
    """Copies of an environment, several to a worker, that restart in the step that ends them.

    `workers` defaults to one a core, or more if the copies mostly wait, and 0 steps in this
    process. `seed` serves only what the environments draw from global generators while being
    built; episodes are seeded by `reset`.
    `env` may be a list with one for each copy, which then decides `num_envs`. Given
    `rollout_length`, rollouts too large for memory are refused once a first copy is built.
    """

    def __init__(
        self,
        env: EnvSource,
        num_envs: int = 4,
        *,
        workers: int | None = None,
        env_kwargs: Mapping[str, object] | None = None,
        wrappers: Sequence[UserCode] = (),
        max_episode_steps: int | None = None,
        step_timeout: float | None = None,
        max_restarts: int = 0,
        seed: int | None = None,
        rollout_length: int | None = None,
        with_state: bool = False,
        ignore_unsupported_keys: bool = False,
        max_elements: int = DEFAULTS.max_elements,
        max_edges: int = DEFAULTS.max_edges,
    ) -> None:
        factory = env  # as `parallelEnv` passes it
        if not isinstance(env, EnvFactory):
            factory = factory_for(
                env, env_kwargs, wrappers, max_episode_steps, with_state, max_elements, max_edges
            )
        copies = len(factory.source) if is_list(factory.source) else num_envs
        self.num_envs = n = parse_argument("num_envs", copies)
        if rollout_length is not None:
            rollout_length = parse_argument("rollout_length", rollout_length)
        self.stepper = _make_stepper(
            EnvShard(
                factory.portable(), slice(0, n), n, parse_argument("seed", seed), rollout_length
            ),
            parse_argument("workers", workers),
            parse_argument("step_timeout", step_timeout),
            parse_argument("max_restarts", max_restarts),
        )
        info = self.stepper.env_info
        observations, actions, self.render_mode = info.observations, info.actions, info.render_mode
        self.metadata = {**info.metadata, "autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = observations.space
        self.single_action_space = actions.space
        self.observation_space = batch_space(observations.space, self.num_envs)
        self.action_space = batch_space(actions.space, self.num_envs)
        self._buffer = self.stepper.new_buffer(1)
        self._pending = PendingStep()
        try:
            require_all_keys(self.stepper, ignore_unsupported_keys)
        except InputError:
            self.close()
            raise

    def reset(
        self, *, seed: int | Seeds | None = None, options: Info | None = None
    ) -> tuple[Observation, Info]:
        options = None if options is None else dict(options)
        only = options.pop("reset_mask", None) if options else None
        buffer = self._new_buffer()
        self.stepper.reset(buffer, seed_list(seed, self.num_envs), options, only)
        for array in buffer.states:
            array[1] = array[0]
        return self._observations(), self._infos()

    def step(self, actions: Action) -> tuple[Observation, NDArray, NDArray, NDArray, Info]:
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Action) -> None:
        self._pending.refuse_another()
        flat = self.stepper.env_info.actions.flatten(actions, self.num_envs)
        self._pending.finish = self.stepper.begin_step(flat, True, None)

    def step_wait(self) -> tuple[Observation, NDArray, NDArray, NDArray, Info]:
        finish, buffer = self._pending.take(), self._new_buffer()
        finish(buffer, 0)
        outcome = buffer.rewards[0], buffer.terminated[0], buffer.truncated[0]
        return self._observations(), *outcome, self._infos()

    def call(self, name: str, *args: object, **kwargs: object) -> tuple[Any, ...]:
        return tuple(self.stepper.call(name, args, kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: object) -> None:
        each = one_each(values, self.num_envs)
        self.stepper.warn_if_missing(name)
        self.stepper.set_attr(name, each)

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def close_extras(self, **kwargs: object) -> None:
        if hasattr(self, "stepper"):  # older Gymnasiums also close one that failed to be made
            self.stepper.close()

    def _new_buffer(self) -> StepBuffer:
        self._pending.finish = None
        self._buffer = self.stepper.next_buffer([array[1] for array in self._buffer.states], 1)
        return self._buffer

    def _observations(self) -> Observation:
        return self.stepper.env_info.observations.nest([a[1].copy() for a in self._buffer.obs])

    def _infos(self) -> Info:
        infos: Info = {}
        events = self._buffer.events
        for i, obs in final_observations(self.stepper, self._buffer).items():
            self._add_info(infos, {"final_obs": obs, "final_info": events.step_info(i)}, i)
        for i, info in events.infos.items():
            self._add_info(infos, info, i)
        return infos


def factory_for(
    env: EnvSource,
    env_kwargs: Mapping[str, object] | None,
    wrappers: Sequence[UserCode],
    max_episode_steps: int | None,
    with_state: bool,
    max_elements: int,
    max_edges: int,
) -> EnvFactory:
    if is_list(env) and not env:
        raise InputError("the list of environments is empty: give one for each copy.")
    limit = parse_argument("max_episode_steps", max_episode_steps)
    wrappers = parse_argument("wrapper", wrappers)
    sizes = parse_argument("max_elements", max_elements), parse_argument("max_edges", max_edges)
    kwargs = dict(env_kwargs or {})
    return EnvFactory(env, kwargs, wrappers, limit, with_state=with_state, limits=Limits(*sizes))


def seed_list(seed: Any, count: int) -> list[int | None]:
    """Environment i gets `seed + i`, as Python's int: Gymnasium rejects numpy's."""
    if np.ndim(seed) == 0:
        seed = parse_argument("seed", seed)
        return [None if seed is None else seed + i for i in range(count)]
    return [parse_argument("seed", one) for one in one_each(list(seed), count)]


def require_all_keys(stepper: Stepper, ignore_unsupported_keys: bool) -> None:
    allowed = parse_argument("ignore_unsupported_keys", ignore_unsupported_keys)
    stepper.env_info.observations.require_whole(allowed)


def one_each(values: object, count: int) -> list[object]:
    """As in Gymnasium, a list or tuple has one value an environment; anything else is for all."""
    if not isinstance(values, list | tuple):
        return [values] * count
    if len(values) != count:
        raise InputError(f"got {len(values)} values for {count} environments.")
    return list(values)


def _make_stepper(
    whole: EnvShard, workers: int | None, step_timeout: float | None, max_restarts: int
) -> Stepper:
    if not POSIX:  # workers inherit their socket and memory as descriptors
        if workers:
            raise InputError("worker processes need Linux, macOS or WSL: use --workers 0.")
        workers = 0
    if is_default := workers is None:  # under torchrun, the ranks on a machine share its cores
        workers = max(1, available_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    if workers := min(workers, whole.total, MAX_WORKERS):
        may_grow = is_default and workers < whole.total
        return WorkerPool(whole, workers, step_timeout, max_restarts, may_grow)
    if step_timeout:
        raise InputError("--step-timeout needs a worker to stop: use --workers 1 or more.")
    factory = replace(whole.factory, shared=collectors(whole.factory.kwargs))
    return EnvGroup(replace(whole, factory=factory), Status(max_restarts=max_restarts))
