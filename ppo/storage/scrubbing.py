"""Take the secrets out of what a run's record copies: source files, the command and the log.

Nothing reads these back, so unlike a setting they may lose whatever merely looks like a key.
"""

import ast
import functools
import io
import os
import re
import shlex
import tokenize
import warnings
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from ppo.redaction import SECRET, is_secret, redacted_message
from ppo.utils.importing import split_name

KEY_SHAPES = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*?)-----END [A-Z ]*PRIVATE KEY-----"
    r"|(?:(?<=Bearer )|(?<=Basic ))(?=[a-z]*[^a-z\s])[\w.~+/=-]{8,}"
    r"|\b(?:sk|pk|rk|hf|gh[pousr]|github_pat|glpat|xox[a-z])[-_](?=[\w-]*[A-Z\d])[\w-]{16,}"
    r"|\b(?:AKIA|ASIA|AIza|eyJ)[\w.-]{16,}"
    r"|(?<![A-Za-z\d])(?=(?:\d*[A-Za-z]+\d){3})[A-Za-z\d]{24,}"
    r"|(?<=://)[^\s/:@'\"{]{8,}(?=@)"  # a token in place of a URL's user
)
UNQUOTED = re.compile(r"""(?<![\w-])([\w-]+) *[:=] *(?=([^\s"'&;,{<(\[][^\s"'&;,]{3,}))""")
KEYLIKE = re.compile(r"(?=.*\d)(?![a-z_]+\d$)\S{8,}")  # which makes a secret of any `key`
ANY_KEY = "0123456789"
LOOKUPS = "get", "getenv", "pop", "setdefault"  # whose first argument names what is looked up
PROSE = {"COMMENT", "STRING", "FSTRING_MIDDLE"}


class Scrubber:
    """A secret that it has met once is hidden wherever it comes again, as in an error's text."""

    def __init__(self) -> None:
        variables = {k: v for k, v in os.environ.items() if k not in ("PWD", "OLDPWD")}
        self._met = {value for name, value in variables.items() if _is_secret(name, value)}

    def text(self, text: str) -> str:
        text = KEY_SHAPES.sub(SECRET, redacted_message(text, self._met))
        for found in reversed(list(UNQUOTED.finditer(text))):
            if _is_secret(found[1], found[2]):
                text = text[: found.start(2)] + SECRET + text[found.end(2) :]
        return text

    def code(self, code: str) -> str:
        """Python, which JSON also is. What doesn't parse is scrubbed as text."""
        try:
            code, secrets, prose = _parsed(code)
        except (SyntaxError, ValueError, RecursionError, tokenize.TokenError):
            return self.text(code)
        self._met |= secrets
        for text in sorted(prose, key=len, reverse=True):
            if (scrubbed := self.text(text)) != text:
                code = code.replace(text, scrubbed)
        return code

    def command(self, words: Sequence[str]) -> str:
        return shlex.join(self._word(word, before) for before, word in pairwise(["", *words]))

    def _word(self, word: str, before: str) -> str:
        flag = found[0] if (found := re.match(r"[\w.-]+=", word)) else ""
        name, value = flag[:-1] or before * before.startswith("-"), word.removeprefix(flag)
        if _is_secret(name, value) and not value.startswith("--"):
            self._met.add(value)
            return flag + SECRET
        code = split_name(value)[1]  # a wrapper has arguments
        return self.text(word.removesuffix(code) + self.code(code))


@functools.lru_cache(maxsize=32)  # the runs of a study name the same files
def _parsed(code: str) -> tuple[str, set[str], set[str]]:
    """The code without its secret literals, their values, and its comments and strings."""
    with warnings.catch_warnings(action="ignore"):
        secrets = list(_secret_literals(ast.parse(code)))
    code = _without(secrets, code)
    tokens = tokenize.generate_tokens(io.StringIO(code).readline)
    prose = {token.string for token in tokens if tokenize.tok_name[token.type] in PROSE}
    return code, {str(node.value) for node in secrets if isinstance(node, ast.Constant)}, prose


def _without(literals: list[ast.expr], code: str) -> str:
    data = code.encode()  # in which a node's columns are counted
    lines = [0, 0, *accumulate(map(len, data.splitlines(keepends=True)))]
    spans = {
        (lines[one.lineno] + one.col_offset, lines[one.end_lineno or 0] + (one.end_col_offset or 0))
        for one in literals
    }
    for start, end in sorted(spans, reverse=True):
        data = data[:start] + f'"{SECRET}"'.encode() + data[end:]
    return data.decode()


def _is_secret(name: str, value: object) -> bool:
    is_key = name.lower().endswith("key") and isinstance(value, str) and KEYLIKE.fullmatch(value)
    return bool(is_key) or is_secret(name, value)


def _secret_literals(tree: ast.AST) -> Iterator[ast.expr]:
    pairs = [(_name(name), value) for node in _nodes(tree) for name, value in _bindings(node)]
    # A variable that is passed as a secret holds one.
    passed = {_name(value): name for name, value in pairs if is_secret(name, SECRET)}
    for name, value in pairs:
        if name and _is_secret(name := passed.get(name, name), ANY_KEY):
            literals = _literals(value, in_call=False)
            yield from (one for one in literals if _is_secret(name, getattr(one, "value", SECRET)))


def _nodes(node: ast.AST) -> Iterator[ast.AST]:
    """But for those inside f-strings, whose places Python 3.11 gets wrong."""
    yield node
    for child in () if isinstance(node, ast.JoinedStr) else ast.iter_child_nodes(node):
        yield from _nodes(child)


def _bindings(node: ast.AST) -> Iterator[tuple[object, ast.expr | None]]:
    """Each way in which Python gives a name to a value."""
    match node:
        case ast.Assign([ast.Tuple(names)], ast.Tuple(values)) | ast.Dict(names, values):
            yield from zip(names, values, strict=False)
        case ast.Assign(targets, value):
            yield from ((target, value) for target in targets)
        case ast.AnnAssign() | ast.AugAssign() | ast.NamedExpr():
            yield node.target, node.value
        case ast.keyword(name, value):
            yield name, value
        case ast.arguments():
            positional = reversed([*node.posonlyargs, *node.args])
            yield from zip(positional, reversed(node.defaults), strict=False)
            yield from zip(node.kwonlyargs, node.kw_defaults, strict=True)
        case ast.Call(setter, [*_, name, value]) if _name(setter) in ("setattr", "set_attr"):
            yield name if isinstance(name, ast.Constant) else "key", value
        case ast.Compare(left, _, [right]):
            yield from [(left, right), (right, left)]
        case ast.Call(_, [ast.Constant() as key, value]) | ast.Tuple(
            [ast.Constant() as key, value]
        ):
            yield key, value
        case ast.Call(function, [value]):  # as in set_api_key("...")
            yield function, value
        case ast.FunctionDef(name, body=[*_, ast.Return(value)]):
            yield name, value


def _name(node: object) -> str:
    match node:
        case str(name) | ast.Name(name) | ast.Attribute(_, name) | ast.arg(name):
            return name
        case ast.Constant(str(name)) | ast.Subscript(_, ast.Constant(str(name))):
            return name
    return ""


def _literals(node: ast.AST | None, in_call: bool) -> Iterator[ast.expr]:
    """Those that a value is made of, but no key to look it up by, nor a call's sizes and words."""
    match node:
        case ast.Constant(value) if in_call:
            yield from [node] * bool(isinstance(value, str | bytes) and len(value) > 5)
        case ast.Constant() | ast.JoinedStr():
            yield node
        case ast.Call(function, arguments, keywords) if _name(function) in LOOKUPS:
            for default in [*arguments[1:], *keywords]:
                yield from _literals(default, in_call)
        case ast.AST() if not isinstance(node, ast.Subscript):
            for part in ast.iter_child_nodes(node):
                yield from _literals(part, in_call or isinstance(node, ast.Call))
