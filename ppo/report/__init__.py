"""What a run shows: progress, metrics, curves, windows and videos."""
