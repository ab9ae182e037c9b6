"""Stable-Baselines3's saved models, read without that library and without running their code."""
