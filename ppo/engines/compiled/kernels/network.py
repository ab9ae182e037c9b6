"""A multilayer perceptron's forward and backward passes.

A network is one float32 vector and a table of layers. Each layer is its (inputs, outputs) weights
and then its bias; the last two are the action and value heads, and the log stds follow them.
Activations lie in one buffer, as (rows, width) blocks: the features, and then each layer's outputs.
"""

import numpy as np

from ppo.engines.compiled.kernels.jit import Array, F, kernel, view
from ppo.engines.compiled.kernels.products import multiply

# The columns of the layer table. READS and WRITES are a block's offset, divided by the rows.
WEIGHTS, INPUTS, OUTPUTS, READS, WRITES = range(5)
ACTION_HEAD, VALUE_HEAD = -2, -1  # their rows in it
# Rows that pass through the network together. Their activations stay in the processor's cache.
CHUNK = 64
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


@view
def block(buffer: Array, start: int, rows: int, width: int) -> Array:
    return buffer[start : start + rows * width].reshape(rows, width)


@view
def outputs_of(layers: Array, layer: int, activations: Array, rows: int) -> Array:
    return block(activations, layers[layer, WRITES] * rows, rows, layers[layer, OUTPUTS])


@view
def log_stds_in(params: Array, layers: Array) -> Array:
    return params[layers[VALUE_HEAD, WEIGHTS] + layers[VALUE_HEAD, INPUTS] + 1 :]


@kernel()
def forward(params: Array, layers: Array, activations: Array, rows: int) -> None:
    """A batch whose features are in place."""
    for layer in range(len(layers)):
        inputs, outputs = layers[layer, INPUTS], layers[layer, OUTPUTS]
        weights = block(params, layers[layer, WEIGHTS], inputs + 1, outputs)
        x = block(activations, layers[layer, READS] * rows, rows, inputs)
        multiply(outputs_of(layers, layer, activations, rows), weights[-1:], x, weights[:-1])
        if layer < len(layers) - 2:
            y = activations[layers[layer, WRITES] * rows :]
            for i in range(rows * outputs):
                y[i] = tanh(y[i])


@kernel()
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


@kernel()
def backward(
    transposed: Array, layers: Array, activations: Array, deltas: Array, grads: Array, rows: int
) -> None:
    """From the heads' deltas, add to each layer's gradient. `deltas` is laid out as `activations`.

    `transposed` is laid out as the weights, and has zeros after that, as many as any layer is wide.
    """
    zeros = transposed[len(grads) :]
    is_shared = layers[ACTION_HEAD, READS] == layers[VALUE_HEAD, READS]
    for layer in range(len(layers) - 1, -1, -1):
        start, reads = layers[layer, WEIGHTS], layers[layer, READS] * rows
        inputs, outputs = layers[layer, INPUTS], layers[layer, OUTPUTS]
        x, delta = activations[reads:], outputs_of(layers, layer, deltas, rows)
        weight_grads = block(grads, start, inputs, outputs)
        bias_grads = grads[start + inputs * outputs :]
        multiply(weight_grads, weight_grads, block(x, 0, rows, inputs).T, delta)
        for r in range(rows):
            for j in range(outputs):
                bias_grads[j] += delta[r, j]
        if reads == 0:
            continue
        # A shared trunk hears from the value head first, and then adds the action head's part.
        below = block(deltas, reads, rows, inputs)
        heard = below if is_shared and layer == len(layers) - 2 else block(zeros, 0, 1, inputs)
        multiply(below, heard, delta, block(transposed, start, outputs, inputs))
        if not (is_shared and layer == len(layers) - 1):
            flat = deltas[reads:]
            for i in range(rows * inputs):
                flat[i] *= F(1) - x[i] * x[i]
