"""The container format, checkpoints, and where runs keep them."""
