"""A multilayer perceptron's forward and backward passes. `table.py` describes the layout."""

from ppo.engines.compiled.kernels.activations import (
    activate,
    activate_backward,
    layer_norm,
    layer_norm_backward,
)
from ppo.engines.compiled.kernels.jit import Array, kernel, view
from ppo.engines.compiled.kernels.products import multiply
from ppo.engines.compiled.kernels.table import (
    ACTION_HEAD,
    INPUTS,
    KIND,
    NORMED,
    OUTPUTS,
    PICK,
    PICKS,
    READS,
    VALUE_HEAD,
    WEIGHTS,
    WRITES,
)

# Rows that pass through the network together. Their activations stay in the processor's cache.
CHUNK = 64


@view
def block(buffer: Array, start: int, rows: int, width: int) -> Array:
    return buffer[start : start + rows * width].reshape(rows, width)


@view
def outputs_of(layers: Array, layer: int, activations: Array, rows: int) -> Array:
    return block(activations, layers[layer, WRITES] * rows, rows, layers[layer, OUTPUTS])


@view
def log_stds_in(params: Array, layers: Array) -> Array:
    return params[layers[VALUE_HEAD, WEIGHTS] + layers[VALUE_HEAD, INPUTS] + 1 :]


@view
def affine_in(params: Array, layers: Array, layer: int) -> Array:
    outputs = layers[layer, OUTPUTS]
    return block(params, layers[layer, WEIGHTS] + (layers[layer, INPUTS] + 1) * outputs, 2, outputs)


@view
def kept_by_norm(layers: Array, layer: int, activations: Array, rows: int) -> Array:
    outputs = layers[layer, OUTPUTS]
    return block(activations, (layers[layer, WRITES] + 2 * outputs) * rows, rows, outputs + 1)


@kernel()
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
            multiply(y, weights[-1:], x, weights[:-1])
            if layers[layer, NORMED]:
                kept = kept_by_norm(layers, layer, activations, rows)
                layer_norm(y, affine_in(params, layers, layer), kept)
            activate(layers[layer, KIND], activations[layers[layer, WRITES] * rows :], y.size)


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
    params: Array, transposed: Array, layers: Array, activations: Array, deltas: Array,
    grads: Array, rows: int,
) -> None:  # fmt: skip
    """From the heads' deltas, add to each layer's gradient. `deltas` is laid out as `activations`.

    `transposed` is laid out as the weights, and has zeros after that, as many as any layer is wide.
    """
    zeros = transposed[len(grads) :]
    is_shared = layers[ACTION_HEAD, READS] == layers[VALUE_HEAD, READS]
    for layer in range(len(layers) - 1, -1, -1):
        if layers[layer, KIND] == PICK:
            continue
        start, reads = layers[layer, WEIGHTS], layers[layer, READS] * rows
        inputs, outputs = layers[layer, INPUTS], layers[layer, OUTPUTS]
        x, delta = activations[reads:], outputs_of(layers, layer, deltas, rows)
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
