"""The pass: its plan, its graph and the runners that execute it."""
