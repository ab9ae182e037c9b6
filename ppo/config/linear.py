"""A schedule that a run's settings can hold as text, so that the run resumes without its file."""

import re
from dataclasses import dataclass

from ppo.utils.importing import PLACEHOLDER


@dataclass(frozen=True)
class Linear:
    """From `first` down to zero."""

    first: float

    def __call__(self, progress: float) -> float:
        return self.first * (1 - progress)

    def __str__(self) -> str:
        # A release that doesn't know this text takes it for a function that must be given again.
        return f"{PLACEHOLDER}linear from {self.first!r}>"


def revived(value: object) -> object:
    """The schedule that `value` is the text of, or else `value`."""
    pattern = rf"{PLACEHOLDER}linear from (\d+(?:\.\d+)?(?:e[-+]?\d+)?)>"
    found = re.fullmatch(pattern, value) if isinstance(value, str) else None
    return Linear(float(found[1])) if found else value
