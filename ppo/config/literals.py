"""Arguments as text, where TOML would change them: tuples, paths, None, numbers as keys."""

import ast
import contextlib
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from ppo.interfaces import Settings
from ppo.redaction import SECRET, is_secret, redacted
from ppo.utils.importing import PLACEHOLDER


def recorded(arguments: Settings) -> Settings | str:
    """The arguments as they are if TOML can hold them, and else as a Python literal."""
    plain = {key: _plain(value) for key, value in arguments.items()}
    return plain if _fits_toml(plain) else repr(plain)


def for_files(value: Any) -> Any:
    """Recorded settings or arguments, without their secrets."""
    if isinstance(value, dict):
        return {k: SECRET if is_secret(k, v) else for_files(v) for k, v in value.items()}
    if isinstance(value, str) and value.startswith("{"):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            arguments = read_literal(value)
            hidden = redacted(arguments)
            return value if hidden == arguments else repr(hidden)
    return redacted(value)


def read_literal(text: str) -> object:
    """A Python literal, which may hold `Path("...")`, `inf` and `nan`. No code is run."""
    return ast.literal_eval(_Constants().visit(ast.parse(text, mode="eval")))


def loosely(value: object) -> object:
    """With lists for tuples and text for paths, for comparing."""
    if isinstance(value, dict):
        return {key: loosely(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(loosely, value))
    return str(value) if isinstance(value, Path) else value


def _plain(value: object) -> object:
    """`value` in Python's own types, with a placeholder for each part that has none."""
    if isinstance(value, dict):
        return {_plain(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if isinstance(value, os.PathLike | np.generic):
        return Path(value) if isinstance(value, os.PathLike) else value.item()
    if value is None or type(value) in (str, int, float, bool):
        return value
    return f"{PLACEHOLDER}{type(value).__name__}>"


def _fits_toml(value: object) -> bool:
    if isinstance(value, dict):
        return all(type(key) is str and _fits_toml(inner) for key, inner in value.items())
    return (
        all(map(_fits_toml, value)) if type(value) is list else isinstance(value, str | float | int)
    )


class _Constants(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_path = ast.unparse(node.func) in ("Path", "PosixPath", "WindowsPath")
        if not is_path or node.keywords:
            return node
        return ast.Constant(Path(*map(ast.literal_eval, node.args)))  # type: ignore[arg-type]

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(getattr(math, node.id)) if node.id in ("inf", "nan") else node
