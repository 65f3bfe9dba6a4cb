"""Feature maps: pure array code from tile to tile."""
