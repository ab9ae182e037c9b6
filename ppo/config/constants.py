"""Numbers that are no settings, and on which the networks and the kernels must agree."""

import math

ADAM_BETA1, ADAM_BETA2, ADAM_EPSILON = 0.9, 0.999, 1e-5
FEATURE_CLIP = 10.0  # of a standardized observation
LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)

# What both engines measure at each gradient step.
UPDATE_METRICS = "policy_loss", "value_loss", "entropy", "kl", "clip_fraction", "grad_norm"
