"""The model: loading it, knowing where it came from, and running it as a policy."""
