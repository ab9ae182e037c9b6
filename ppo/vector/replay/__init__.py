"""Bringing back the episodes in progress when a run resumes."""
