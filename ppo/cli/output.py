"""With --json, standard output holds one JSON object and nothing else."""

import json
import math
import os
import sys
from collections.abc import Callable
from typing import Any


def reserve_stdout() -> Callable[[dict[str, Any]], None]:
    """Send all output to standard error, and return the function that prints the result.

    It is never put back: output that C code has buffered would land after the JSON.
    """
    sys.stdout.flush()
    reserved = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def print_result(result: dict[str, Any]) -> None:
        strict = {
            k: None if isinstance(v, float) and math.isnan(v) else v for k, v in result.items()
        }
        with reserved:
            print(json.dumps(strict, allow_nan=False), file=reserved)

    return print_result
