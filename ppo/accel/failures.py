"""Say in one line why torch can't make a graph of a step."""

import sysconfig
import traceback
from pathlib import Path

import numpy as np
import torch

LIBRARIES = (
    *(str(Path(path).parent) for path in (torch.__file__, np.__file__)),
    str(Path(torch.__file__).parents[1] / "onnx"),  # with which several packages' names begin
    *(str(Path(__file__).parents[1]), sysconfig.get_path("stdlib")),
)


class UncheckedError(Exception):
    """Raised before a call that needs code which has never been compared with the plain step."""


def reason_for(error: Exception) -> str:
    """The first line of torch's pages of explanation, and the last place in the user's code."""
    cause = getattr(error, "inner_exception", None) or _first_cause(error)
    stack = getattr(error, "real_stack", None) or traceback.extract_tb(error.__traceback__)
    places = [f"{f.filename}:{f.lineno}" for f in stack if not f.filename.startswith(LIBRARIES)]
    headline = str(cause).strip().partition("\n")[0].rstrip(".") or type(cause).__name__
    return ", at ".join([headline, *places[-1:]])


def _first_cause(error: BaseException) -> BaseException:
    is_wrapper = isinstance(error, torch.onnx.OnnxExporterError)
    return _first_cause(error.__cause__) if error.__cause__ and is_wrapper else error
