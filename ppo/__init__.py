"""PPO for Gymnasium environments as they are. Names load lazily, so workers never import torch."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ppo.interfaces import State
from ppo.storage.loaders import CONVERTERS, LOADERS, OWN_CODE

if TYPE_CHECKING:
    from ppo.algorithm.gae import compute_gae as compute_gae
    from ppo.algorithm.minibatch import random_sample as random_sample
    from ppo.algorithm.ppo import PPO as PPO
    from ppo.algorithm.rollout import Rollout as Rollout
    from ppo.algorithm.rollout import collect_trajectories as collect_trajectories
    from ppo.api import train as train
    from ppo.engines.base import Batch as Batch
    from ppo.errors import InputError as InputError
    from ppo.errors import RunError as RunError
    from ppo.evaluation.scores import Evaluation as Evaluation
    from ppo.evaluation.scores import evaluate as evaluate
    from ppo.extras.onnx.export import export as export
    from ppo.extras.sb3.convert import from_sb3 as from_sb3
    from ppo.nn.actor_critic import ActorCritic as ActorCritic
    from ppo.report.comparison import Comparison as Comparison
    from ppo.report.plotting import plot as plot
    from ppo.runs.callbacks import Callback as Callback
    from ppo.runs.run import Run as Run
    from ppo.storage.checkpoint import load as load
    from ppo.storage.checkpoint import save as save
    from ppo.studies.comparing import compare as compare
    from ppo.studies.seeds import RunSet as RunSet
    from ppo.studies.tuning import tune as tune
    from ppo.vector.parallel import parallelEnv as parallelEnv
    from ppo.vector.process_env import ProcessVectorEnv as ProcessVectorEnv

__version__ = "0.1.0"

_HOMES = {
    "PPO": "algorithm.ppo",
    "ActorCritic": "nn.actor_critic",
    "Batch": "engines.base",
    "Callback": "runs.callbacks",
    "Comparison": "report.comparison",
    "Evaluation": "evaluation.scores",
    "InputError": "errors",
    "ProcessVectorEnv": "vector.process_env",
    "Rollout": "algorithm.rollout",
    "Run": "runs.run",
    "RunError": "errors",
    "RunSet": "studies.seeds",
    "collect_trajectories": "algorithm.rollout",
    "compare": "studies.comparing",
    "compute_gae": "algorithm.gae",
    "evaluate": "evaluation.scores",
    "export": "extras.onnx.export",
    "from_sb3": "extras.sb3.convert",
    "load": "storage.checkpoint",
    "parallelEnv": "vector.parallel",
    "plot": "report.plotting",
    "random_sample": "algorithm.minibatch",
    "save": "storage.checkpoint",
    "train": "api",
    "tune": "studies.tuning",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "nn":
        return importlib.import_module("ppo.nn")
    if name not in _HOMES:
        raise AttributeError(f"module 'ppo' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"ppo.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)


def _load_learned_model(content: State, trust: bool) -> object:
    from ppo.world.planner import build_saved

    return build_saved(content, trust)


def _read_sb3_zip(path: Path) -> State:
    from ppo.extras.sb3.convert import read_zip

    return read_zip(path)


LOADERS["ensemble"] = _load_learned_model
CONVERTERS[".zip"] = _read_sb3_zip
OWN_CODE.add("ppo.extras.sb3.encoder:Extractor")
