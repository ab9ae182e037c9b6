"""What follows a hidden layer's product: LayerNorm, if asked for, and the activation."""

import numpy as np

from ppo.engines.compiled.kernels.jit import Array, F, kernel
from ppo.engines.compiled.kernels.table import ELU, NORM_EPSILON, RELU, SILU, TANH

# A minimax fit of tanh(x) / x by a ratio of polynomials in x squared, up to TANH_LIMIT.
TANH_LIMIT = 7.9
P1, P2, P3, P4 = 1.34498574e-01, 3.57808079e-03, 2.20080047e-05, 1.54060934e-08
Q1, Q2, Q3, Q4 = 4.67831858e-01, 2.61887835e-02, 3.42215104e-04, 8.59000726e-07


@kernel()
def tanh(x: np.float32) -> np.float32:
    """Within 1e-6 of tanh. Unlike libm's, a clamped ratio of polynomials vectorizes."""
    x = F(TANH_LIMIT) if x > F(TANH_LIMIT) else x  # comparisons, so that NaN passes through
    x = F(-TANH_LIMIT) if x < F(-TANH_LIMIT) else x
    s = x * x
    above = (((F(P4) * s + F(P3)) * s + F(P2)) * s + F(P1)) * s + F(1)
    below = (((F(Q4) * s + F(Q3)) * s + F(Q2)) * s + F(Q1)) * s + F(1)
    return x * above / below


@kernel()
def activate(kind: int, y: Array, count: int) -> None:
    """In place. SiLU's slopes go after its outputs, from which they couldn't be told."""
    if kind == TANH:
        for i in range(count):
            y[i] = tanh(y[i])
    elif kind == RELU:
        for i in range(count):
            y[i] = F(0) if y[i] < F(0) else y[i]
    elif kind == ELU:
        for i in range(count):
            t = tanh(F(0.5) * y[i])  # exp(x) - 1 = 2t / (1 - t)
            y[i] = F(2) * t / (F(1) - t) if y[i] < F(0) else y[i]
    elif kind == SILU:
        slopes = y[count:]
        for i in range(count):
            x, sigmoid = y[i], F(0.5) + F(0.5) * tanh(F(0.5) * y[i])
            # Past its limit, tanh's small error would be multiplied by a large x.
            sigmoid = F(x > F(0)) if abs(x) > F(2 * TANH_LIMIT) else sigmoid
            y[i], slopes[i] = x * sigmoid, sigmoid * (F(1) + x * (F(1) - sigmoid))


@kernel()
def activate_backward(kind: int, y: Array, deltas: Array, count: int) -> None:
    if kind == TANH:
        for i in range(count):
            deltas[i] *= F(1) - y[i] * y[i]
    elif kind == RELU:
        for i in range(count):
            deltas[i] = F(0) if y[i] <= F(0) else deltas[i]
    elif kind == ELU:
        for i in range(count):
            deltas[i] *= y[i] + F(1) if y[i] < F(0) else F(1)
    elif kind == SILU:
        slopes = y[count:]
        for i in range(count):
            deltas[i] *= slopes[i]


@kernel("reassoc")
def layer_norm(y: Array, affine: Array, kept: Array) -> None:
    """In place. `affine` is (gains, biases). `kept` gets each standardized row and its 1 / std."""
    rows, width = y.shape
    for r in range(rows):
        total, squares = F(0), F(0)
        for j in range(width):
            total += y[r, j]
        for j in range(width):
            kept[r, j] = y[r, j] - total / F(width)
        for j in range(width):
            squares += kept[r, j] * kept[r, j]
        kept[r, width] = inverse = F(1) / np.sqrt(squares / F(width) + F(NORM_EPSILON))
        for j in range(width):
            kept[r, j] *= inverse
            y[r, j] = kept[r, j] * affine[0, j] + affine[1, j]


@kernel("reassoc")
def layer_norm_backward(deltas: Array, affine: Array, kept: Array, affine_grads: Array) -> None:
    rows, width = deltas.shape
    for r in range(rows):
        total, along = F(0), F(0)
        for j in range(width):
            affine_grads[0, j] += deltas[r, j] * kept[r, j]
            affine_grads[1, j] += deltas[r, j]
        for j in range(width):
            total += deltas[r, j] * affine[0, j]
            along += deltas[r, j] * affine[0, j] * kept[r, j]
        total, along, inverse = total / F(width), along / F(width), kept[r, width]
        for j in range(width):
            deltas[r, j] = (deltas[r, j] * affine[0, j] - total - kept[r, j] * along) * inverse
