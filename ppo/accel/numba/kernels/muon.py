"""The step that `engines/muon.py` takes for a weight matrix."""

import math

from ppo.accel.numba.kernels.jit import Array, F, kernel
from ppo.accel.numba.kernels.network import block
from ppo.accel.numba.kernels.products import multiply
from ppo.config.constants import (
    ADAM_BETA1,
    MUON_DECAY,
    MUON_STEP_SIZE,
    MUON_STRIP,
    NEWTON_SCHULZ,
    NEWTON_SCHULZ_STEPS,
    SMALLEST_NORM,
)

SPARE_ROWS = 5  # each as long as the largest matrix. The last stays zero.
A, B, C = NEWTON_SCHULZ


@kernel(is_inner=True)
def muon(
    params: Array, grads: Array, momentum: Array, matrices: Array, lr: float, spare: Array
) -> None:
    """`matrices` has the (offset, rows, columns) of each. `adam` has clipped `grads`."""
    for k in range(len(matrices)):
        start, rows, columns = matrices[k, 0], matrices[k, 1], matrices[k, 2]
        weights = block(params, start, rows, columns)
        g, m = block(grads, start, rows, columns), block(momentum, start, rows, columns)
        for left in range(0, min(rows, columns), MUON_STRIP):
            strip = slice(left, left + MUON_STRIP)
            if rows >= columns:
                step(weights[:, strip], g[:, strip], m[:, strip], lr, spare)
            else:
                step(weights.T[:, strip], g.T[:, strip], m.T[:, strip], lr, spare)


@kernel(is_inner=True)
def step(weights: Array, g: Array, m: Array, lr: float, spare: Array) -> None:
    height, width = weights.shape
    direction = block(spare[0], 0, height, width)
    for i in range(height):
        for j in range(width):
            direction[i, j] = F(1 - ADAM_BETA1) * g[i, j] + F(ADAM_BETA1) * m[i, j]
    orthogonalize(direction, spare)
    size, kept = F(lr * MUON_STEP_SIZE * math.sqrt(height)), F(1 - lr * MUON_DECAY)
    for i in range(height):
        for j in range(width):
            weights[i, j] = kept * weights[i, j] - size * direction[i, j]


@kernel("reassoc", is_inner=True)
def orthogonalize(x: Array, spare: Array) -> None:
    """In place. `x` has no more columns than rows, and lies in the first row of `spare`."""
    height, width = x.shape
    flat, next_flat, squares = spare[0], spare[1], F(0)
    for i in range(x.size):
        squares += flat[i] * flat[i]
    shrink = F(1 / (math.sqrt(squares) + SMALLEST_NORM))
    for i in range(x.size):
        scaled = flat[i] * shrink
        flat[i] = F(0) if abs(scaled) < F(1e-9) else scaled  # its powers would be denormal
    gram, factor = block(spare[2], 0, width, width), block(spare[3], 0, width, width)
    zeros = block(spare[4], 0, 1, width)
    for _ in range(NEWTON_SCHULZ_STEPS):
        multiply(gram, zeros, x.T, x)
        multiply(factor, zeros, gram, gram)
        for i in range(width):
            for j in range(width):
                factor[i, j] = F(B) * gram[i, j] + F(C) * factor[i, j]
            factor[i, i] += F(A)
        multiply(block(next_flat, 0, height, width), zeros, x, factor)
        for i in range(x.size):
            flat[i] = next_flat[i]
