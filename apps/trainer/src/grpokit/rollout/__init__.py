"""The sampling stage: from prompts to groups of completions."""
