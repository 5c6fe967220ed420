"""Several processes: their barriers, their shares of the work, and replicated or sharded weights."""
