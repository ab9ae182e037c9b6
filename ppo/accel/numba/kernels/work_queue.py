"""A queue from which threads take the parts of a gradient step's jobs."""

import math
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.core.typing import Signature
from numba.extending import intrinsic

from ppo.accel.numba.kernels.jit import Array, inlined, kernel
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


@inlined
def lead(queue: Array, parts: Array, job: int, k: int, last: int) -> tuple[int, int]:
    """The leader's next job and part, after part k. With -1, the job is yet to be posted."""
    while job <= last:
        for other in range(parts[job] - 1 if k < 0 else 0, 0, -1):
            swap_if(queue[other], DONE, job)
        for other in range(k + 1, parts[job]):
            if other == 0 or swap_if(queue[other], job, DONE):
                return job, other
        for other in range(1, parts[job]):
            while peek(queue[other]) != DONE:
                pass
        job, k = job + 1, -1
    return CLOSED, -1


@inlined
def follow(queue: Array, k: int) -> tuple[int, int]:
    """The same for a helper. It takes from the other end, so that a part tends to keep its core."""
    if k > 0:
        swap_if(queue[k], TAKEN, DONE)
    for _ in range(IDLE_LOOKS // len(queue)):
        for other in range(len(queue) - 1, 0, -1):
            job = peek(queue[other])
            if job == CLOSED or (job >= GRADIENT and swap_if(queue[other], job, TAKEN)):
                return job, other
    return CLOSED, -1


@kernel()
def share(
    queue: Array, parts: Array, plan: Array, data: Array, buffers: Array, for_muon: Array,
    first: int, last: int,
) -> None:  # fmt: skip
    """The leader does the jobs from `first` to `last`, each in its `parts`, which any may take.

    A helper gives CLOSED for both, and serves until the queue is closed or idle. Threads watch the
    queue and never sleep, since waking one takes as long as a small part. The work is written out
    here, since numba would hold all the kernels once more for a function of its own.
    """
    numbers, order, sides, halves, moments, moves = plan  # as `team.py` describes them
    activations, deltas, transposed, spare, grads, totals = buffers
    job, k = first, np.int64(-1)  # no literal, for which each callee would be compiled again
    while True:
        job, k = follow(queue, k) if first == CLOSED else lead(queue, parts, job, k, last)
        if job == CLOSED:
            return
        rows, pieces = int(numbers[ROWS]), int(numbers[PIECES])
        if job == GRADIENT:
            side, piece = k // pieces, k % pieces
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
            allowed = data[-1][MAX_GRAD_NORM] / (norm + 1e-6)
            for s in range(halves.shape[1]):
                span = slice(halves[k, s, 0], halves[k, s, 1])
                arrays = data[0][span], grads[0][span], moments[0][span], moments[1][span]
                adam(*arrays, moves[span], numbers[STEP], numbers[LR], allowed)
        elif for_muon is not None:  # or numba leaves Muon uncompiled
            matrices, scratch = for_muon
            start, end = len(matrices) * k // len(scratch), len(matrices) * (k + 1) // len(scratch)
            muon(data[0], grads[0], moments[0], matrices[start:end], numbers[LR], scratch[k])
