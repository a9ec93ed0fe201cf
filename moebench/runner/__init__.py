"""The loop that measures cases, and the state of a run. It is handed its stopping rules."""
