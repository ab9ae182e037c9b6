"""Numbers that are no settings, and on which the networks and the kernels must agree."""

import math

ADAM_BETA1, ADAM_BETA2, ADAM_EPSILON = 0.9, 0.999, 1e-5
# The quintic that Muon applies to a matrix's singular values, and how many times.
NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS, SMALLEST_NORM = (3.4445, -4.775, 2.0315), 5, 1e-12
MUON_STEP_SIZE = 0.4  # the root mean square of a step, in units of the learning rate
MUON_DECAY = 0.2
MUON_STRIP = 128  # columns taken at once: the cost of a whole layer would grow with its width cubed
FEATURE_CLIP = 10.0  # of a standardized observation
LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)

# What both engines measure at each gradient step.
UPDATE_METRICS = "policy_loss", "value_loss", "entropy", "kl", "clip_fraction", "grad_norm"
