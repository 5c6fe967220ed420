"""The update stage: from scored rows to a gradient."""
