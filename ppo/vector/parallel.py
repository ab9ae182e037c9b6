"""`parallelEnv`: many copies of an environment, and the episodes running in them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from gymnasium.vector import VectorEnv

from ppo.config.settings import parse_argument
from ppo.errors import InputError
from ppo.utils.seeds import derive_seed
from ppo.vector.backends import make_backend
from ppo.vector.buffer import Tape
from ppo.vector.build.factory import Recipe
from ppo.vector.foreign import ForeignStepper
from ppo.vector.process_env import ProcessVectorEnv, final_observations, one_each, seed_list
from ppo.vector.replay.episode_state import Carry
from ppo.vector.stepper import Stepper


class parallelEnv:  # noqa: N801 (the name that existing notebooks import)
    """`n` copies of an environment that step together. A finished one restarts in the same step.

    `env_name` is a registered id, `module:Id`, `module:Class`, `file.py:Class`, any callable that
    makes an environment, or a Gymnasium vector environment, which then decides `n`. Environment i
    is seeded with `seed + i`. The keywords mean what the flags of `ppo train` do.
    """

    def __init__(
        self,
        env_name: Any,
        n: int = 4,
        seed: int | None = None,
        *,
        workers: int | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        wrappers: Sequence[Any] = (),
        backend: str = "subprocess",
        max_episode_steps: int | None = None,
        step_timeout: float | None = None,
        max_restarts: int = 0,
    ) -> None:
        seed, backend = parse_argument("seed", seed), parse_argument("backend", backend)
        making: dict[str, Any] = {
            "env_kwargs": env_kwargs,
            "wrappers": wrappers,
            "max_episode_steps": max_episode_steps,
        }
        running: dict[str, Any] = {
            "workers": workers,
            "step_timeout": step_timeout,
            "max_restarts": max_restarts,
        }
        self._stepper: Stepper
        if isinstance(env_name, VectorEnv):
            unused = making | running | {"backend": backend != "subprocess"}
            _refuse(unused, "a vector environment that is already made")
            self._vector_env = env_name
            ours = isinstance(env_name, ProcessVectorEnv)
            self._stepper = env_name._stepper if ours else ForeignStepper(env_name)  # type: ignore[attr-defined]
        elif backend == "subprocess":
            self._vector_env = ProcessVectorEnv(env_name, n, seed=seed, **making, **running)
            self._stepper = self._vector_env._stepper
        else:
            _refuse(running, f"--backend {backend}")
            recipe = Recipe(env_name, env_kwargs or {}, wrappers, max_episode_steps)
            self._stepper = make_backend(backend, recipe, parse_argument("num_envs", n), seed)
            self._vector_env = self._stepper.envs
        self.num_envs = self._stepper.num_envs
        self.ps = tuple(range(self.num_envs))
        self.observation_space = self._stepper.description.observations.space
        self.action_space = self._stepper.description.actions.space
        # None before the first reset, and whenever an error has left the episodes unknown.
        self._carry: Carry | None = None
        self._first_seed: int | None
        self._reseed(seed)
        self._attributes: dict[str, list[Any]] = {}
        self._checked: tuple[Any, int] = None, 0  # a policy and a rollout length known to fit
        self._pending: tuple[Callable[[Tape, int], None], Carry] | None = None

    def reset(self, *, seed: int | None = None) -> Any:
        """Start new episodes and return their observations. Only the first call seeds itself."""
        seeds = seed_list(self._first_seed if seed is None else seed, self.num_envs)
        self._carry = self._pending = None
        tape = self._stepper.new_tape(1)
        self._stepper.reset(tape, seeds)
        self._first_seed, self._carry = None, Carry.at_start(tape, self._stepper.ticks)
        return self._stepper.description.observations.nest([array[0] for array in tape.obs])

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, list[dict[Any, Any]]]:
        """Returns (observations, rewards, dones, infos). Box actions are clipped to the space.

        A finished environment's info is that of its last step, with `final_obs` and `truncated`.
        """
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Any) -> None:
        if self._pending:
            raise InputError("step_async() was called twice; call step_wait() between.")
        layout = self._stepper.description.actions
        flat = layout.bound(layout.flatten(actions, self.num_envs))
        carry = self._take_carry()
        self._pending = self._stepper.begin_step(flat, True, None), carry

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[Any, Any]]]:
        if not self._pending:
            raise InputError("step_wait() needs a step_async() before it.")
        (finish, carry), self._pending = self._pending, None
        tape = self._stepper.next_tape(carry.states, 1)
        finish(tape, 0)
        self._carry = carry.after_step(tape)
        obs = self._stepper.description.observations.nest([array[1] for array in tape.obs])
        return obs, tape.rewards[0], tape.dones[0], self._infos(tape)

    def action_masks(self) -> np.ndarray | None:
        """The (n, choices) masks for the latest observations, or None if there are none."""
        self._carry = carry = self._take_carry()
        return carry.states[-1].copy() if carry.masked else None

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each environment."""
        self._refuse_while_stepping()
        return self._stepper.call(name, args, kwargs)

    def get_attr(self, name: str) -> list[Any]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute. A list or tuple holds one value for each environment."""
        self._refuse_while_stepping()
        values = one_each(values, self.num_envs)
        self._stepper.set_attr(name, values)
        self._attributes[name] = values

    def close(self) -> None:
        self._vector_env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _reseed(self, seed: int | None) -> None:
        """Seed the next reset, and the noise from which actions are sampled."""
        self._first_seed, self._carry = seed, None
        self._noise = np.random.default_rng(derive_seed(seed, "action noise"))

    def _take_carry(self, reset: bool = False) -> Carry:
        """The episodes in progress. Whoever takes them puts them back once stepping succeeds."""
        self._refuse_while_stepping()
        if reset or self._carry is None:
            self.reset()
        carry, self._carry = self._carry, None
        assert carry
        return carry

    def _refuse_while_stepping(self) -> None:
        if self._pending:
            raise InputError("a step is under way: call step_wait() or reset() first.")

    def _infos(self, tape: Tape) -> list[dict[Any, Any]]:
        events = tape.events
        infos = [events.infos.get(i, {}) for i in range(self.num_envs)]
        for i, obs in final_observations(self._stepper, tape).items():
            cut = bool(tape.truncated[0, i] and not tape.terminated[0, i])
            infos[i] = {**events.step_info(i), "final_obs": obs, "truncated": cut}
        for i in tape.void_columns():
            infos[i]["valid"] = False
        return infos


def _refuse(settings: Mapping[str, Any], where: str) -> None:
    for name, value in settings.items():
        if value:
            raise InputError(f"{name} can't be applied to {where}: leave it out.")
