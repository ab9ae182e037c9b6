"""Plots and TensorBoard."""

import csv
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from conftest import SMALL
from PIL import Image
from toys import Match

import ppo
from ppo import InputError
from ppo.cli.main import main

pytestmark = pytest.mark.usefixtures("no_curve")


def write_run(folder, returns, delimiter=","):
    Path(folder).mkdir(parents=True)
    with open(f"{folder}/metrics.csv", "w", newline="") as file:
        rows = [(10 * k, k / 2, value) for k, value in enumerate(returns, 1)]
        csv.writer(file, delimiter=delimiter).writerows(
            [("steps", "seconds", "episode_return"), *rows]
        )


def test_a_run_is_drawn_as_it_is_and_several_as_their_middle_with_a_band():
    write_run("one", ["", 1, 3, "2.5"], delimiter=";")
    for k, slope in enumerate([-50, 1, 3, 100]):
        write_run(f"many/{k}", slope * np.arange(1, 4 + k))
    (axes,) = ppo.plot("one", "many").axes
    one, many = (line.get_xydata().tolist() for line in axes.lines)
    assert one == [[20, 1], [30, 3], [40, 2.5]]
    assert many[0] == [10, 2] and many[-1] == [30, 6]  # as far as all four go
    (band,) = axes.collections
    assert band.get_paths()[0].contains_point((20, 4))
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["one", "many (4 runs)"]
    smoothed = ppo.plot("one", x="seconds", smooth=2).axes[0].lines[0]
    assert smoothed.get_xydata().tolist() == [[1, 1], [1.5, 2], [2, 2.75]]


def test_the_command_writes_png_and_svg_in_which_labels_stay_text(monkeypatch):
    monkeypatch.setattr("ppo.runs.signals.SignalGuard.owns_process", False)
    monkeypatch.setattr("ppo.cli.main._prepare_to_exit", lambda: None)
    run, label = ppo.train(Match, steps=256, **SMALL), "_<b>$x$ & y"
    for words in ([], [str(run.dir), "--metric", "kl", "info_is_success", "--labels", label]):
        monkeypatch.setattr(sys, "argv", ["ppo", "plot", *words, *["--out", "a.svg"] * bool(words)])
        assert main() == 0
    assert Image.open("plot.png").size == (1650, 1080)
    assert {label, "Success rate", "Match"} <= set(ElementTree.parse("a.svg").getroot().itertext())
    assert run.plot()._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "options, named",
    [
        ({"metric": "episode_retrun"}, "Did you mean episode_return"),
        ({"out": "plot.doc"}, ".png or .svg"),
        ({"labels": ["a", "b"]}, "2 labels for 1 runs"),
        ({"x": "hours"}, "steps, seconds"),
    ],
)
def test_a_wrong_plot_is_refused(options, named):
    write_run("run", [1, 2])
    with pytest.raises(InputError, match=named):
        ppo.plot("run", **options)


def test_tensorboard_reads_back_each_row_once_even_after_work_is_undone():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = ppo.train(Match, steps=320, pause_at=128, tensorboard=True, **SMALL)
    saved = (run.dir / "last.safetensors").read_bytes()
    ppo.train(resume=run.dir, pause_at=256, quiet=True)
    (run.dir / "last.safetensors").write_bytes(saved)  # as a kill before the next save leaves it
    run = ppo.train(resume=run.dir, quiet=True)
    events = EventAccumulator(str(run.dir)).Reload()
    assert len(events.Tags()["scalars"]) == len(run.metrics.columns) - 1
    for tag, column in [("episode/return", "episode_return"), ("learner/kl", "kl")]:
        assert [event.step for event in events.Scalars(tag)] == [64, 128, 192, 256, 320]
        assert [e.value for e in events.Scalars(tag)] == pytest.approx(run.metrics[column])


@pytest.mark.parametrize(
    "package, use",
    [
        ("tensorboard", lambda: ppo.train(Match, tensorboard=True)),
        ("optuna", lambda: ppo.tune(Match)),
    ],
)
def test_a_missing_extra_is_named_before_any_work(package, use, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=f'pip install "{package}"'):
        use()
    assert not Path("checkpoints").exists()
