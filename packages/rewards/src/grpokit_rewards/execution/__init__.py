"""Run a completion's code against tests."""
