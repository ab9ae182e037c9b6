"""From features to sampled actions, their log-probs and their values."""

import math

import numpy as np

from ppo.accel.numba.kernels.jit import Array, F, inlined, kernel
from ppo.accel.numba.kernels.network import CHUNK, block, forward, log_stds_in, outputs_of
from ppo.accel.numba.kernels.table import ACTION_HEAD, VALUE_HEAD, WRITES
from ppo.config.constants import LOG_ROOT_TWO_PI

# The rows of the table of action columns: see `ActionLayout`.
CHOICES, OFFSET, SCALE = range(3)


@inlined
def softmax(logits: Array, mask: Array, count: int, probabilities: Array) -> float:
    """Fill in `count` probabilities, zero where masked, and return the log of their normalizer."""
    top = -np.inf
    for k in range(count):
        if mask[k] and logits[k] > top:
            top = logits[k]
    total = 0.0
    for k in range(count):
        probabilities[k] = math.exp(F(logits[k] - top)) if mask[k] else F(0)
        total += probabilities[k]
    for k in range(count):
        probabilities[k] /= total
    return top + math.log(total)


@inlined
def sample(
    outputs: Array, log_stds: Array, columns: Array, mask: Array, noise: Array, action: Array,
    spare: Array,
) -> float:  # fmt: skip
    """Fill in one row's action from the action head's outputs, and return its log-prob."""
    log_prob, output, gaussian = 0.0, 0, 0
    for c in range(columns.shape[1]):
        count, offset, scale = int(columns[CHOICES, c]), columns[OFFSET, c], columns[SCALE, c]
        if count:
            log_total = softmax(outputs[output:], mask[output - gaussian :], count, spare)
            chosen, left = 0, noise[c]
            for k in range(count):
                if noise[c] < 0:
                    chosen = k if spare[k] > spare[chosen] else chosen
                elif spare[k] > 0 and left >= 0:
                    chosen, left = k, left - spare[k]
            action[c] = offset + chosen
            log_prob += outputs[output + chosen] - log_total
            output += count
        else:
            mean, std = outputs[output], math.exp(log_stds[gaussian])
            action[c] = offset + scale * (mean + std * noise[c])
            # From the action as stored, so that the update finds the same log-prob.
            deviation = ((action[c] - offset) / scale - mean) / std
            log_prob -= 0.5 * deviation * deviation + math.log(std * scale) + LOG_ROOT_TWO_PI
            output, gaussian = output + 1, gaussian + 1
    return log_prob


@inlined
def normalize(raw: Array, norms: Array, features: Array) -> float:
    """Returns zero, unless it meets NaN or infinity."""
    poison = F(0)
    for r in range(len(raw)):
        for i in range(raw.shape[1]):
            poison += raw[r, i] * F(0)
            x, limit = (raw[r, i] - norms[0, i]) / norms[1, i], norms[2, i]
            x = limit if x > limit else x
            features[r, i] = -limit if x < -limit else x
    return float(poison)


@kernel()
def act(
    params: Array,
    layers: Array,
    columns: Array,
    norms: Array,
    features: Array,
    masks: Array,
    noise: Array,
    actions: Array,
    log_probs: Array,
    values: Array,
    activations: Array,
    t: int,
) -> bool:
    """Sample step t of a buffer. Returns False if anything is not finite.

    `features` is (steps, envs, features), or has this step alone.
    `norms` is (shift, scale, limit) for each feature and then for the value. `noise` is from the
    layout's `draw_noise` or `no_noise`. `activations` is of `activations_size`.
    """
    present = features[min(t, len(features) - 1)]
    width, poison = present.shape[1], 0.0
    log_stds = log_stds_in(params, layers)
    for first in range(0, len(present), CHUNK):
        raw = present[first : first + CHUNK]
        rows = len(raw)
        poison += normalize(raw, norms, block(activations, 0, rows, width))
        forward(params, layers, activations, rows)
        outputs = outputs_of(layers, ACTION_HEAD, activations, rows)
        critic = activations[layers[VALUE_HEAD, WRITES] * rows :]
        for r in range(rows):
            env = first + r
            values[t, env] = critic[r] * norms[1, width] + norms[0, width]
            if columns.size:
                log_probs[t, env] = sample(
                    outputs[r], log_stds, columns, masks[t, env], noise[t, env], actions[t, env],
                    critic[rows:],
                )  # fmt: skip
                poison += log_probs[t, env] * 0.0
    return poison == 0.0
