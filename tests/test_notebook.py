"""The quickstart notebook, in a real kernel."""

import re

import nbformat
import pytest
from conftest import ROOT
from nbclient import NotebookClient

# Beyond the notebook's own cells: a class from a cell must reach the workers.
EXTRA = """
import toys
class Mine(toys.Match): pass
print("mine", ppo.train(Mine, steps=10_000, seed=0, workers=2, quiet=True).eval_return)
ppo.evaluate(run.policy, episodes=1, max_episode_steps=10, render=True)
"""


@pytest.mark.slow
def test_the_quickstart_solves_cartpole(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'tests'}")
    notebook = nbformat.read(ROOT / "examples/quickstart.ipynb", 4)
    notebook.cells.append(nbformat.v4.new_code_cell(EXTRA))
    NotebookClient(notebook, timeout=200).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "".join(output.get("text", "") for output in outputs)
    shown = [output.get("data", {}) for output in outputs]
    assert float(re.search(r"mean return: ([\d.]+)", text)[1]) >= 475
    assert float(re.search(r"my policy's return: ([\d.]+)", text)[1]) >= 200
    assert "mine 5.0" in text and "\r" not in text
    assert any("image/png" in data for data in shown)
    assert any("data:image/gif;base64,R0lGOD" in data.get("text/html", "") for data in shown)
    assert any("<progress" in data.get("text/html", "") for data in shown)
