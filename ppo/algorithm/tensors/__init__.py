"""Collecting from a simulator, whose steps stay on its device."""
