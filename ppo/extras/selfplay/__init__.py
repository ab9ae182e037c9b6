"""Learning a game of two sides against past versions of the policy."""
