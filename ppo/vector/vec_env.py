"""Stable-Baselines3's `VecEnv` and SuperSuit's vector environments, with Gymnasium's interface.

Both reset a finished copy in the same step, give a list of infos, and put an episode's last
observation there. Neither package is imported.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import Env, spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from ppo.errors import InputError, notice_once
from ppo.interfaces import Action, Info, Observation, UserCode
from ppo.vector.batched import own_metadata
from ppo.vector.making.old_gym import Step, own_space
from ppo.vector.making.simulators import is_vec_env
from ppo.vector.masks import MASK_KEYS, MASK_METHOD

LAST, CUT = "terminal_observation", "TimeLimit.truncated"


def as_gymnasiums(envs: UserCode) -> VectorEnv:
    if is_vec_env(envs):
        return FromVecEnv(envs)
    is_usual = isinstance(envs, VectorEnv) and hasattr(envs, "single_observation_space")
    return envs if is_usual else FromLists(envs)


class FromLists(VectorEnv):
    """One whose steps have five values, as SuperSuit's. Closing it leaves the source open."""

    def __init__(self, source: UserCode) -> None:
        self.source, self.num_envs = source, int(source.num_envs)
        for name in ("observation_space", "action_space"):
            single = f"single_{name}"
            space = own_space(getattr(source, single if hasattr(source, single) else name), name)
            setattr(self, single, space)
        self.render_mode = getattr(source, "render_mode", None)
        self.metadata = own_metadata(getattr(source, "metadata", None))
        # A VecEnv hands on the metadata of its first copy, which says nothing of this.
        if is_vec_env(source) or "autoreset_mode" not in self.metadata:
            self.metadata["autoreset_mode"] = AutoresetMode.SAME_STEP

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Any]:
        obs, infos = self.source.reset(seed=seed)
        return obs, _first_infos(self.source, infos)

    def step(self, actions: Action) -> Step:
        obs, rewards, terminated, truncated, infos = self.source.step(actions)
        if not isinstance(infos, dict):
            # SuperSuit has put the next episode's first info over the last one.
            infos = _with_endings(infos, np.logical_or(terminated, truncated), infos)
        return obs, rewards, terminated, truncated, infos

    def render(self) -> Any:
        return [self.source.render()]

    def call(self, name: str, *args: object, **kwargs: object) -> list[Any]:
        """One result, since the copies are out of reach."""
        found = getattr(self.source, name)
        return [found(*args, **kwargs) if callable(found) else found]


class FromVecEnv(FromLists):
    def __init__(self, source: UserCode) -> None:
        super().__init__(source)
        layers = [source]
        while "venv" in vars(layers[-1]):
            layers.append(layers[-1].venv)
        envs = vars(layers[-1]).get("envs", [])  # a DummyVecEnv's
        self.envs = [env for env in envs if isinstance(env, Env)] if isinstance(envs, list) else []
        self.remotes = vars(layers[-1]).get("remotes", [])  # a SubprocVecEnv's
        self._inmost = layers[-1]
        # (holder, attribute, value) while it is reset or stepped, and then as its owner had them
        self._changes: list[tuple[object, str, object]] = []
        # SuperSuit's VecEnv is a wrapper around one of its own vector environments.
        self._is_bridged = isinstance(layers[-1], VectorEnv)
        # The other layers' `reset_infos` stay empty.
        self._resets = layers[-2 if self._is_bridged else -1]
        if self._is_bridged:
            self._changes.append((layers[-2], "venv", _Bridge(layers[-1])))
        for layer in layers:
            flags = [name for name in ("norm_obs", "norm_reward") if vars(layer).get(name)]
            self._changes += [(layer, name, False) for name in flags]
            if flags:
                notice_once(
                    f"note: {type(layer).__name__} is bypassed, and predict() takes observations "
                    "as they are before it. The stock policy standardizes them and the returns, "
                    "and saves the statistics; one of your own can use ppo.nn for that."
                )
        self._mask_layer = next((x for x in layers if MASK_METHOD in dir(x)), None)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Any]:
        with self._changed():
            try:
                if seed is not None:
                    self.source.seed(seed)
            except (NotImplementedError, AttributeError):
                notice_once(
                    "note: this VecEnv takes no seed, so its episodes are the same each time only "
                    "if it is seeded as it is made."
                )
            obs = self.source.reset()
        self._copies_give_masks = self.has(MASK_METHOD)  # a property may need a reset first
        firsts = [dict(info or {}) for info in self._reset_infos([{}] * self.num_envs)]
        return obs, self._with_masks(firsts)

    def step(self, actions: Action) -> Step:
        space = self.single_action_space
        if isinstance(space, spaces.Dict | spaces.Tuple) and not self._is_bridged:
            actions = list(iterate(batch_space(space, self.num_envs), actions))  # one for each copy
        with self._changed():
            result = self.source.step(actions)
        if len(result) != 4:
            raise InputError(f"{len(result)} values, not (observations, rewards, dones, infos),")
        obs, rewards, dones, infos = result
        dones = np.asarray(dones, bool).reshape(-1)
        cut = dones & np.array([bool(info and info.get(CUT)) for info in infos])
        firsts = infos if self._is_bridged else self._reset_infos(infos)
        infos = self._with_masks(_with_endings(infos, dones, firsts))
        return obs, rewards, dones & ~cut, cut, infos

    def render(self) -> Any:
        return [self._inmost.render()] if self._is_bridged else self.source.get_images()

    def has(self, name: str) -> bool:
        """Whether the copies have an attribute. To get a missing one would end their processes."""
        try:
            if hasattr(self.source, "has_attr"):
                return bool(self.source.has_attr(name))
            return not self.remotes and bool(self.source.get_attr(name))
        except Exception:  # many leave these methods as stubs
            return False

    def call(self, name: str, *args: object, **kwargs: object) -> list[Any]:
        if name == "has_wrapper_attr":
            return [self.has(str(args[0]))]
        self._require(name)
        return self.source.env_method(name, *args, **kwargs)

    def get_attr(self, name: str) -> list[Any]:
        self._require(name)
        return self.source.get_attr(name)

    def set_attr(self, name: str, values: Sequence[object]) -> None:
        # Its own `set_attr` would set that of a copy's outermost wrapper, such as Monitor.
        reaches_inside = bool(self.envs or self.remotes) and self.has("set_wrapper_attr")
        for i, value in enumerate(values):
            if reaches_inside:
                self.source.env_method("set_wrapper_attr", name, value, indices=[i])
            else:
                self.source.set_attr(name, value, [i])

    def _require(self, name: str) -> None:
        if self.remotes and not self.has(name):
            raise AttributeError(f"the copies have no attribute {name!r}")

    def _reset_infos(self, otherwise: Sequence[Info]) -> Sequence[Info]:
        return vars(self._resets).get("reset_infos") or otherwise

    def _with_masks(self, infos: list[Info]) -> list[Info]:
        if self._mask_layer is not None:
            masks = _value_of(getattr(self._mask_layer, MASK_METHOD))
        else:
            masks = self._ask_for_masks() if self._copies_give_masks else None
        for info, mask in zip(infos, () if masks is None else masks, strict=False):
            if mask is not None:
                info[MASK_KEYS[0]] = mask
        return infos

    def _ask_for_masks(self) -> Any:
        if not self.envs:
            with contextlib.suppress(NotImplementedError):
                return self.source.env_method(MASK_METHOD)
        return map(_value_of, self.source.get_attr(MASK_METHOD) or ())

    @contextlib.contextmanager
    def _changed(self) -> Iterator[None]:
        before = [(holder, name, getattr(holder, name)) for holder, name, _ in self._changes]
        try:
            for change in self._changes:
                setattr(*change)
            yield
        finally:
            for change in before:
                setattr(*change)


class _Bridge:
    """Goes beneath SuperSuit's `VecEnv`, which takes no seed and calls a time limit a true end."""

    def __init__(self, envs: UserCode) -> None:
        self._envs, self.step_async = envs, envs.step_async
        self._seed: int | None = None

    def seed(self, seed: int) -> None:
        self._seed = seed

    def reset(self) -> tuple[Observation, list[Info]]:
        seed, self._seed = self._seed, None
        obs, infos = self._envs.reset(seed=seed)
        return obs, _first_infos(self._envs, infos)

    def step_wait(self) -> Step:
        obs, rewards, terminated, truncated, infos = self._envs.step_wait()
        flags = zip(infos, terminated, truncated, strict=True)
        infos = [info | {CUT: cut and not ended} for info, ended, cut in flags]
        return obs, rewards, terminated, truncated, infos


def _value_of(attribute: UserCode) -> Any:
    return attribute() if callable(attribute) else attribute


def _first_infos(envs: UserCode, infos: Any) -> Any:
    """With `num_cpus`, SuperSuit's `reset` gives each process's pairs of an index and an info."""
    if not (hasattr(envs, "idx_starts") and infos and isinstance(infos[0], list)):
        return infos
    parts = zip(envs.idx_starts, infos, strict=False)
    found = {first + i: info for first, pairs in parts for i, info in pairs}
    return [found.get(i, {}) for i in range(envs.num_envs)]


def _with_endings(infos: Sequence[Info], dones: np.ndarray, firsts: Sequence[Info]) -> list[Info]:
    """In Gymnasium's same-step form. A last observation that is unknown is None."""
    each = [_plain(info) for info in infos]
    for i in np.flatnonzero(dones).tolist():
        last = infos[i] or {}
        ending = {"final_obs": last.get(LAST, last.get("final_obs")), "final_info": each[i]}
        each[i] = _plain(firsts[i]) | ending
    return each


def _plain(info: Info | None) -> Info:
    return {key: value for key, value in (info or {}).items() if key not in (LAST, CUT)}
