"""The compiled engine: a multilayer perceptron's forward pass, PPO's gradient and Adam.

The kernels share one file because numba's cache goes stale when a callee in another file changes.
They use plain loops, which compile far quicker than array expressions, and allocate nothing.

A network is one float32 vector and a table of layers. Each layer is its (inputs, outputs) weights
and then its bias; the last two are the action and value heads, and the log stds follow them.
Activations lie in one buffer: the features first, and then each layer's outputs.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

# The columns of the layer table. READS and WRITES are offsets into one row's activations.
WEIGHTS, INPUTS, OUTPUTS, READS, WRITES = range(5)
# The rows of the table of action columns: see `ActionLayout`.
CHOICES, OFFSET, SCALE = range(3)
# The entries of `settings` and of `totals`.
CLIP, VALUE_COEF, ENTROPY_COEF, MAX_GRAD_NORM = range(4)
POLICY_LOSS, VALUE_LOSS, ENTROPY, KL, CLIP_FRACTION, GRAD_NORM = range(6)
# A board has a row for each part of a minibatch. Its columns, and the values of the first:
STATE, FIRST, LAST, ROWS = range(4)
DONE, POSTED, TAKEN, CLOSED = range(4)
IDLE_LOOKS = 1_000_000  # some milliseconds, after which a helper leaves

F = np.float32
FEATURE_CLIP = F(10.0)
LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-5
# A minimax fit of tanh(x) / x by a ratio of polynomials in x squared, up to TANH_LIMIT.
TANH_LIMIT = 7.9
P1, P2, P3, P4 = 1.34498574e-01, 3.57808079e-03, 2.20080047e-05, 1.54060934e-08
Q1, Q2, Q3, Q4 = 4.67831858e-01, 2.61887835e-02, 3.42215104e-04, 8.59000726e-07
Array = Any


def aligned_zeros(rows: int, width: int) -> np.ndarray:
    """Float32 rows of at least `width`, each at the start of a cache line, which is quicker."""
    width += -width % 16
    room = np.zeros(rows * width + 15, np.float32)
    start = -room.ctypes.data % 64 // 4
    return room[start : start + rows * width].reshape(rows, width)


def aligned(values: np.ndarray) -> np.ndarray:
    copy = aligned_zeros(1, len(values))[0, : len(values)]
    copy[:] = values
    return copy


def kernel(*fastmath: str, counted: bool = True) -> Callable[[Any], Any]:
    """Compile with the given liberties. Full fastmath would make the checks for NaN vanish.

    A kernel that takes views for each row is quicker if their references aren't `counted`.
    """

    def decorate(function: Any) -> Any:
        options: dict[str, Any] = {"fastmath": {"contract", *fastmath}, "error_model": "numpy"}
        options |= {"nogil": True, "no_cfunc_wrapper": True, "_nrt": counted}
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # no folder is writable
            return numba.njit(**options)(function)

    return decorate


@kernel()
def tanh(x: Any) -> Any:
    """Within 1e-6 of tanh. Unlike libm's, a clamped ratio of polynomials vectorizes."""
    x = F(TANH_LIMIT) if x > F(TANH_LIMIT) else x  # comparisons, so that NaN passes through
    x = F(-TANH_LIMIT) if x < F(-TANH_LIMIT) else x
    s = x * x
    above = (((F(P4) * s + F(P3)) * s + F(P2)) * s + F(P1)) * s + F(1)
    below = (((F(Q4) * s + F(Q3)) * s + F(Q2)) * s + F(Q1)) * s + F(1)
    return x * above / below


@kernel(counted=False)
def forward_row(params: Array, layers: Array, row: Array) -> None:
    """One row, in a fixed order of sums. BLAS would round differently for each batch size."""
    for layer in range(len(layers)):
        inputs, outputs = layers[layer, INPUTS], layers[layer, OUTPUTS]
        weights = params[layers[layer, WEIGHTS] :]
        x, y = row[layers[layer, READS] :], row[layers[layer, WRITES] :]
        bias = weights[inputs * outputs :]
        if outputs < 8:  # too narrow to vectorize
            for j in range(outputs):
                even, odd = bias[j], F(0)  # two sums, so that each need not wait for the last
                for i in range(0, inputs - 1, 2):
                    even += x[np.uint64(i)] * weights[np.uint64(i * outputs + j)]
                    odd += x[np.uint64(i + 1)] * weights[np.uint64((i + 1) * outputs + j)]
                if inputs % 2:
                    even += x[inputs - 1] * weights[(inputs - 1) * outputs + j]
                y[j] = even + odd
        else:
            for j in range(outputs):
                y[j] = bias[j]
            table = weights[: inputs * outputs].reshape(inputs, outputs)
            for i in range(0, inputs - 7, 8):  # eight at a time, to store `y` less often
                a, b, c, d = x[i], x[i + 1], x[i + 2], x[i + 3]
                e, f, g, h = x[i + 4], x[i + 5], x[i + 6], x[i + 7]
                part = table[i:]
                for j in range(outputs):
                    low = y[j] + a * part[0, j] + b * part[1, j] + c * part[2, j] + d * part[3, j]
                    y[j] = low + e * part[4, j] + f * part[5, j] + g * part[6, j] + h * part[7, j]
            for i in range(inputs - inputs % 8, inputs):
                a = x[i]
                for j in range(outputs):
                    y[j] += a * table[i, j]
        if layer < len(layers) - 2:
            for j in range(outputs):
                y[j] = tanh(y[j])


@kernel(counted=False)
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


@kernel(counted=False)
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
    row: Array,
    t: int,
) -> bool:
    """Sample step t of a tape from (envs, features). Returns False if anything is not finite.

    `norms` is (shift, scale) for each feature and then for the value. `row` is scratch space.
    `noise` is from the layout's `draw_noise` or `no_noise`.
    """
    width = features.shape[1]
    outputs, spare = row[layers[-2, WRITES] :], row[layers[-1, WRITES] + 1 :]
    log_stds = params[layers[-1, WEIGHTS] + layers[-1, INPUTS] + 1 :]
    poison = 0.0  # stays zero unless it meets NaN or infinity
    for env in range(len(features)):
        for i in range(width):
            poison += features[env, i] * 0.0
            x = (features[env, i] - norms[0, i]) / norms[1, i]
            row[i] = FEATURE_CLIP if x > FEATURE_CLIP else -FEATURE_CLIP if x < -FEATURE_CLIP else x
        forward_row(params, layers, row)
        values[t, env] = row[layers[-1, WRITES]] * norms[1, width] + norms[0, width]
        log_prob, output, gaussian = 0.0, 0, 0
        for c in range(columns.shape[1]):
            count, offset, scale = int(columns[CHOICES, c]), columns[OFFSET, c], columns[SCALE, c]
            if count:
                log_total = softmax(
                    outputs[output:], masks[t, env, output - gaussian :], count, spare
                )
                chosen, left = 0, noise[t, env, c]
                for k in range(count):
                    if noise[t, env, c] < 0:
                        chosen = k if spare[k] > spare[chosen] else chosen
                    elif spare[k] > 0 and left >= 0:
                        chosen, left = k, left - spare[k]
                actions[t, env, c] = offset + chosen
                log_prob += outputs[output + chosen] - log_total
                output += count
            else:
                mean, std = outputs[output], math.exp(log_stds[gaussian])
                actions[t, env, c] = offset + scale * (mean + std * noise[t, env, c])
                # From the action as stored, so that the update finds the same log-prob.
                deviation = ((actions[t, env, c] - offset) / scale - mean) / std
                log_prob -= 0.5 * deviation * deviation + math.log(std * scale) + LOG_ROOT_TWO_PI
                output, gaussian = output + 1, gaussian + 1
        log_probs[t, env] = log_prob
        poison += log_prob * 0.0
    return poison == 0.0


@kernel()
def block(buffer: Array, start: int, rows: int, width: int) -> Array:
    return buffer[start : start + rows * width].reshape(rows, width)


@kernel()
def forward(params: Array, layers: Array, activations: Array, rows: int) -> None:
    """A batch whose features are in place. Each layer's outputs are one (rows, width) block."""
    for layer in range(len(layers)):
        start, inputs, outputs = (
            layers[layer, WEIGHTS],
            layers[layer, INPUTS],
            layers[layer, OUTPUTS],
        )
        y = block(activations, layers[layer, WRITES] * rows, rows, outputs)
        x = block(activations, layers[layer, READS] * rows, rows, inputs)
        np.dot(x, block(params, start, inputs, outputs), y)
        bias = params[start + inputs * outputs :]
        if layer < len(layers) - 2:
            for r in range(rows):
                for j in range(outputs):
                    y[r, j] = tanh(y[r, j] + bias[j])
        else:
            for r in range(rows):
                for j in range(outputs):
                    y[r, j] += bias[j]


@kernel()
def backward(
    params: Array, layers: Array, activations: Array, deltas: Array, grads: Array, rows: int
) -> None:
    """From the heads' deltas to every layer's gradient. `deltas` is laid out as `activations`."""
    spare = (layers[-1, WRITES] + 1) * rows
    for layer in range(len(layers) - 1, -1, -1):
        start, inputs, outputs = (
            layers[layer, WEIGHTS],
            layers[layer, INPUTS],
            layers[layer, OUTPUTS],
        )
        reads = layers[layer, READS] * rows
        delta = block(deltas, layers[layer, WRITES] * rows, rows, outputs)
        np.dot(
            block(activations, reads, rows, inputs).T, delta, block(grads, start, inputs, outputs)
        )
        bias = grads[start + inputs * outputs :]
        for j in range(outputs):
            bias[j] = 0
        for r in range(rows):
            for j in range(outputs):
                bias[j] += delta[r, j]
        if reads == 0:
            continue
        # A shared trunk hears from the value head first, and then adds the action head's part.
        adds = layer == len(layers) - 2 and layers[layer, READS] == layers[-1, READS]
        target = spare if adds else reads
        np.dot(delta, block(params, start, inputs, outputs).T, block(deltas, target, rows, inputs))
        x, below, extra = activations[reads:], deltas[reads:], deltas[spare:]
        if adds:
            for i in range(rows * inputs):
                below[i] += extra[i] * (F(1) - x[i] * x[i])
        else:
            for i in range(rows * inputs):
                below[i] *= F(1) - x[i] * x[i]


@kernel(counted=False)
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

    `indices` are some of a minibatch's `rows`, and their share of its means is added to `totals`.
    `targets` holds each row's old log-prob and advantage.
    """
    clip, bonus = settings[CLIP], settings[ENTROPY_COEF] / rows
    log_width, gaussian = 0.0, 0
    for c in range(columns.shape[1]):
        if columns[CHOICES, c] == 0:
            log_width += log_stds[gaussian] + math.log(columns[SCALE, c]) + LOG_ROOT_TWO_PI
            std_grads[gaussian] = -bonus * len(indices)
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
        weight = 0.0 if stopped else -ratio * advantage / rows
        for k in range(output):
            deltas[r, k] = weight * deltas[r, k] - bonus * entropy_terms[k]
        output, gaussian = 0, 0
        for c in range(columns.shape[1]):
            if columns[CHOICES, c] == 0:
                std_grads[gaussian] += weight * (kept[output] * kept[output] - 1)
                output, gaussian = output + 1, gaussian + 1
            output += int(columns[CHOICES, c])
        totals[POLICY_LOSS] -= (clipped if stopped else ratio) * advantage / rows
        totals[ENTROPY] += entropy / rows
        totals[KL] += (ratio - 1 - log_ratio) / rows
        totals[CLIP_FRACTION] += (clipped != ratio) / rows


@kernel()
def gradient(
    params: Array,
    layers: Array,
    columns: Array,
    indices: Array,
    all_rows: int,
    features: Array,
    actions: Array,
    masks: Array,
    targets: Array,
    settings: Array,
    activations: Array,
    deltas: Array,
    grads: Array,
    totals: Array,
) -> None:
    """The part of PPO's gradient on `all_rows` rows that comes from those in `indices`.

    `targets` is (old log-prob, advantage, scaled return).
    """
    rows, width = len(indices), features.shape[1]
    gathered = block(activations, 0, rows, width)
    for r in range(rows):
        for j in range(width):
            gathered[r, j] = features[indices[r], j]
    forward(params, layers, activations, rows)
    head, critic = layers[-2, WRITES] * rows, layers[-1, WRITES] * rows
    stds = layers[-1, WEIGHTS] + layers[-1, INPUTS] + 1
    loss_gradient(
        block(activations, head, rows, layers[-2, OUTPUTS]),
        block(deltas, head, rows, layers[-2, OUTPUTS]),
        params[stds:], grads[stds:], columns, indices, all_rows, actions, masks, targets, settings,
        totals, deltas[critic + rows :],
    )  # fmt: skip
    for r in range(rows):
        error = activations[critic + r] - targets[indices[r], 2]
        deltas[critic + r] = 2 * settings[VALUE_COEF] * error / all_rows
        totals[VALUE_LOSS] += float(error) * float(error) / all_rows
    backward(params, layers, activations, deltas, grads, rows)


def _swap_if(_: Any, row: Any, old: Any, new: Any) -> Any:
    """If `row[0]` is `old`, make it `new` and return True, in one step for all threads."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = context.make_array(signature.args[0])(context, builder, args[0]).data
        return builder.extract_value(builder.cmpxchg(first, args[1], args[2], "seq_cst"), 1)

    return numba.boolean(row, numba.int64, numba.int64), generate


swap_if: Any = intrinsic(_swap_if)


@kernel()
def share_gradient(
    board: Array, order: Array, data: Any, buffers: Any, rows: int, parts: int
) -> None:
    """Work on the gradient of `order[:rows]`, in parts that any thread may take.

    The leader posts the parts, and returns with their sum in the first one's buffers. A helper
    gives no `parts`, and serves until the board is closed. Threads watch the board and never
    sleep, since waking one takes as long as a small part.
    """
    params, layers, columns, features, actions, masks, targets, settings = data
    activations, deltas, grads, totals = buffers
    for k in range(parts):
        board[k, FIRST], board[k, LAST] = rows * k // parts, rows * (k + 1) // parts
        board[k, ROWS] = rows
        swap_if(board[k], DONE, POSTED)
    looks = 0
    while looks < (parts or IDLE_LOOKS):
        # From opposite ends, so that a part's buffers tend to stay in one core's cache.
        k = looks if parts else len(board) - 1 - looks % len(board)
        looks += 1
        if swap_if(board[k], POSTED, TAKEN):
            for i in range(totals.shape[1]):
                totals[k, i] = 0
            gradient(
                params, layers, columns, order[board[k, FIRST] : board[k, LAST]], board[k, ROWS],
                features, actions, masks, targets, settings,
                activations[k], deltas[k], grads[k], totals[k],
            )  # fmt: skip
            swap_if(board[k], TAKEN, DONE)
            looks = looks if parts else 0
        elif board[k, STATE] == CLOSED:
            return
    for k in range(parts):
        while not swap_if(board[k], DONE, DONE):
            pass
    for k in range(1, parts):
        for i in range(grads.shape[1]):
            grads[0, i] += grads[k, i]
        for i in range(totals.shape[1]):
            totals[0, i] += totals[k, i]


@kernel("reassoc")
def adam(
    params: Array,
    grads: Array,
    moments: Array,
    step: int,
    lr: float,
    settings: Array,
    totals: Array,
) -> None:
    """Clip the gradient's norm and take one step, as `torch.optim.Adam` does."""
    squares = 0.0
    for i in range(len(grads)):
        squares += np.float64(grads[i]) * grads[i]
    norm = math.sqrt(squares)
    totals[GRAD_NORM] += norm
    shrink = F(settings[MAX_GRAD_NORM] / (norm + 1e-6))
    shrink = F(1) if shrink > 1 else shrink
    rate = F(lr / (1 - math.pow(BETA1, float(step))))
    correction = F(1 / math.sqrt(1 - math.pow(BETA2, float(step))))
    first, second = moments[0], moments[1]
    for i in range(len(params)):
        g = grads[i] * shrink
        m = F(BETA1) * first[i] + F(1 - BETA1) * g
        v = F(BETA2) * second[i] + F(1 - BETA2) * g * g
        # A weight that gets no gradient would decay into denormal numbers, which are very slow.
        first[i] = F(0) if abs(m) < F(1e-30) else m
        second[i] = F(0) if v < F(1e-30) else v
        params[i] -= rate * m / (np.sqrt(v) * correction + F(EPSILON))
