"""What a run shows: the console, the run log and its page, and the model card."""
