"""The gradient of `algorithm/losses.py`, worked out by hand, and Adam."""

import math

import numpy as np

from ppo.accel.numba.kernels.acting import CHOICES, OFFSET, SCALE, softmax
from ppo.accel.numba.kernels.jit import Array, F, inlined, kernel
from ppo.accel.numba.kernels.network import (
    CHUNK,
    backward,
    block,
    clear,
    forward,
    log_stds_in,
    outputs_of,
    transpose,
)
from ppo.accel.numba.kernels.table import ACTION_HEAD, OUTPUTS, VALUE_HEAD, WRITES
from ppo.config.constants import (
    ADAM_BETA1,
    ADAM_BETA2,
    ADAM_EPSILON,
    LOG_ROOT_TWO_PI,
    UPDATE_METRICS,
)

# The entries of `settings` and of `totals`.
CLIP, VALUE_COEF, ENTROPY_COEF, MAX_GRAD_NORM = range(4)
POLICY_LOSS, VALUE_LOSS, ENTROPY, KL, CLIP_FRACTION, GRAD_NORM = range(len(UPDATE_METRICS))
SQUARES = len(UPDATE_METRICS)  # of a half of the latest gradient


@inlined
def score_choices(
    logits: Array, deltas: Array, chosen: Array, masks: Array, indices: Array, log_probs: Array
) -> float:
    """One categorical column. Adds to `log_probs`, and returns the sum of the rows' entropies.

    `deltas` get the gradient of the log-prob, and `logits` become that of the entropy.
    """
    count, entropies = logits.shape[1], 0.0
    for r in range(len(indices)):
        log_total = softmax(logits[r], masks[indices[r]], count, deltas[r])
        for k in range(count):
            logits[r, k] -= log_total
    for r in range(len(indices)):
        entropy, action = 0.0, int(chosen[r])
        log_probs[r] += logits[r, action]
        for k in range(count):
            entropy -= deltas[r, k] * logits[r, k]
        for k in range(count):
            logits[r, k] = -deltas[r, k] * (logits[r, k] + F(entropy))
            deltas[r, k] = F(k == action) - deltas[r, k]
        entropies += entropy
    return entropies


@inlined
def weigh(
    log_probs: Array, targets: Array, indices: Array, clip: float, share: float, totals: Array
) -> None:
    """`log_probs` become the gradient of the clipped loss by them."""
    loss, kl, outside = 0.0, 0.0, 0
    for r in range(len(indices)):
        log_ratio, advantage = log_probs[r] - targets[indices[r], 0], targets[indices[r], 1]
        ratio = math.exp(log_ratio)
        clipped = 1 + clip if ratio > 1 + clip else ratio
        clipped = 1 - clip if clipped < 1 - clip else clipped
        stopped = clipped * advantage < ratio * advantage
        log_probs[r] = 0.0 if stopped else -ratio * advantage * share
        loss -= (clipped if stopped else ratio) * advantage
        kl, outside = kl + (ratio - 1 - log_ratio), outside + (clipped != ratio)
    totals[POLICY_LOSS] += loss * share
    totals[KL] += kl * share
    totals[CLIP_FRACTION] += outside * share


@kernel(is_inner=True)
def loss_gradient(
    outputs: Array, deltas: Array, log_stds: Array, std_grads: Array, data: Array, indices: Array,
    share: float, totals: Array, spare: Array,
) -> None:  # fmt: skip
    """The gradient of the policy's loss and entropy bonus at the action head's `outputs`.

    Each row counts by `share`. The work goes column by column, so that the processor can overlap
    the rows. It uses up `outputs`, and `spare` has room for two numbers a row.
    """
    _, columns, _, actions, masks, targets, settings = data
    rows, bonus = len(indices), settings[ENTROPY_COEF] * share
    log_probs, chosen = spare[:rows], spare[rows:]
    for r in range(rows):
        log_probs[r] = 0
    entropies, output, gaussian = 0.0, 0, 0
    for c in range(columns.shape[1]):
        count, scale = int(columns[CHOICES, c]), columns[SCALE, c]
        for r in range(rows):
            chosen[r] = actions[indices[r], c] - columns[OFFSET, c]
        if count:
            own, allowed = slice(output, output + count), masks[:, output - gaussian :]
            entropies += score_choices(
                outputs[:, own], deltas[:, own], chosen, allowed, indices, log_probs
            )
        else:
            inverse = math.exp(-log_stds[gaussian])
            log_width = log_stds[gaussian] + math.log(scale) + LOG_ROOT_TWO_PI
            for r in range(rows):
                deviation = (F(chosen[r]) / scale - outputs[r, output]) * inverse
                outputs[r, output], deltas[r, output] = deviation, deviation * inverse
                log_probs[r] -= 0.5 * deviation * deviation + log_width
            entropies += (log_width + 0.5) * rows
        output, gaussian = output + max(count, 1), gaussian + (count == 0)
    totals[ENTROPY] += entropies * share
    weigh(weights := log_probs, targets, indices, settings[CLIP], share, totals)
    output, gaussian = 0, 0
    for c in range(columns.shape[1]):
        count = int(columns[CHOICES, c])
        for k in range(output, output + count):
            for r in range(rows):
                deltas[r, k] = weights[r] * deltas[r, k] - bonus * outputs[r, k]
        if not count:
            total = -bonus * rows
            for r in range(rows):
                deltas[r, output] *= weights[r]
                total += weights[r] * (outputs[r, output] * outputs[r, output] - 1)
            std_grads[gaussian] += total
        output, gaussian = output + max(count, 1), gaussian + (count == 0)


@inlined
def gradient(data: Array, layers: Array, indices: Array, all_rows: int, buffers: Array) -> None:
    """The part of PPO's gradient on `all_rows` rows that comes from those in `indices`.

    It is written for the `layers` that have outputs, and their metrics are added to `totals`.
    `data` is the weights, the action's columns, each row's features, action, mask and targets (old
    log-prob, advantage, scaled return), and the settings.
    """
    params, _, features, _, _, targets, settings = data
    activations, deltas, transposed, spare, grads, totals = buffers
    clear(grads, layers)
    transpose(params, layers, transposed)
    for first in range(0, len(indices), CHUNK):
        chunk = indices[first : first + CHUNK]
        rows, width = len(chunk), features.shape[1]
        gathered = block(activations, 0, rows, width)
        for r in range(rows):
            for j in range(width):
                gathered[r, j] = features[chunk[r], j]
        forward(params, layers, activations, rows)
        critic = layers[VALUE_HEAD, WRITES] * rows
        if layers[ACTION_HEAD, OUTPUTS]:
            loss_gradient(
                outputs_of(layers, ACTION_HEAD, activations, rows),
                outputs_of(layers, ACTION_HEAD, deltas, rows),
                log_stds_in(params, layers), log_stds_in(grads, layers), data, chunk,
                1 / all_rows, totals, spare,
            )  # fmt: skip
        for r in range(rows * layers[VALUE_HEAD, OUTPUTS]):
            error = activations[critic + r] - targets[chunk[r], 2]
            deltas[critic + r] = 2 * settings[VALUE_COEF] * error / all_rows
            totals[VALUE_LOSS] += float(error) * float(error) / all_rows
        backward(params, transposed, layers, activations, deltas, grads, rows)


@inlined
def add_up(grads: Array, spans: Array) -> None:
    """Into the first row, within each (start, end)."""
    for s in range(len(spans)):
        total = grads[0, spans[s, 0] : spans[s, 1]]
        for k in range(1, len(grads)):
            piece = grads[k, spans[s, 0] :]
            for i in range(len(total)):
                total[i] += piece[i]


@kernel("reassoc", is_inner=True)
def sum_of_squares(grads: Array, spans: Array) -> float:
    squares = 0.0
    for s in range(len(spans)):
        span = grads[spans[s, 0] : spans[s, 1]]
        for i in range(len(span)):
            squares += np.float64(span[i]) * span[i]
    return squares


@kernel("reassoc", is_inner=True)
def adam(
    params: Array, grads: Array, first: Array, second: Array, moves: Array,
    step: float, lr: float, allowed: float,
) -> None:  # fmt: skip
    """Shrink the gradient by `allowed` if that is under 1, and step as `torch.optim.Adam` does.

    `moves` is 1 for each weight that it moves, and 0 for those that it leaves to Muon.
    """
    shrink = F(1) if allowed > 1 else F(allowed)
    rate = F(lr / (1 - math.pow(ADAM_BETA1, step)))
    correction = F(1 / math.sqrt(1 - math.pow(ADAM_BETA2, step)))
    for i in range(len(params)):
        g = grads[i] = grads[i] * shrink
        m = F(ADAM_BETA1) * first[i] + F(1 - ADAM_BETA1) * g
        v = F(ADAM_BETA2) * second[i] + F(1 - ADAM_BETA2) * g * g
        # A weight that gets no gradient would decay into denormal numbers, which are very slow.
        first[i] = F(0) if abs(m) < F(1e-30) else m
        second[i] = F(0) if v < F(1e-30) else v
        params[i] -= moves[i] * rate * m / (np.sqrt(v) * correction + F(ADAM_EPSILON))
