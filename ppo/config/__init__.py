"""Every setting once, and the presets."""
