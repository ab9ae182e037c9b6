"""Features that the core knows nothing of. Each could be deleted alone."""
