"""metrics.csv, after a spreadsheet or a kill has been at it."""

from pathlib import Path

import pytest

import ppo
from ppo.report.metrics import Metrics, MetricsFile
from ppo.report.series import read_columns

PATH = Path("metrics.csv")
WRITTEN = "steps,kl,info_é\n1024,1.125,\n2048,3e-05,-2.5\n"


def resumed(steps):
    """The file as a run that resumes at `steps` writes it again."""
    file = MetricsFile(PATH, Metrics())
    file.read(steps)
    file.write()
    return PATH.read_text(encoding="utf-8")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("separator", [",", ", ", ";", "\t"])
def test_a_file_saved_again_keeps_its_history(separator, encoding, capsys):
    text = WRITTEN.replace(",", separator).replace("\n", "\r\n")
    PATH.write_bytes(text.encode(encoding))
    assert [c.tolist() for c in read_columns(Path(), "steps", "kl")] == [
        [1024, 2048],
        [1.125, 3e-5],
    ]
    assert resumed(2048) == WRITTEN and not capsys.readouterr().err


@pytest.mark.parametrize(
    "text",
    [
        WRITTEN + "3072,0.5,1\n",
        WRITTEN + "30",
        WRITTEN + "\0" * 200,
        "steps,kl,info_é\n2048,3e-05,-2.5\n\n1024,1.125,",
    ],
    ids=["undone", "cut short", "after a power cut", "sorted"],
)
def test_resuming_takes_the_rows_up_to_the_checkpoint(text, capsys):
    PATH.write_bytes(text.encode())
    assert resumed(2048) == WRITTEN and not capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"steps,kl\n1024,0,5\n", "line 2 has 3 cells for 2 names"),
        (b"steps;kl\n1.000;5\n", "line 2: .*1.000"),
        (b"steps;kl;lr\n512;1.500;0,5\n", "line 2: .*0,5"),
        (b'steps,kl\n512,0.5\n1024,"1,500"\n', "line 3: .*1,500"),
        (b"steps,kl\n1024,#N/A\n", "#N/A"),
        (b"steps,kl\n1024,1\n,1\n", "line 3"),
        (b"steps,kl,kl\n1024,1,2\n", "two columns have one name"),
        (b"My run\nsteps,kl\n1024,1\n", "first column"),
        (WRITTEN.encode("utf-16"), "utf-8"),
        (WRITTEN.encode("cp1252"), "utf-8"),
    ],
)
def test_what_could_be_misread_is_refused_and_kept(data, cause, capsys):
    PATH.write_bytes(data)
    with pytest.raises(ppo.InputError, match=f"metrics.csv.*{cause}"):
        ppo.plot(".", metric="kl")
    resumed(1024)
    assert "kept as metrics.old.csv" in capsys.readouterr().err
    assert Path("metrics.old.csv").read_bytes() == data


def test_a_file_that_is_saved_again_during_a_run_is_kept():
    file = MetricsFile(PATH, metrics := Metrics())
    for steps in (1, 2, 3, 4):
        metrics.append({"steps": steps, f"new_{steps // 3}": 1})
        file.write()
    assert list(Path().iterdir()) == [PATH]
    written = PATH.read_text()
    PATH.write_text(edited := written.replace("\n", ",my note\n"))
    file.write()
    assert (PATH.read_text(), Path("metrics.old.csv").read_text()) == (written, edited)
