"""ONNX Runtime, without the telemetry that it would send to its maker.

That must be turned off before the runtime is loaded, so import this module before any that may.
"""

import os
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def session_for(model: bytes) -> Any:
    """On one thread, and silent: its errors are raised as well."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
