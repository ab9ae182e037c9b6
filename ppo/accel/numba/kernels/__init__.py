"""The compiled engine's arithmetic, in numba and free of torch.

Kernels use plain loops, which compile far quicker than array expressions, and allocate nothing.
"""
