"""The docs are true: their examples run, their commands parse, and their links lead somewhere."""

import importlib
import re
import shlex

import pytest
from conftest import ROOT

import ppo
from docs import make_reference

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run(page, no_curve):
    if page.name == "export.md":
        ppo.export(ROOT / "checkpoints/cartpole.safetensors", "policy.onnx")
    exec("\n".join(examples(page)), {"__name__": "__main__"})


def test_every_command_has_the_flags_that_the_docs_give_it():
    pattern = r"^ {4}(?:ppo (\w+)|.* (train|evaluate)\.py)(.*)"
    found = [m for page in PAGES for m in re.findall(pattern, page.read_text(), re.MULTILINE)]
    assert len(found) > 20
    for command, script, words in found:
        parser = importlib.import_module(f"ppo.cli.{command or script}").make_parser("ppo")
        parser.read(shlex.split(words, comments=True))


@each_page
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("package", ["ppo", "ppo.nn", "ppo.episodes", "ppo.world"])
def test_the_api_page_lists_exactly_the_public_names(package):
    table = (ROOT / "docs/api.md").read_text().split(f"| In `{package}` |")[1].split("\n\n")[0]
    listed = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE)))
    module = importlib.import_module(package)
    assert sorted(listed) == sorted(module.__all__)
    assert all(callable(getattr(module, name)) for name in listed)


def test_the_reference_is_current():
    assert make_reference.PAGE.read_text() == make_reference.reference(), "run `make docs`"
