"""What surrounds the training loop: settings, the run's folder, saving and signals."""
