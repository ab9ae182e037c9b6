"""Programs written against a release keep working."""

import importlib
import inspect
import json

import pytest
from conftest import ROOT

from ppo.cli.main import COMMANDS

RELEASED = json.loads((ROOT / "tests/fixtures/surface.json").read_text())


def parameters(function):
    """As in a `def`, but with `=` alone for a default, since those may improve."""
    words = []
    for p in inspect.signature(function).parameters.values():
        if p.kind is p.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        words.append(stars + p.name + "=" * (p.default is not p.empty))
    return words


def positional(words):
    stars = [i for i, word in enumerate(words) if word.startswith("*")]
    return [word.rstrip("=") for word in words[: min(stars, default=None)]]


@pytest.mark.parametrize("package", list(RELEASED["python"]))
def test_released_calls_still_bind(package):
    for name, signature in RELEASED["python"][package].items():
        thing = importlib.import_module(package)
        for part in name.split("."):
            thing = getattr(thing, part)
        if signature is None:  # a property, or a class that users don't make
            continue
        then, now = signature.split(), parameters(thing)
        assert positional(now)[: len(positional(then))] == positional(then), name
        assert all(word in now or f"{word}=" in now for word in then if word != "*"), name
        assert all(word in then or word[0] == "*" or word[-1] == "=" for word in now), name


@pytest.mark.parametrize("command", list(RELEASED["flags"]))
def test_released_flags_still_exist(command):
    assert command in COMMANDS
    parser = importlib.import_module(f"ppo.cli.{command}").make_parser("ppo")
    assert set(RELEASED["flags"][command].split()) <= set(parser._option_string_actions)
