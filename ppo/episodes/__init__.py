"""Whole episodes: recording them, storing them and learning from them."""

from ppo.episodes.accumulator import TrajectoryAccumulator
from ppo.episodes.minari_io import from_minari, to_minari
from ppo.episodes.recording import record, rollout_policy
from ppo.episodes.samplers import EnvSampler, SinglePathSimulator
from ppo.episodes.storage import convert_trajs, load_episodes, save_episodes
from ppo.episodes.trajectory import Episodes, Trajectory

__all__ = [
    "EnvSampler",
    "Episodes",
    "SinglePathSimulator",
    "Trajectory",
    "TrajectoryAccumulator",
    "convert_trajs",
    "from_minari",
    "load_episodes",
    "record",
    "rollout_policy",
    "save_episodes",
    "to_minari",
]
