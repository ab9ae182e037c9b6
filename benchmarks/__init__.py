"""Measurements too slow or too noisy for tests. Run them from the project's root, with -m."""
