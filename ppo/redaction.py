"""Keep secrets, such as the key of an environment's service, out of files and messages."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

SECRET = "<secret>"  # stands in a file for a value that the user must give again
# A name is a secret's by its last words, so `api_key` is one and `sort_key` or `key_file` is not.
SECRET_NAME = re.compile(
    r"(pass(word|wd|phrase|code)|pwd|secret|credential|authori[sz]ation|(^|_)o?auth|cookie|bearer)s?$"
    r"|(api|access|secret|private|licen[cs]e|auth|app|client|account|service|session|subscription"
    r"|signing|encryption|master|consumer|admin|ssh|aws|azure|openai|anthropic|wandb|hf)_?keys?(_id)?$"
    r"|token$"
)
# Those of a language model's vocabulary, or of a board.
PLAIN_NAME = re.compile(r"(^|_)(pad|[be]os|unk|sep|cls|mask|start|end|stop|empty|player)_?token$")
NAMED_TEXT = re.compile(r"""(?<![\w-])([\w-]+)(["']?\s*[:=]\s*b?)(["'])((?:\\.|(?!\3).)+)""")
NAMED_IN_URL = re.compile(r"""(?<=[?&;])([\w-]+)(=)()([^\s&;'"]+)""")
URL_PASSWORD = re.compile(r"(?<=://)([^\s/:@]*:)[^\s/@]+(?=@)")
ORDINARY_TEXT = re.compile(r".{0,5}|[a-z]{,11}")  # which a message may have for another reason
SMALL_NUMBERS = 1000  # such as the secret of a guessing game
MOST_ITEMS = 1000  # a longer list is a data set

_known: set[str] = set()


def is_secret(name: object, value: object) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", str(name)).lower().rstrip("_0123456789")
    if not SECRET_NAME.search(words) or PLAIN_NAME.search(words):
        return False
    return any(map(_could_be_secret, _leaves(value)))


def redacted(value: Any) -> Any:
    """Plain data with `SECRET` in place of each secret, at any depth."""
    if isinstance(value, dict):
        return {k: SECRET if is_secret(k, inner) else redacted(inner) for k, inner in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(redacted, value))
    return _without_named(value) if isinstance(value, str) else value


def remember_secrets(value: object) -> None:
    """So that a message which quotes one without its name doesn't show it either."""
    if isinstance(value, Mapping):
        for name, inner in value.items():
            if is_secret(name, inner):
                _known.update(leaf for leaf in _leaves(inner) if isinstance(leaf, str))
            else:
                remember_secrets(inner)
    elif isinstance(value, list | tuple) and len(value) <= MOST_ITEMS:
        for inner in value:
            remember_secrets(inner)


def redacted_message(text: str, further_secrets: Iterable[str] = ()) -> str:
    for secret in sorted([*_known, *further_secrets], key=len, reverse=True):
        text = text if ORDINARY_TEXT.fullmatch(secret) else text.replace(secret, SECRET)
    return _without_named(text)


def missing_secrets(value: object, name: str) -> list[str]:
    """The names of the parts of `value` that have been redacted."""
    if isinstance(value, dict):
        return [found for key, inner in value.items() for found in missing_secrets(inner, key)]
    if isinstance(value, list | tuple):
        return [found for inner in value for found in missing_secrets(inner, name)]
    return [name] if isinstance(value, str) and SECRET in value else []


def with_secrets(stored: Any, given: Any) -> Any:
    """`given`. Arguments that lack a secret keep the rest, so that it can be given alone."""
    if not (isinstance(stored, dict) and isinstance(given, dict) and missing_secrets(stored, "")):
        return given
    return stored | {key: with_secrets(stored.get(key), inner) for key, inner in given.items()}


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _leaves(inner)
    else:
        yield value


def _could_be_secret(leaf: object) -> bool:
    if isinstance(leaf, int):
        return abs(leaf) >= SMALL_NUMBERS
    return isinstance(leaf, str | bytes) and leaf not in ("", b"", "...")


def _without_named(text: str) -> str:
    def hide(found: re.Match[str]) -> str:
        name, between, quote, value = found.groups()
        inner = SECRET if is_secret(name, value) else NAMED_TEXT.sub(hide, value)
        return name + between + quote + inner

    for pattern in (NAMED_TEXT, NAMED_IN_URL):
        text = pattern.sub(hide, text)
    return URL_PASSWORD.sub(rf"\1{SECRET}", text)
