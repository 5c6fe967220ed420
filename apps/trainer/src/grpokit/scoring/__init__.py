"""The scoring stage: from groups to rewards and advantages."""
