"""A multilayer perceptron's forward and backward passes. `table.py` describes the layout."""

import numpy as np

from ppo.accel.numba.kernels.jit import Array, F, inlined, kernel
from ppo.accel.numba.kernels.products import multiply
from ppo.accel.numba.kernels.table import (
    ACTION_HEAD,
    ELU,
    INPUTS,
    KIND,
    NORM_EPSILON,
    NORMED,
    OUTPUTS,
    PICK,
    PICKS,
    READS,
    RELU,
    SILU,
    TANH,
    VALUE_HEAD,
    WEIGHTS,
    WRITES,
)

# Rows that pass through the network together. Their activations stay in the processor's cache.
CHUNK = 64
# A layer of so few outputs, such as a head, would leave a product's vectors mostly empty. So they
# run along its inputs, with the weights transposed at the end of the buffer of activations.
FEW_OUTPUTS = 4
# A minimax fit of tanh(x) / x by a ratio of polynomials in x squared, up to TANH_LIMIT.
TANH_LIMIT = 7.9
P1, P2, P3, P4 = 1.34498574e-01, 3.57808079e-03, 2.20080047e-05, 1.54060934e-08
Q1, Q2, Q3, Q4 = 4.67831858e-01, 2.61887835e-02, 3.42215104e-04, 8.59000726e-07


def activations_size(layers: Array) -> int:
    """For a chunk, a row of the action head's outputs after it, and a transposed layer."""
    transposed = FEW_OUTPUTS * layers[:, INPUTS].max()
    return int(CHUNK * (layers[VALUE_HEAD, WRITES] + 1) + layers[ACTION_HEAD, OUTPUTS] + transposed)


@inlined
def block(buffer: Array, start: int, rows: int, width: int) -> Array:
    return buffer[start : start + rows * width].reshape(rows, width)


@inlined
def outputs_of(layers: Array, layer: int, activations: Array, rows: int) -> Array:
    return block(activations, layers[layer, WRITES] * rows, rows, layers[layer, OUTPUTS])


@inlined
def log_stds_in(params: Array, layers: Array) -> Array:
    return params[layers[VALUE_HEAD, WEIGHTS] + layers[VALUE_HEAD, INPUTS] + 1 :]


@inlined
def affine_in(params: Array, layers: Array, layer: int) -> Array:
    outputs = layers[layer, OUTPUTS]
    return block(params, layers[layer, WEIGHTS] + (layers[layer, INPUTS] + 1) * outputs, 2, outputs)


@inlined
def kept_by_norm(layers: Array, layer: int, activations: Array, rows: int) -> Array:
    outputs = layers[layer, OUTPUTS]
    return block(activations, (layers[layer, WRITES] + 2 * outputs) * rows, rows, outputs + 1)


@kernel(is_inner=True)
def forward(params: Array, layers: Array, activations: Array, rows: int) -> None:
    """A batch whose features are in place."""
    for layer in range(len(layers)):
        inputs, outputs = layers[layer, INPUTS], layers[layer, OUTPUTS]
        x = block(activations, layers[layer, READS] * rows, rows, inputs)
        y = outputs_of(layers, layer, activations, rows)
        if layers[layer, KIND] == PICK:
            for r in range(rows):
                for j in range(outputs):
                    y[r, j] = x[r, layers[layer, PICKS + j]]
        elif outputs:
            weights = block(params, layers[layer, WEIGHTS], inputs + 1, outputs)
            if outputs <= FEW_OUTPUTS:
                dot_each(y, x, weights, activations[len(activations) - inputs :])
            else:
                multiply(y, weights[-1:], x, weights[:-1])
            if layers[layer, NORMED]:
                kept = kept_by_norm(layers, layer, activations, rows)
                layer_norm(y, affine_in(params, layers, layer), kept)
            activate(layers[layer, KIND], activations[layers[layer, WRITES] * rows :], y.size)


@kernel("reassoc", is_inner=True)
def dot_each(y: Array, x: Array, weights: Array, column: Array) -> None:
    """The last row of `weights` is the bias."""
    for j in range(y.shape[1]):
        for i in range(len(column)):
            column[i] = weights[i, j]
        for r in range(len(y)):
            total = F(0)
            for i in range(len(column)):
                total += x[r, i] * column[i]
            y[r, j] = total + weights[-1, j]


@inlined
def clear(grads: Array, layers: Array) -> None:
    """Zeros for the weights of the layers that have outputs. The log stds go with their head."""
    for layer in range(len(layers)):
        if layers[layer, KIND] != PICK:
            rows = layers[layer, INPUTS] + 1 + 2 * layers[layer, NORMED]
            own = grads[layers[layer, WEIGHTS] :]
            for i in range(rows * layers[layer, OUTPUTS]):
                own[i] = 0
    log_stds = log_stds_in(grads, layers)
    for i in range(len(log_stds) if layers[ACTION_HEAD, OUTPUTS] else 0):
        log_stds[i] = 0


@inlined
def transpose(params: Array, layers: Array, transposed: Array) -> None:
    """The weights that `backward` needs, as (outputs, inputs)."""
    for layer in range(len(layers)):
        if layers[layer, READS]:
            start, inputs = layers[layer, WEIGHTS], layers[layer, INPUTS]
            outputs = layers[layer, OUTPUTS]
            source = block(params, start, inputs, outputs)
            target = block(transposed, start, outputs, inputs)
            for top in range(0, inputs, 16):  # a cache line at a time
                strip = source[top : top + 16]
                for j in range(outputs):
                    line = target[j, top:]
                    for i in range(len(strip)):
                        line[i] = strip[i, j]


@kernel(is_inner=True)
def backward(
    params: Array, transposed: Array, layers: Array, activations: Array, deltas: Array,
    grads: Array, rows: int,
) -> None:  # fmt: skip
    """From the heads' deltas, add to each layer's gradient. `deltas` is laid out as `activations`.

    `transposed` is laid out as the weights, and has zeros after that, as many as any layer is wide.
    """
    zeros = transposed[len(grads) :]
    is_shared = layers[ACTION_HEAD, READS] == layers[VALUE_HEAD, READS]
    for layer in range(len(layers) - 1, -1, -1):
        if layers[layer, KIND] == PICK or not layers[layer, OUTPUTS]:
            continue
        start, reads = layers[layer, WEIGHTS], layers[layer, READS] * rows
        inputs, outputs = layers[layer, INPUTS], layers[layer, OUTPUTS]
        x, delta = block(activations, reads, rows, inputs), outputs_of(layers, layer, deltas, rows)
        writes = layers[layer, WRITES] * rows
        activate_backward(layers[layer, KIND], activations[writes:], deltas[writes:], delta.size)
        if layers[layer, NORMED]:
            affine, kept = (
                affine_in(params, layers, layer),
                kept_by_norm(layers, layer, activations, rows),
            )
            layer_norm_backward(delta, affine, kept, affine_in(grads, layers, layer))
        weight_grads = block(grads, start, inputs, outputs)
        bias_grads = grads[start + inputs * outputs :]
        if outputs <= FEW_OUTPUTS:
            turned = block(activations, len(activations) - outputs * inputs, outputs, inputs)
            multiply(turned, block(zeros, 0, 1, inputs), delta.T, x)
            for j in range(outputs):
                for i in range(inputs):
                    weight_grads[i, j] += turned[j, i]
        else:
            multiply(weight_grads, weight_grads, x.T, delta)
        for r in range(rows):
            for j in range(outputs):
                bias_grads[j] += delta[r, j]
        if reads == 0:
            continue
        # A shared trunk hears from the value head first, and then adds the action head's part.
        below = block(deltas, reads, rows, inputs)
        heard = below if is_shared and layer == len(layers) - 2 else block(zeros, 0, 1, inputs)
        multiply(below, heard, delta, block(transposed, start, outputs, inputs))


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


@kernel("reassoc", is_inner=True)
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


@kernel("reassoc", is_inner=True)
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
