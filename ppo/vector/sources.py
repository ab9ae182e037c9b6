"""From any source of environments to its stepper. Here alone is the kind of a source decided."""

import operator
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from ppo.errors import InputError, RunError, blame
from ppo.interfaces import EnvSource
from ppo.utils.processes import POSIX
from ppo.utils.seeds import derive_seed
from ppo.vector.backends import close_backend, make_backend
from ppo.vector.batched import BatchedStepper
from ppo.vector.foreign import ForeignStepper
from ppo.vector.making.factory import EnvFactory, close, collectors
from ppo.vector.making.maker import Maker
from ppo.vector.making.simulators import attribute, is_made, is_on_tensors, is_whole
from ppo.vector.process_env import ProcessVectorEnv
from ppo.vector.replay.randomness import PrivateGlobals
from ppo.vector.stepper import Stepper
from ppo.vector.tracker import EpisodeTracker
from ppo.vector.vec_env import as_gymnasiums
from ppo.vector.wrapped import WrappedStepper


class Running(NamedTuple):
    """The keywords of `ProcessVectorEnv` that say how copies are run, and not how they are made."""

    workers: int | None
    step_timeout: float | None
    max_restarts: int
    rollout_length: int | None
    ignore_unsupported_keys: bool

    def of_processes(self) -> dict[str, object]:
        """Those that were set, and that only copies which are made one by one can have."""
        return {name: value for name, value in zip(self._fields[:3], self, strict=False) if value}


class Opened(NamedTuple):
    vector_env: EnvSource
    stepper: Stepper
    n: int  # that would make the same again. A function may make several copies for each.
    is_whole: bool = False  # one object of the user's steps all copies
    is_only_one: bool = False  # for all that is known, it can't be made a second time


def open_source(
    factory: EnvFactory, n: int, seed: int | None, backend: str, running: Running, stack: ExitStack
) -> Opened:
    """`stack` is given all that is made here, to close."""
    if is_made(env := factory.source):
        unused = {"env_kwargs": factory.kwargs, "backend": backend != "subprocess"}
        _refuse(unused | running.of_processes(), "an environment that is already made")
        if is_whole(env):
            return _open_whole(env, factory, stack)
        lent = replace(factory, source=lambda: env, is_lent=True)
        return _open_copies(lent, 1, seed, running._replace(workers=0), stack)._replace(
            is_only_one=True
        )
    if backend != "subprocess":
        _refuse(running.of_processes(), f"--backend {backend}")
        stepper = make_backend(backend, factory, n, seed)
        stack.callback(close_backend, stepper)
        wrapped = _wrapped(stepper, replace(factory, max_episode_steps=None), stack)
        return Opened(stepper.envs, wrapped, n)
    maker = Maker.of(factory.source, factory.kwargs)
    if maker and (maker.count or not running.of_processes()):  # workers take only single copies
        return _open_function(maker, factory.portable(), n, seed, running, stack)
    return _open_copies(replace(factory, may_be_whole=bool(maker)), n, seed, running, stack)


def _open_function(
    maker: Maker, factory: EnvFactory, n: int, seed: int | None, running: Running, stack: ExitStack
) -> Opened:
    """Call it once, and keep what it makes wherever that can serve, for it may be the only one."""
    offers = maker.offers(n, seed=seed, max_episode_steps=factory.max_episode_steps)
    stays = not running.of_processes() and (running.workers == 0 or n == 1 or not POSIX)
    shared = factory.kwargs if offers else collectors(factory.kwargs) if stays else ()
    first = replace(factory, kwargs={**factory.kwargs, **offers}, shared=frozenset(shared))
    env, is_many = _make_first(first, seed, was_counted=bool(offers))
    if is_many:
        stack.callback(close, env)
        _refuse(running.of_processes(), f"a {type(env).__name__}, which steps its own copies")
        if not offers:
            return _open_whole(env, factory, stack)
        if (copies := attribute(env, "num_envs")) % n:
            raise InputError(f"num_envs is {n}, but the simulator made {copies} copies.")
        if "max_episode_steps" in offers:
            factory = replace(factory, max_episode_steps=None)
        return _open_whole(env, factory, stack, was_counted=True)._replace(n=n)
    if maker.needs_count():
        factory = replace(factory, kwargs={**factory.kwargs, **maker.offers(1)})
    if stays and offers in ({}, maker.offers(1)):  # so it is as any other copy would be
        factory = replace(factory, ready=[env])
    else:
        close(env)
    opened = _open_copies(
        factory, n, seed, running._replace(workers=0) if stays else running, stack
    )
    return opened._replace(is_only_one=stays and n == 1)


def _make_first(factory: EnvFactory, seed: int | None, was_counted: bool) -> tuple[EnvSource, bool]:
    """A whole and True, or a copy with its wrappers and False."""
    # With the generators of any first copy. A simulator may seed the global ones for itself.
    call = operator.call if was_counted else PrivateGlobals(derive_seed(seed, "build")).call
    try:
        is_many = is_whole(env := call(factory.make), was_counted)
        return env if is_many else call(factory.finish, env), is_many
    except (InputError, RunError):
        raise
    except (Exception, SystemExit) as error:
        raise RunError(blame(error, "environment 0 failed while being built:")) from error


def _open_copies(
    factory: EnvFactory, n: int, seed: int | None, running: Running, stack: ExitStack
) -> Opened:
    envs = ProcessVectorEnv(factory, n, seed=seed, **running._asdict())
    stack.callback(envs.close)
    return Opened(envs, envs.stepper, envs.num_envs)


def _open_whole(
    env: EnvSource, factory: EnvFactory, stack: ExitStack, was_counted: bool = False
) -> Opened:
    if isinstance(getattr(env, "tracker", None), EpisodeTracker):
        raise InputError("got a parallelEnv where an environment is due: use it as it is.")
    if type(env).__module__.startswith("supersuit.aec_vector."):
        raise InputError(f"a {type(env).__name__} takes turns: pass the function of one game.")
    if isinstance(env, ProcessVectorEnv) and not (factory.wrappers or factory.max_episode_steps):
        return Opened(env, env.stepper, env.num_envs, is_only_one=True)
    if is_on_tensors(env, was_counted):
        from ppo.vector.simulators.stepper import SimulatorStepper

        stepper: BatchedStepper = SimulatorStepper(env, factory.with_state)
    else:
        stepper = ForeignStepper(as_gymnasiums(env), limits=factory.limits)
    n = int(attribute(env, "num_envs"))
    return Opened(env, _wrapped(stepper, factory, stack), n, is_whole=True, is_only_one=True)


def _wrapped(stepper: BatchedStepper, factory: EnvFactory, stack: ExitStack) -> Stepper:
    if not (factory.wrappers or factory.max_episode_steps):
        return stepper
    wrapped = WrappedStepper(stepper, factory)
    stack.callback(wrapped.close)
    return wrapped


def _refuse(settings: Mapping[str, object], where: str) -> None:
    for name, value in settings.items():
        if value:
            raise InputError(f"{name} can't be applied to {where}: leave it out.")
