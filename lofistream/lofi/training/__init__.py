"""Gradient descent, from a fitted model or on its twins. `task` is the way in."""
