"""The caller's side of a run: attempts, root cause, progress and the run record."""
