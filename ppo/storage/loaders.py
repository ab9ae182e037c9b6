"""Checkpoints of things that are built on this layer, such as learned models, plug in here."""

from collections.abc import Callable
from pathlib import Path

from ppo.interfaces import State

# By the key that marks such a checkpoint: a function of its content, and of whether it is trusted.
LOADERS: dict[str, Callable[[State, bool], object]] = {}
# By the suffix of another tool's file: a function that gives its policy as a checkpoint's content.
CONVERTERS: dict[str, Callable[[Path], State]] = {}
# Names of the trainer's own classes that a checkpoint may have, and that need no trust.
OWN_CODE: set[str] = set()
