"""The table of layers, which describes a network to the kernels. It needs no numba to be read.

A network is one float32 vector and this table. Each layer is its (inputs, outputs) weights, its
bias, and its LayerNorm's gains and biases if it has one. The last two layers are the action and
value heads, and the log stds follow them.

Activations lie in one buffer, as (rows, width) blocks: the features, and then each layer's outputs.
After those of a layer with SiLU or LayerNorm comes what the backward pass needs: a block of slopes,
and a block one wider for LayerNorm.
"""

import numpy as np

# The columns. READS and WRITES are a block's offset, divided by the rows. From PICKS on, a layer of
# the kind PICK, which has no weights, lists the inputs that it passes on.
WEIGHTS, INPUTS, OUTPUTS, READS, WRITES, KIND, NORMED, PICKS = range(8)
ACTION_HEAD, VALUE_HEAD = -2, -1  # their rows
LINEAR, TANH, RELU, ELU, SILU, PICK = range(6)
KINDS = {"tanh": TANH, "relu": RELU, "elu": ELU, "silu": SILU}
NORM_EPSILON = 1e-5


def is_apart(layers: np.ndarray) -> bool:
    """Whether the actor and the critic have no layer in common."""
    return bool(layers[ACTION_HEAD, READS] != layers[VALUE_HEAD, READS])


def feeding(layers: np.ndarray, head: int) -> np.ndarray:
    """The table with no outputs for the layers that `head` doesn't depend on."""
    rows = layers.tolist()
    wanted = rows[head][READS]
    for layer in rows[:ACTION_HEAD][::-1]:
        if layer[WRITES] == wanted:
            wanted = layer[READS]
        else:
            layer[OUTPUTS] = 0
    if is_apart(layers):
        rows[ACTION_HEAD + VALUE_HEAD - head][OUTPUTS] = 0  # the other head
    return np.array(rows)
