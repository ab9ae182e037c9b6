"""The numba engine, for multilayer perceptrons on a CPU."""
