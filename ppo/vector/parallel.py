"""`parallelEnv`: many copies of an environment, and the episodes running in them."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, cast

import numpy as np
from gymnasium.vector import VectorEnv

from ppo.config.settings import parse_argument
from ppo.errors import InputError
from ppo.interfaces import Action, EnvSource, Info, Observation, Settings, UserCode
from ppo.vector.backends import make_backend
from ppo.vector.buffer import StepBuffer, on_host
from ppo.vector.env_info import check_rollout_size
from ppo.vector.foreign import ForeignStepper
from ppo.vector.making.factory import EnvFactory
from ppo.vector.making.simulators import Maker, is_simulator
from ppo.vector.process_env import ProcessVectorEnv, final_observations, one_each, require_whole
from ppo.vector.stepper import Stepper
from ppo.vector.tracker import EpisodeTracker


class parallelEnv:  # noqa: N801 (the name that existing notebooks import)
    """`n` copies of an environment that step together. A finished one restarts in the same step.

    `env_name` is a registered id, `module:Id`, `module:Class`, `file.py:Class`, any callable that
    makes an environment, a list of these with one for each copy, or a Gymnasium vector environment.
    The last two decide `n`. Environment i is seeded with `seed + i`. The keywords mean what the
    flags of `ppo train` do; `rollout_length` serves only to refuse early what memory can't hold.
    It may also be a simulator on tensors, or a function of `num_envs` that makes one.
    `with_state` adds `state()` to the observations of a PettingZoo environment, and of no other.
    """

    def __init__(
        self,
        env_name: EnvSource,
        n: int = 4,
        seed: int | None = None,
        *,
        workers: int | None = None,
        env_kwargs: Mapping[str, object] | None = None,
        wrappers: Sequence[UserCode] = (),
        backend: str = "subprocess",
        max_episode_steps: int | None = None,
        step_timeout: float | None = None,
        max_restarts: int = 0,
        rollout_length: int | None = None,
        with_state: bool = False,
        ignore_unsupported_keys: bool = False,
    ) -> None:
        seed, backend = parse_argument("seed", seed), parse_argument("backend", backend)
        making: Settings = {
            "env_kwargs": env_kwargs,
            "wrappers": wrappers,
            "max_episode_steps": max_episode_steps,
        }
        running: Settings = {
            "workers": workers,
            "step_timeout": step_timeout,
            "max_restarts": max_restarts,
        }
        self.stepper: Stepper
        unused = making | running | {"backend": backend != "subprocess"}
        if (simulator := _simulator(env_name, n, seed, unused)) is not None:
            from ppo.vector.simulators.stepper import SimulatorStepper

            self.vector_env, self.stepper = simulator, SimulatorStepper(simulator)
        elif isinstance(env_name, VectorEnv):
            _refuse(unused, "a vector environment that is already made")
            self.vector_env = env_name
            ours = env_name.stepper if isinstance(env_name, ProcessVectorEnv) else None
            self.stepper = ours or ForeignStepper(env_name)
        elif backend == "subprocess":
            making |= {"with_state": with_state, "ignore_unsupported_keys": ignore_unsupported_keys}
            self.vector_env = ProcessVectorEnv(
                env_name, n, seed=seed, rollout_length=rollout_length, **making, **running
            )
            self.stepper = self.vector_env.stepper
        else:
            _refuse(running, f"--backend {backend}")
            factory = EnvFactory(env_name, env_kwargs or {}, wrappers, max_episode_steps)
            self.stepper = make_backend(backend, factory, parse_argument("num_envs", n), seed)
            self.vector_env = self.stepper.envs
        if not isinstance(self.vector_env, ProcessVectorEnv):
            require_whole(self.stepper, ignore_unsupported_keys, self.vector_env is not env_name)
        if rollout_length is not None:
            length = parse_argument("rollout_length", rollout_length)
            check_rollout_size(self.stepper.env_info, self.stepper.num_envs, length)
        self.num_envs = self.stepper.num_envs
        self.ps = tuple(range(self.num_envs))
        self.observation_space = self.stepper.env_info.observations.space
        self.action_space = self.stepper.env_info.actions.space
        if self.stepper.env_info.agents:
            from ppo.vector.games.stepper import GameStepper

            self.stepper = cast(Stepper, GameStepper(self.stepper))
        self.tracker = EpisodeTracker(self.stepper, seed)

    def reset(self, *, seed: int | None = None) -> Observation:
        """Start new episodes and return their observations. Only the first call seeds itself."""
        buffer = self.stepper.next_buffer(self.tracker.reset(seed).states, 0)
        return self.stepper.env_info.observations.nest([array[0] for array in buffer.obs])

    def step(self, actions: Action) -> tuple[Observation, np.ndarray, np.ndarray, list[Info]]:
        """Returns (observations, rewards, dones, infos). Box actions are clipped to the space.

        A finished environment's info is that of its last step, with `final_obs` and `truncated`.
        """
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Action) -> None:
        self.tracker.pending.refuse_another()
        layout = self.stepper.env_info.actions
        flat = layout.bound(layout.flatten(actions, self.num_envs))
        self._before = self.tracker.take()
        self.tracker.pending.finish = self.stepper.begin_step(flat, True, None)

    def step_wait(self) -> tuple[Observation, np.ndarray, np.ndarray, list[Info]]:
        finish, state = self.tracker.pending.take(), self._before
        buffer = self.stepper.next_buffer(state.states, 1)
        finish(buffer, 0)
        self.tracker.put_back(state.after_step(buffer))
        obs = self.stepper.env_info.observations.nest([array[1] for array in buffer.obs])
        return obs, buffer.rewards[0], buffer.dones[0], self._infos(buffer)

    def action_masks(self) -> np.ndarray | None:
        """The (n, choices) masks for the latest observations, or None if there are none."""
        self.tracker.put_back(state := self.tracker.take())
        return on_host(state.states[-1]).copy() if state.masked else None

    def call(self, name: str, *args: object, **kwargs: object) -> list[Any]:
        """Call a method of each environment."""
        self.tracker.refuse_while_stepping()
        return self.stepper.call(name, args, kwargs)

    def get_attr(self, name: str) -> list[Any]:
        return self.call(name)

    def set_attr(self, name: str, values: object) -> None:
        """Set an attribute. A list or tuple holds one value for each environment."""
        self.tracker.set_attr(name, one_each(values, self.num_envs))

    def close(self) -> None:
        (self.stepper if self.stepper.on_tensors else self.vector_env).close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _infos(self, buffer: StepBuffer) -> list[Info]:
        events = buffer.events
        infos = [events.infos.get(i, {}) for i in range(self.num_envs)]
        for i, obs in final_observations(self.stepper, buffer).items():
            cut = bool(buffer.truncated[0, i] and not buffer.terminated[0, i])
            infos[i] = {**events.step_info(i), "final_obs": obs, "truncated": cut}
        for i in buffer.void_columns():
            infos[i]["valid"] = False
        return infos


def _simulator(source: EnvSource, n: int, seed: int | None, settings: Settings) -> EnvSource:
    """The simulator on tensors that `source` is or makes, or None."""
    if is_simulator(source):
        _refuse(settings, "a simulator that is already made")
        return source
    if (maker := Maker.of(source, settings["env_kwargs"])) is None:
        return None
    limit = parse_argument("max_episode_steps", settings["max_episode_steps"])
    made = maker.make(parse_argument("num_envs", n), seed=seed, max_episode_steps=limit)
    unused = {k: v for k, v in settings.items() if k != "env_kwargs"}
    if maker.takes("max_episode_steps"):
        del unused["max_episode_steps"]
    if made is not None and any(unused.values()):
        getattr(made, "close", lambda: None)()
        _refuse(unused, "a simulator on tensors")
    return made


def _refuse(settings: Mapping[str, object], where: str) -> None:
    for name, value in settings.items():
        if value:
            raise InputError(f"{name} can't be applied to {where}: leave it out.")
