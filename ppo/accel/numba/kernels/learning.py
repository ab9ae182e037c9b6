"""The gradient of `algorithm/losses.py`, worked out by hand, and Adam."""

import math

import numpy as np

from ppo.accel.numba.kernels.acting import CHOICES, OFFSET, SCALE, softmax
from ppo.accel.numba.kernels.jit import Array, F, kernel
from ppo.accel.numba.kernels.network import (
    CHUNK,
    backward,
    block,
    forward,
    log_stds_in,
    outputs_of,
    transpose,
)
from ppo.accel.numba.kernels.table import ACTION_HEAD, VALUE_HEAD, WRITES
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


@kernel()
def loss_gradient(
    outputs: Array,
    deltas: Array,
    log_stds: Array,
    std_grads: Array,
    columns: Array,
    indices: Array,
    rows: int,
    actions: Array,
    masks: Array,
    targets: Array,
    settings: Array,
    totals: Array,
    spare: Array,
) -> None:
    """The gradient of the policy's loss and entropy bonus at the action head's outputs.

    `indices` are some of a minibatch's `rows`, and their share of its means is added to `totals`
    and `std_grads`. `targets` holds each row's old log-prob and advantage.
    """
    share = 1 / rows
    clip, bonus = settings[CLIP], settings[ENTROPY_COEF] * share
    log_width, gaussian = 0.0, 0
    for c in range(columns.shape[1]):
        if columns[CHOICES, c] == 0:
            log_width += log_stds[gaussian] + math.log(columns[SCALE, c]) + LOG_ROOT_TWO_PI
            std_grads[gaussian] -= bonus * len(indices)
            spare[gaussian] = math.exp(-log_stds[gaussian])
            gaussian += 1
    # Scratch: 1 / std, then each output's probability or deviation, then its entropy term.
    kept, entropy_terms = spare[gaussian:], spare[gaussian + outputs.shape[1] :]
    fixed_entropy = log_width + 0.5 * gaussian
    for r in range(len(indices)):
        i = indices[r]
        log_prob, entropy, output, gaussian = -log_width, fixed_entropy, 0, 0
        for c in range(columns.shape[1]):
            count, action = int(columns[CHOICES, c]), actions[i, c] - columns[OFFSET, c]
            if count:
                logits, p = outputs[r, output:], kept[output:]
                log_total = softmax(logits, masks[i, output - gaussian :], count, p)
                own = 0.0
                for k in range(count):
                    own -= p[k] * (logits[k] - log_total)
                for k in range(count):
                    entropy_terms[output + k] = -p[k] * (logits[k] - log_total + own)
                    deltas[r, output + k] = (k == int(action)) - p[k]
                log_prob += logits[int(action)] - log_total
                entropy += own
                output += count
            else:
                deviation = (action / columns[SCALE, c] - outputs[r, output]) * spare[gaussian]
                kept[output], entropy_terms[output] = deviation, 0
                deltas[r, output] = deviation * spare[gaussian]
                log_prob -= 0.5 * deviation * deviation
                output, gaussian = output + 1, gaussian + 1
        # So far `deltas` holds the gradient of the log-prob. The objective weighs it.
        log_ratio, advantage = log_prob - targets[i, 0], targets[i, 1]
        ratio = math.exp(log_ratio)
        clipped = 1 + clip if ratio > 1 + clip else 1 - clip if ratio < 1 - clip else ratio
        stopped = clipped * advantage < ratio * advantage
        weight = 0.0 if stopped else -ratio * advantage * share
        for k in range(output):
            deltas[r, k] = weight * deltas[r, k] - bonus * entropy_terms[k]
        output, gaussian = 0, 0
        for c in range(columns.shape[1]):
            if columns[CHOICES, c] == 0:
                std_grads[gaussian] += weight * (kept[output] * kept[output] - 1)
                output, gaussian = output + 1, gaussian + 1
            output += int(columns[CHOICES, c])
        totals[POLICY_LOSS] -= (clipped if stopped else ratio) * advantage * share
        totals[ENTROPY] += entropy * share
        totals[KL] += (ratio - 1 - log_ratio) * share
        totals[CLIP_FRACTION] += (clipped != ratio) * share


@kernel()
def gradient(data: Array, indices: Array, all_rows: int, buffers: Array) -> None:
    """The part of PPO's gradient on `all_rows` rows that comes from those in `indices`.

    `targets` is (old log-prob, advantage, scaled return).
    """
    params, layers, columns, features, actions, masks, targets, settings = data
    activations, deltas, transposed, grads, totals = buffers
    for i in range(len(grads)):
        grads[i] = 0
    for i in range(len(totals)):
        totals[i] = 0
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
        loss_gradient(
            outputs_of(layers, ACTION_HEAD, activations, rows),
            outputs_of(layers, ACTION_HEAD, deltas, rows),
            log_stds_in(params, layers), log_stds_in(grads, layers), columns, chunk, all_rows,
            actions, masks, targets, settings, totals, deltas[critic + rows :],
        )  # fmt: skip
        for r in range(rows):
            error = activations[critic + r] - targets[chunk[r], 2]
            deltas[critic + r] = 2 * settings[VALUE_COEF] * error / all_rows
            totals[VALUE_LOSS] += float(error) * float(error) / all_rows
        backward(params, transposed, layers, activations, deltas, grads, rows)


@kernel("reassoc")
def adam(
    params: Array,
    grads: Array,
    moments: Array,
    moves: Array,
    step: int,
    lr: float,
    settings: Array,
    totals: Array,
) -> None:
    """Clip the gradient's norm and take one step, as `torch.optim.Adam` does.

    `moves` is 1 for each weight that it moves, and 0 for those that it leaves to Muon.
    """
    squares = 0.0
    for i in range(len(grads)):
        squares += np.float64(grads[i]) * grads[i]
    norm = math.sqrt(squares)
    totals[GRAD_NORM] += norm
    shrink = F(settings[MAX_GRAD_NORM] / (norm + 1e-6))
    shrink = F(1) if shrink > 1 else shrink
    rate = F(lr / (1 - math.pow(ADAM_BETA1, float(step))))
    correction = F(1 / math.sqrt(1 - math.pow(ADAM_BETA2, float(step))))
    first, second = moments[0], moments[1]
    for i in range(len(params)):
        g = grads[i] = grads[i] * shrink
        m = F(ADAM_BETA1) * first[i] + F(1 - ADAM_BETA1) * g
        v = F(ADAM_BETA2) * second[i] + F(1 - ADAM_BETA2) * g * g
        # A weight that gets no gradient would decay into denormal numbers, which are very slow.
        first[i] = F(0) if abs(m) < F(1e-30) else m
        second[i] = F(0) if v < F(1e-30) else v
        params[i] -= moves[i] * rate * m / (np.sqrt(v) * correction + F(ADAM_EPSILON))
