"""A queue from which threads take the parts of a minibatch."""

from typing import Any

import numba
from llvmlite import ir
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.core.typing import Signature
from numba.extending import intrinsic

from ppo.accel.numba.kernels.jit import Array, kernel
from ppo.accel.numba.kernels.learning import gradient

# The queue has a row for each part of a minibatch. Its columns, and the values of the first:
STATE, FIRST, LAST, ROWS = range(4)
DONE, POSTED, TAKEN, CLOSED = range(4)
IDLE_LOOKS = 1_000_000  # some milliseconds, after which a helper leaves


def _swap_if(_: object, row: Type, old: Type, new: Type) -> object:
    """If `row[0]` is `old`, make it `new` and return True, in one step for all threads."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]
    ) -> ir.Value:
        first = context.make_array(signature.args[0])(context, builder, args[0]).data
        return builder.extract_value(builder.cmpxchg(first, args[1], args[2], "seq_cst"), 1)

    return numba.boolean(row, numba.int64, numba.int64), generate


swap_if: Any = intrinsic(_swap_if)


@kernel()
def share_gradient(
    work_queue: Array, order: Array, data: Array, buffers: Array, rows: int, parts: int
) -> None:
    """Work on the gradient of `order[:rows]`, in parts that any thread may take.

    The leader posts the parts, and returns with their sum in the first one's buffers. A helper
    gives no `parts`, and serves until the queue is closed. Threads watch the queue and never
    sleep, since waking one takes as long as a small part.
    """
    activations, deltas, transposed, grads, totals = buffers
    for k in range(parts):
        work_queue[k, FIRST], work_queue[k, LAST] = rows * k // parts, rows * (k + 1) // parts
        work_queue[k, ROWS] = rows
        swap_if(work_queue[k], DONE, POSTED)
    looks = 0
    while looks < (parts or IDLE_LOOKS):
        # From opposite ends, so that a part's buffers tend to stay in one core's cache.
        k = looks if parts else len(work_queue) - 1 - looks % len(work_queue)
        looks += 1
        if swap_if(work_queue[k], POSTED, TAKEN):
            own = activations[k], deltas[k], transposed[k], grads[k], totals[k]
            gradient(
                data, order[work_queue[k, FIRST] : work_queue[k, LAST]], work_queue[k, ROWS], own
            )
            swap_if(work_queue[k], TAKEN, DONE)
            looks = looks if parts else 0
        elif work_queue[k, STATE] == CLOSED:
            return
    for k in range(parts):
        while not swap_if(work_queue[k], DONE, DONE):
            pass
    for k in range(1, parts):
        for i in range(grads.shape[1]):
            grads[0, i] += grads[k, i]
        for i in range(totals.shape[1]):
            totals[0, i] += totals[k, i]
