"""A queue from which threads take the parts of a gradient step's jobs."""

import math
from typing import Any

import numba
from llvmlite import ir
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.core.typing import Signature
from numba.extending import intrinsic

from ppo.accel.numba.kernels.jit import Array, kernel
from ppo.accel.numba.kernels.learning import (
    GRAD_NORM,
    MAX_GRAD_NORM,
    SQUARES,
    adam,
    add_up,
    gradient,
    sum_of_squares,
)
from ppo.accel.numba.kernels.muon import muon

# The jobs, in their order. ADD_UP sums the gradient's pieces, and MEASURE takes its norm.
GRADIENT, ADD_UP, MEASURE, ADAM, MUON = range(5)
# The queue has a row for each part of a job. It begins with the job that is posted, or one of:
DONE, TAKEN, CLOSED = range(-3, 0)
# The entries of `numbers`: the minibatch's rows and pieces, and Adam's step and rate.
ROWS, PIECES, STEP, LR = range(4)
IDLE_LOOKS = 8_000_000  # some milliseconds, after which a helper leaves


def _swap_if(_: object, row: Type, old: Type, new: Type) -> object:
    """If `row[0]` is `old`, make it `new` and return True, in one step for all threads."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]
    ) -> ir.Value:
        first = context.make_array(signature.args[0])(context, builder, args[0]).data
        return builder.extract_value(builder.cmpxchg(first, args[1], args[2], "seq_cst"), 1)

    return numba.boolean(row, numba.int64, numba.int64), generate


def _peek(_: object, row: Type) -> object:
    """`row[0]`, and with it all that the thread which set it had written."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]
    ) -> ir.Value:
        first = context.make_array(signature.args[0])(context, builder, args[0]).data
        return builder.load_atomic(first, "seq_cst", 8)

    return numba.int64(row), generate


swap_if: Any = intrinsic(_swap_if)
peek: Any = intrinsic(_peek)


@kernel()
def work(job: int, k: int, plan: Array, data: Array, buffers: Array, for_muon: Array) -> None:
    """Part k of a job. `team.py` describes the `sides` and `halves`."""
    numbers, order, sides, halves, moments, moves = plan
    activations, deltas, transposed, spare, grads, totals = buffers
    rows, pieces = int(numbers[ROWS]), int(numbers[PIECES])
    if job == GRADIENT:
        side, piece = divmod(k, pieces)
        own = activations[k], deltas[k], transposed[k], spare[k], grads[piece], totals[k]
        indices = order[rows * piece // pieces : rows * (piece + 1) // pieces]
        gradient(data, sides[side], indices, rows, own)
    elif job == ADD_UP:
        add_up(grads[:pieces], halves[k])
    elif job == MEASURE:
        totals[k, SQUARES] = sum_of_squares(grads[0], halves[k])
    elif job == ADAM:
        norm = math.sqrt(totals[0, SQUARES] + totals[1, SQUARES])
        totals[k, GRAD_NORM] += norm if k == 0 else 0
        for s in range(halves.shape[1]):
            span = slice(halves[k, s, 0], halves[k, s, 1])
            arrays = data[0][span], grads[0][span], moments[0][span], moments[1][span], moves[span]
            adam(*arrays, numbers[STEP], numbers[LR], data[-1][MAX_GRAD_NORM] / (norm + 1e-6))
    elif for_muon is not None:  # or numba leaves Muon uncompiled
        matrices, room = for_muon
        first, last = len(matrices) * k // len(room), len(matrices) * (k + 1) // len(room)
        muon(data[0], grads[0], moments[0], matrices[first:last], numbers[LR], room[k])


@kernel()
def share(
    queue: Array, parts: Array, plan: Array, data: Array, buffers: Array, for_muon: Array,
    first: int, last: int,
) -> None:  # fmt: skip
    """The leader does the jobs from `first` to `last`, each in its `parts`, which any may take.

    A helper gives CLOSED for both, and serves until the queue is closed or idle. Threads watch the
    queue and never sleep, since waking one takes as long as a small part. They take from opposite
    ends, so that a part's weights and buffers tend to stay in one core's cache.
    """
    looks = 0
    while first == CLOSED and looks < IDLE_LOOKS:
        looks += len(queue)
        for k in range(len(queue) - 1, 0, -1):
            job = peek(queue[k])
            if job == CLOSED:
                return
            if job >= GRADIENT and swap_if(queue[k], job, TAKEN):
                work(job, k, plan, data, buffers, for_muon)
                swap_if(queue[k], TAKEN, DONE)
                looks = 0
                break
    for job in range(max(first, GRADIENT), last + 1):
        for k in range(parts[job] - 1, 0, -1):
            swap_if(queue[k], DONE, job)
        for k in range(parts[job]):
            if k == 0 or swap_if(queue[k], job, DONE):
                work(job, k, plan, data, buffers, for_muon)
        for k in range(1, parts[job]):
            while peek(queue[k]) != DONE:
                pass
