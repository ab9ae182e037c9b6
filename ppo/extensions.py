"""The one place where the core reaches what is built on it. Each part loads only when asked for."""

import importlib
from typing import Any

from ppo.config.settings import Config

WORLD_METHODS = {"plan": "Planning", "model-based": "ModelBased", "offline": "Offline"}


def _find(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"ppo.{module}"), name)


def method_for(config: Config) -> Any:
    """The `Method` of a run with these settings."""
    if config.method:
        return _find("world.methods", WORLD_METHODS[config.method])()
    if config.pretrain:
        return _find("episodes.cloning", "Pretraining")()
    return _find("runs.method", "Method")()


def build_model_or_planner(content: dict[str, Any], trust: bool) -> Any:
    return _find("world.storage", "build_saved")(content, trust)


def train_seeds(*args: Any, **kwargs: Any) -> Any:
    return _find("studies.seeds", "train_seeds")(*args, **kwargs)
