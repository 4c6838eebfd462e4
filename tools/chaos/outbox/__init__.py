"""The run that holds the outbox to its promise: one job for each committed call, and no other."""
