"""Many runs for one result: sets of seeds, and tuning."""
