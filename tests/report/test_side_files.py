"""The files that a run keeps beside its checkpoints, whatever is done to them meanwhile."""

import csv
import math
import os
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ppo
from ppo.report.curve import draw_curve
from ppo.report.metrics import Metrics, MetricsFile, mean_by_key
from ppo.report.series import read_columns
from ppo.report.tensorboard_log import TensorBoardLog

PATH = Path("metrics.csv")
MISHAPS = {
    "deleted": Path.unlink,
    "emptied": lambda path: path.write_bytes(b""),
    "cut": lambda path: os.truncate(path, path.stat().st_size - 3),
    "saved again": lambda path: (
        Path("copy").write_bytes(path.read_bytes().replace(b",", b";")),
        Path("copy").replace(path),
    ),
}


def table(*rows):
    metrics = Metrics()
    for k, row in enumerate(rows, 1):
        metrics.append({"steps": 10 * k} | row)
    return metrics


def scalars():
    events = EventAccumulator(".").Reload()
    return {
        tag: [(event.step, event.value) for event in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_file_that_was_touched_is_written_whole(mishap):
    metrics = table({"kl": 0.5})
    writers = MetricsFile(PATH, metrics), TensorBoardLog(Path(), metrics)
    for writer in writers:
        writer.write()
    for path in list(Path().iterdir()):
        MISHAPS[mishap](path)
    metrics.append({"steps": 20, "kl": 0.25})
    for writer in writers:
        writer.write()
    assert PATH.read_text() == "steps,kl\n10,0.5\n20,0.25\n"
    assert scalars() == {"learner/kl": [(10, 0.5), (20, 0.25)]}


def test_a_file_left_alone_is_only_appended_to():
    file = MetricsFile(PATH, metrics := table({"kl": math.nan}))
    file.write()
    with PATH.open() as follower:
        metrics.append({"steps": 20, "kl": 1})
        file.write(sync=True)
        assert follower.read() == "steps,kl\n10,\n20,1.0\n"


def test_a_cell_set_after_its_row_was_written_reaches_both_files():
    metrics = table({"loss_drift": 1})
    writers = MetricsFile(PATH, metrics), TensorBoardLog(Path(), metrics)
    for steps in (20, 30):
        metrics.append({"steps": steps})
        for writer in writers:
            writer.write()
        metrics.set_last("eval_return", steps / 10)
        for writer in writers:
            writer.write()
    assert PATH.read_text() == "steps,loss_drift,eval_return\n10,1.0,\n20,,2.0\n30,,3.0\n"
    assert scalars() == {"loss/drift": [(10, 1)], "eval/return": [(20, 2), (30, 3)]}


def test_every_bad_file_is_kept(capsys):
    for text in "abc":
        PATH.write_text(text)
        MetricsFile(PATH, Metrics()).read(10)
    kept = {path.name: path.read_text() for path in Path().iterdir()}
    assert kept == {"metrics.old.csv": "a", "metrics.old-2.csv": "b", "metrics.old-3.csv": "c"}
    assert "kept as metrics.old-3.csv" in capsys.readouterr().err


def test_rows_behind_a_bad_line_are_not_lost_without_a_word(capsys):
    PATH.write_text(text := "steps,kl\n30,1\n20,#N/A\n10,1\n")
    MetricsFile(PATH, Metrics()).read(30)
    assert "line 3" in capsys.readouterr().err and Path("metrics.old.csv").read_text() == text


def test_an_unreadable_file_is_a_warning(capsys, monkeypatch):
    def deny(*_):
        raise PermissionError(13, "Permission denied")

    PATH.mkdir()
    MetricsFile(PATH, Metrics()).read(10)
    assert "can't read metrics.csv: Is a directory" in capsys.readouterr().err
    PATH.rmdir()
    PATH.write_text("steps,kl\n10,1\n")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", deny)
        patch.setattr(Path, "rename", deny)
        MetricsFile(PATH, Metrics()).read(10)
    assert "can't read metrics.csv: Permission denied" in capsys.readouterr().err


def test_any_name_keeps_its_column_across_a_resume():
    names = ["a\nb", "a\rb", 'a"b', "a,b;c\td", "=1+1", "-x", "a\udc80", "a\udc81", "a", "a ", "é"]
    row = {name: float(k) for k, name in enumerate(names)}
    MetricsFile(PATH, table(row)).write()
    file = MetricsFile(PATH, metrics := Metrics())
    file.read(10)
    metrics.append({"steps": 20} | row)
    file.write()
    TensorBoardLog(Path(), metrics).write()
    header, *lines = csv.reader(PATH.read_text(encoding="utf-8").splitlines())
    assert len(lines) == 2 and len(header) == 1 + len(names) == 1 + len(scalars())
    assert not any(name.startswith(("=", "-")) for name in header)
    for name, value in row.items():
        assert metrics[name] == read_columns(Path(), "steps", name)[1].tolist() == [value, value]


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_no_part_of_a_name_is_a_formula_whichever_sign_splits_the_line(separator):
    names = ["a;=1+1;", 'b;"=1"', "c; @SUM(1)", "d\t=1+1\t", "e,=1", "-f", "g;h"]
    MetricsFile(PATH, metrics := table(dict.fromkeys(names, 1.0))).write()
    header = PATH.read_text().splitlines()[0]
    (cells,) = csv.reader([header], delimiter=separator)
    assert not [cell for cell in cells if cell.lstrip(' "').startswith(tuple("=+-@"))]
    assert header.endswith(',"g;h"') and all(metrics[name] == [1] for name in names)


def test_means_of_keys_that_few_infos_have_cost_one_look_each():
    class Key(str):
        looks = 0

        def __hash__(self):
            Key.looks += 1
            return super().__hash__()

    means = mean_by_key([{Key(k): k, "all": k} for k in range(200)])
    assert Key.looks < 2000 and means["7"] == 7 and means["all"] == 99.5


def scored_run(folder, score):
    Path(folder).mkdir(parents=True)
    rows = [{"episode_return": k, "eval_return": score * k} for k in range(1, 5)]
    rows[0]["eval_return"] = rows[2]["eval_return"] = math.nan
    MetricsFile(Path(folder) / PATH, metrics := table(*rows)).write()
    return metrics


def test_scores_are_drawn_beside_the_training_return(monkeypatch):
    drawn = []
    monkeypatch.setattr("ppo.report.chart.Chart.write", lambda self, *_, **__: drawn.append(self))
    draw_curve(scored_run("one", 10), "title", Path("curve.png"))
    for k, score in enumerate([0, 9, 11, 500]):
        scored_run(f"set/{k}", score)
    for figure in (*drawn, ppo.plot("one"), ppo.plot("set")):
        training, evaluation = figure.axes[0].lines
        assert training.get_ydata().tolist() == [1, 2, 3, 4]
        assert evaluation.get_xydata().tolist() == [[20, 20], [40, 40]]
        assert figure.axes[0].get_legend().get_texts()[-1].get_text() == "evaluation"
    assert drawn and len(ppo.plot("one", metric="eval_return").axes[0].lines) == 1
    scored_run("unscored", math.nan)
    assert not ppo.plot("unscored").axes[0].get_legend()
