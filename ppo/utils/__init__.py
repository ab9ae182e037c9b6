"""Files, processes, imports and other things that are not particular to PPO."""
