"""The versions of the program and of what it stores."""

# Raise it when a solver's state or a partial sum changes meaning: it keeps old checkpoints out.
VERSION = "0.2.0"
FORMAT = 1
