"""What a group of environments is doing, readable from another process after a crash or hang."""

import ctypes

IDLE, BUILD, RESET, STEP, CALL, CLOSING = range(6)
# Before a step, the parent sets `step` and `max_restarts`. It alone writes `stop`.
FIELDS = "env", "phase", "step", "restarts", "max_restarts", "stop", "wanted_workers"


class Status(ctypes.Structure):
    """Quicker to set than an array. It fills a cache line, so workers don't slow each other."""

    _fields_ = (*((name, ctypes.c_int64) for name in FIELDS), ("padding", ctypes.c_int64 * 9))
