"""With --json, standard output holds one JSON object and nothing else."""

import json
import os
from collections.abc import Callable, Mapping

from ppo.errors import RunError
from ppo.interfaces import Settings


def reserve_stdout(given: Settings) -> Callable[[Mapping[str, object]], None] | None:
    """Take --json from `given`. If it is there, return the function that prints the result.

    All other output then goes to standard error, for good: if it were put back, output that C
    code has buffered would land after the JSON.
    """
    if not given.pop("json", False):
        return None
    print(end="", flush=True)
    reserved = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def print_result(result: Mapping[str, object]) -> None:
        # Strict JSON has no NaN or infinity, at any depth.
        strict = json.loads(json.dumps(result), parse_constant=lambda _: None)
        try:
            with reserved:
                print(json.dumps(strict), file=reserved)
        except OSError as error:
            raise RunError(f"can't print the result: {error.strerror}.") from None

    return print_result
