"""Two-layer networks on multi-index data: random features, a giant step, and SGD."""
