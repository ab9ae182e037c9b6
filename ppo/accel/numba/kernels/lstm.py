"""An LSTM's recurrence over sequences that are laid end to end, with no padding.

A row's state is its hidden units and then its cells. Its gates are in torch's order: input,
forget, candidate, output. All sequences take each step together, so that the weights are read once
for them all. `scratch` holds the row that each is at, and its factors and results of a product.
"""

from ppo.accel.numba.kernels.jit import Array, F, kernel
from ppo.accel.numba.kernels.network import tanh
from ppo.accel.numba.kernels.products import multiply


@kernel()
def forward(
    gates: Array, weights: Array, starts: Array, before: Array, after: Array, scratch: Array
) -> None:
    """Fills in the states `after` each row, and `before` those that start no sequence.

    `gates` comes with the inputs' part, and leaves activated. `weights` is (size, 4 * size).
    """
    rows, hidden, sums = scratch
    count = 0
    for r in range(len(gates)):
        if r == 0 or starts[r]:
            rows[count], count = r, count + 1
    while count:
        for k in range(count):
            copy(hidden[k], before[rows[k]])
            copy(sums[k], gates[rows[k]])
        multiply(sums[:count], sums[:count], hidden[:count], weights)
        going_on = 0
        for k in range(count):
            r = rows[k]
            copy(gates[r], sums[k])
            cell(gates[r], before[r], after[r])
            if r + 1 < len(gates) and not starts[r + 1]:
                copy(before[r + 1], after[r])
                rows[going_on], going_on = r + 1, going_on + 1
        count = going_on


@kernel()
def backward(
    gates: Array, weights: Array, starts: Array, before: Array, after: Array,
    d_after: Array, d_gates: Array, d_before: Array, scratch: Array,
) -> None:  # fmt: skip
    """From the gradient at the states `after`, which is used up, to the other two.

    `weights` is (4 * size, size). `d_before` comes as zeros, and changes where sequences start.
    """
    rows, d_hidden, d_sums = scratch
    count = 0
    for r in range(len(gates)):
        if r + 1 == len(gates) or starts[r + 1]:
            rows[count], count = r, count + 1
    while count:
        for k in range(count):
            r = rows[k]
            d_old = d_after[r - 1] if r and not starts[r] else d_before[r]
            cell_backward(gates[r], before[r], after[r], d_after[r], d_gates[r], d_old)
            copy(d_hidden[k], d_old)
            copy(d_sums[k], d_gates[r])
        multiply(d_hidden[:count], d_hidden[:count], d_sums[:count], weights)
        going_on = 0
        for k in range(count):
            r = rows[k]
            d_old = d_after[r - 1] if r and not starts[r] else d_before[r]
            copy(d_old[: weights.shape[1]], d_hidden[k])
            if r and not starts[r]:
                rows[going_on], going_on = r - 1, going_on + 1
        count = going_on


@kernel(is_inner=True)
def copy(target: Array, source: Array) -> None:
    for j in range(len(target)):
        target[j] = source[j]


@kernel(is_inner=True)
def cell(row: Array, old: Array, new: Array) -> None:
    """Activates a row's gates, and takes the `old` state to the `new`."""
    size = len(old) // 2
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


@kernel(is_inner=True)
def cell_backward(
    row: Array, old: Array, new: Array, d_new: Array, d_row: Array, d_old: Array
) -> None:
    """Fills in `d_row`, and adds to the gradient at the old cells."""
    size = len(old) // 2
    admit, keep, candidate, show = row, row[size:], row[2 * size :], row[3 * size :]
    d_keep, d_candidate, d_show = d_row[size:], d_row[2 * size :], d_row[3 * size :]
    old_cells, cells, d_old_cells, d_cells = old[size:], new[size:], d_old[size:], d_new[size:]
    for j in range(size):
        squashed = tanh(cells[j])
        d_show[j] = d_new[j] * squashed * show[j] * (F(1) - show[j])
        d_cells[j] += d_new[j] * show[j] * (F(1) - squashed * squashed)
    for j in range(size):
        d_row[j] = d_cells[j] * candidate[j] * admit[j] * (F(1) - admit[j])
    for j in range(size):
        d_keep[j] = d_cells[j] * old_cells[j] * keep[j] * (F(1) - keep[j])
    for j in range(size):
        d_candidate[j] = d_cells[j] * admit[j] * (F(1) - candidate[j] * candidate[j])
    for j in range(size):
        d_old_cells[j] += d_cells[j] * keep[j]
