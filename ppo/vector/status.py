"""What a group of environments is doing, readable from another process after a crash or hang."""

from typing import Any

# Entries of a status. The parent alone writes STOP; the group writes the others.
ENV, PHASE, TICK, RESTARTS, STOP = range(5)
IDLE, BUILD, RESET, STEP, CALL = range(5)
# A whole cache line each, so that workers don't slow each other.
STATUS_BYTES = 128


def status_view(buffer: Any = None, index: int = 0) -> memoryview:
    """A memoryview, because setting an entry is several times quicker than in an array."""
    buffer = bytearray(STATUS_BYTES) if buffer is None else buffer
    return memoryview(buffer)[index * STATUS_BYTES : (index + 1) * STATUS_BYTES].cast("q")
