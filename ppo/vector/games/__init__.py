"""Rollouts from copies of a game of many agents, in the form that PPO learns from."""
