"""NumPy or CuPy arrays, tiles of them, and the few device-specific kernels."""
