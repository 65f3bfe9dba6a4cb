"""Backward correction of a fitted network. `task` runs its rounds."""
