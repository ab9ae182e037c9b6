"""With --json, standard output holds one JSON object and nothing else."""

import json
import math
import os
import sys
from collections.abc import Callable, Mapping

from ppo.interfaces import Settings


def reserve_stdout(given: Settings) -> Callable[[Mapping[str, object]], None] | None:
    """Take --json from `given`. If it is there, return the function that prints the result.

    All other output then goes to standard error, for good: if it were put back, output that C
    code has buffered would land after the JSON.
    """
    if not given.pop("json", False):
        return None
    sys.stdout.flush()
    reserved = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def print_result(result: Mapping[str, object]) -> None:
        strict = {
            k: None if isinstance(v, float) and math.isnan(v) else v for k, v in result.items()
        }
        with reserved:
            print(json.dumps(strict, allow_nan=False), file=reserved)

    return print_result
