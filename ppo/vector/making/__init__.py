"""From a name to an environment."""
