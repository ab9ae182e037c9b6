"""Playing a policy: for scores, recordings, windows and videos."""
