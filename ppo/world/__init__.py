"""Learn from few real steps: dynamics ensembles, planning, and PPO inside a learned model."""

from ppo.world.agent import MBAgent
from ppo.world.buffer import ReplayBuffer
from ppo.world.ensemble import Ensemble
from ppo.world.fitting import train_predict_model
from ppo.world.imagining import calculate_sum_of_rewards, rollout_model
from ppo.world.model_env import ModelEnv
from ppo.world.planner import MPCPolicy

__all__ = [
    "Ensemble",
    "MBAgent",
    "MPCPolicy",
    "ModelEnv",
    "ReplayBuffer",
    "calculate_sum_of_rewards",
    "rollout_model",
    "train_predict_model",
]
