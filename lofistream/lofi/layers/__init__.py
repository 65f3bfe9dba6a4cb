"""One layer: its filter, whitening and lift. `task` fits a `layer`."""
