"""An LSTM's recurrence over sequences that are laid end to end, with no padding.

A row's state is its hidden units and then its cells. Its gates are in torch's order: input,
forget, candidate, output.
"""

from ppo.accel.numba.kernels.jit import Array, F, kernel
from ppo.accel.numba.kernels.network import tanh
from ppo.accel.numba.kernels.products import multiply


@kernel()
def forward(gates: Array, weights: Array, starts: Array, before: Array, after: Array) -> None:
    """Fills in the states `after` each row, and `before` those that start no sequence.

    `gates` comes with the inputs' part, and leaves activated. `weights` is (size, 4 * size).
    """
    size = len(weights)
    for r in range(len(gates)):
        old, new, row = before[r], after[r], gates[r]
        if r and not starts[r]:
            for j in range(2 * size):
                old[j] = after[r - 1, j]
        multiply(gates[r : r + 1], gates[r : r + 1], before[r : r + 1], weights)
        admit, keep, candidate, show = row, row[size:], row[2 * size :], row[3 * size :]
        old_cells, cells = old[size:], new[size:]
        for j in range(2 * size):
            row[j] = F(0.5) + F(0.5) * tanh(F(0.5) * row[j])
        for j in range(size):
            show[j] = F(0.5) + F(0.5) * tanh(F(0.5) * show[j])
        for j in range(size):
            candidate[j] = tanh(candidate[j])
        for j in range(size):
            cells[j] = keep[j] * old_cells[j] + admit[j] * candidate[j]
        for j in range(size):
            new[j] = show[j] * tanh(cells[j])


@kernel()
def backward(
    gates: Array, weights: Array, starts: Array, before: Array, after: Array,
    d_after: Array, d_gates: Array, d_before: Array,
) -> None:  # fmt: skip
    """From the gradient at the states `after`, which is used up, to the other two.

    `weights` is (4 * size, size). `d_before` comes as zeros, and changes where sequences start.
    """
    size = weights.shape[1]
    for r in range(len(gates) - 1, -1, -1):
        row, d_row, d_hidden, d_cells = gates[r], d_gates[r], d_after[r], d_after[r, size:]
        admit, keep, candidate, show = row, row[size:], row[2 * size :], row[3 * size :]
        d_keep, d_candidate, d_show = d_row[size:], d_row[2 * size :], d_row[3 * size :]
        old_cells, cells = before[r, size:], after[r, size:]
        d_old = d_after[r - 1 : r] if r and not starts[r] else d_before[r : r + 1]
        d_old_hidden, d_old_cells = d_old[:, :size], d_old[0, size:]
        for j in range(size):
            squashed = tanh(cells[j])
            d_show[j] = d_hidden[j] * squashed * show[j] * (F(1) - show[j])
            d_cells[j] += d_hidden[j] * show[j] * (F(1) - squashed * squashed)
        for j in range(size):
            d_row[j] = d_cells[j] * candidate[j] * admit[j] * (F(1) - admit[j])
        for j in range(size):
            d_keep[j] = d_cells[j] * old_cells[j] * keep[j] * (F(1) - keep[j])
        for j in range(size):
            d_candidate[j] = d_cells[j] * admit[j] * (F(1) - candidate[j] * candidate[j])
        for j in range(size):
            d_old_cells[j] += d_cells[j] * keep[j]
        multiply(d_old_hidden, d_old_hidden, d_gates[r : r + 1], weights)
