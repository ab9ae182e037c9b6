"""PPO for Gymnasium environments as they are. Names load lazily, so workers never import torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ppo.advantages import compute_gae
    from ppo.checkpoint import load, save
    from ppo.errors import InputError, RunError
    from ppo.evaluation import Evaluation, evaluate
    from ppo.exporting import export
    from ppo.learner import PPO
    from ppo.minibatch import random_sample
    from ppo.policy.actor_critic import ActorCritic
    from ppo.report.plotting import plot
    from ppo.rollout import Rollout, collect_trajectories
    from ppo.runs.run import Run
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
    "PPO": "learner",
    "ActorCritic": "policy.actor_critic",
    "Evaluation": "evaluation",
    "InputError": "errors",
    "ProcessVectorEnv": "vector.process_env",
    "Rollout": "rollout",
    "Run": "runs.run",
    "RunError": "errors",
    "RunSet": "studies.results",
    "collect_trajectories": "rollout",
    "compute_gae": "advantages",
    "evaluate": "evaluation",
    "export": "exporting",
    "load": "checkpoint",
    "parallelEnv": "vector.parallel",
    "plot": "report.plotting",
    "random_sample": "minibatch",
    "save": "checkpoint",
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
