"""A function or class of the user's, whose kind of environment shows only in what it returns."""

import inspect
import os
from collections.abc import Mapping
from functools import partial

import gymnasium as gym

from ppo.interfaces import EnvSource, Settings, UserCode
from ppo.utils.importing import game_name, split_name
from ppo.vector.making.registry import find_env
from ppo.vector.making.simulators import is_made

COUNTS = "num_envs", "n_envs"  # the parameters that take the number of copies


class Maker:
    """Its signature says what it can be given, and nothing about what it makes."""

    def __init__(self, function: UserCode, kwargs: Mapping[str, object]) -> None:
        self._kwargs = kwargs
        try:
            parameters = dict(inspect.signature(function).parameters)
        except (TypeError, ValueError):  # compiled code may have no signature
            parameters = {}
        self._open = {name: p.default for name, p in parameters.items() if name not in kwargs}
        self.count = next((name for name in COUNTS if name in self._open), None)

    @classmethod
    def of(cls, source: EnvSource, kwargs: Mapping[str, object] | None) -> "Maker | None":
        """None for an id, a list, an object, or a class of single copies."""
        if isinstance(source, str | os.PathLike):
            is_code = split_name(name := os.fspath(source))[0] and not game_name(name)
            source = find_env(source) if is_code else None
        if not callable(source) or is_made(source):
            return None
        kind = source.func if isinstance(source, partial) else source
        is_one_copy = isinstance(kind, type) and issubclass(kind, gym.Env)
        if is_one_copy and not hasattr(kind, "is_vector_env"):
            return None
        return cls(source, kwargs or {})

    def takes(self, name: str) -> bool:
        """Whether it takes a count and such a parameter, which the user's arguments leave open."""
        return bool(self.count) and name in self._open

    def offers(self, copies: int, **others: object) -> Settings:
        """The arguments that it gets beside the user's."""
        given = others | {self.count or "": copies}
        return {k: v for k, v in given.items() if v is not None and self.takes(k)}

    def needs_count(self) -> bool:
        return self._open.get(self.count or "") is inspect.Parameter.empty

    def defaults(self) -> Settings:
        """The settings that are its arguments, and so can't wait for what it makes."""
        if self.count is None:
            return {}
        copies = self._open[self.count]  # with no default the usual few, as each may be a process
        device = str(self._open.get("device", self._kwargs.get("device")))
        # Rank 0 decides for all, and plain "cuda" gives each rank its own GPU.
        is_named = device.startswith(("cpu", "cuda"))
        settings: Settings = {"device": device.removesuffix(":0")} if is_named else {}
        settings = settings or ({"device": "auto"} if self.takes("device") else {})
        return settings | ({"num_envs": copies} if isinstance(copies, int) and copies > 1 else {})
