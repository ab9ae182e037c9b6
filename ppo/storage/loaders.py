"""Checkpoints of things that are built on this layer, such as learned models, plug in here."""

from collections.abc import Callable

from ppo.interfaces import State

# By the key that marks such a checkpoint: a function of its content, and of whether it is trusted.
LOADERS: dict[str, Callable[[State, bool], object]] = {}
