"""PPO for Gymnasium environments as they are. Names load lazily, so workers never import torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ppo.algorithm.advantages import compute_gae
    from ppo.algorithm.minibatch import random_sample
    from ppo.algorithm.ppo import PPO
    from ppo.algorithm.rollout import Rollout, collect_trajectories
    from ppo.errors import InputError, RunError
    from ppo.inference.evaluation import Evaluation, evaluate
    from ppo.interop.onnx_export import export
    from ppo.networks.actor_critic import ActorCritic
    from ppo.report.plotting import plot
    from ppo.runs.run import Run
    from ppo.storage.checkpoint import load, save
    from ppo.studies.results import RunSet
    from ppo.studies.tuning import tune
    from ppo.training import train
    from ppo.vector.parallel import parallelEnv
    from ppo.vector.process_env import ProcessVectorEnv

__version__ = "0.1.0"

__all__ = [
    "PPO",
    "ActorCritic",
    "Evaluation",
    "InputError",
    "ProcessVectorEnv",
    "Rollout",
    "Run",
    "RunError",
    "RunSet",
    "collect_trajectories",
    "compute_gae",
    "evaluate",
    "export",
    "load",
    "parallelEnv",
    "plot",
    "random_sample",
    "save",
    "train",
    "tune",
]

_HOMES = {
    "PPO": "algorithm.ppo",
    "ActorCritic": "networks.actor_critic",
    "Evaluation": "inference.evaluation",
    "InputError": "errors",
    "ProcessVectorEnv": "vector.process_env",
    "Rollout": "algorithm.rollout",
    "Run": "runs.run",
    "RunError": "errors",
    "RunSet": "studies.results",
    "collect_trajectories": "algorithm.rollout",
    "compute_gae": "algorithm.advantages",
    "evaluate": "inference.evaluation",
    "export": "interop.onnx_export",
    "load": "storage.checkpoint",
    "parallelEnv": "vector.parallel",
    "plot": "report.plotting",
    "random_sample": "algorithm.minibatch",
    "save": "storage.checkpoint",
    "train": "training",
    "tune": "studies.tuning",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ppo' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"ppo.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
