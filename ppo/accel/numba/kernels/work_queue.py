"""A queue from which threads take the parts of a job: a gradient, or Muon's step."""

from typing import Any

import numba
from llvmlite import ir
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.core.typing import Signature
from numba.extending import intrinsic

from ppo.accel.numba.kernels.jit import Array, kernel
from ppo.accel.numba.kernels.learning import gradient
from ppo.accel.numba.kernels.muon import muon

# The queue has a row for each part of a job. Its columns, and the values of the first two:
STATE, JOB, FIRST, LAST, COUNT = range(5)
DONE, POSTED, TAKEN, CLOSED = range(4)
GRADIENT, MUON = range(2)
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
def share(
    work_queue: Array, order: Array, data: Array, buffers: Array, for_muon: Array,
    job: int, count: int, parts: int,
) -> None:  # fmt: skip
    """Work on `count` rows of `order`, or on that many matrices, in parts that any thread may take.

    The leader posts the parts, and returns with a gradient's sum in the first one's buffers. A
    helper gives no `parts`, and serves until the queue is closed or idle. Threads watch the queue
    and never sleep, since waking one takes as long as a small part.
    """
    activations, deltas, transposed, grads, totals = buffers
    for k in range(parts):
        part = work_queue[k]
        part[FIRST], part[LAST] = count * k // parts, count * (k + 1) // parts
        part[JOB], part[COUNT] = job, count
        swap_if(part, DONE, POSTED)
    looks = 0
    while looks < (parts or IDLE_LOOKS):
        # From opposite ends, so that a part's buffers tend to stay in one core's cache.
        k = looks if parts else len(work_queue) - 1 - looks % len(work_queue)
        part, looks = work_queue[k], looks + 1
        if swap_if(part, POSTED, TAKEN):
            if part[JOB] == GRADIENT:
                own = activations[k], deltas[k], transposed[k], grads[k], totals[k]
                gradient(data, order[part[FIRST] : part[LAST]], part[COUNT], own)
            elif for_muon is not None:  # or numba leaves Muon uncompiled
                momentum, matrices, lr, spare = for_muon
                muon(
                    data[0], grads[0], momentum, matrices[part[FIRST] : part[LAST]], lr[0], spare[k]
                )
            swap_if(part, TAKEN, DONE)
            looks = looks if parts else 0
        elif part[STATE] == CLOSED:
            return
    for k in range(parts):
        while not swap_if(work_queue[k], DONE, DONE):
            pass
    for k in range(1, parts if job == GRADIENT else 0):
        for i in range(grads.shape[1]):
            grads[0, i] += grads[k, i]
        for i in range(totals.shape[1]):
            totals[0, i] += totals[k, i]
