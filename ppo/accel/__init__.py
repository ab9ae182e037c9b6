"""Quicker ways to run a plain step. Each is checked against that step before it is trusted."""
