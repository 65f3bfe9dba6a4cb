"""Run folders: what is in one, how its parts are named, and whether they are sound."""
