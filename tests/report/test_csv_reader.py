"""metrics.csv, after a spreadsheet or a kill has been at it."""

from pathlib import Path

import pytest

from ppo import InputError
from ppo.report.csv_reader import read_rows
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("layout", [",.", ", .", ";.", ";,", "\t.", "\t,"])
def test_a_file_saved_again_keeps_its_history(layout, encoding, capsys):
    text = WRITTEN.replace(",", layout[:-1]).replace(".", layout[-1]).replace("\n", "\r\n")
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
        "steps,kl,info_é\n2048,3e-05,-2.5\n,,\n1024,1.125\n",
    ],
    ids=["undone", "cut short", "after a power cut", "sorted and trimmed"],
)
def test_resuming_takes_the_rows_up_to_the_checkpoint(text, capsys):
    PATH.write_bytes(text.encode())
    assert resumed(2048) == WRITTEN and not capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("steps,kl\n1024,0,5\n", "line 2: it has more cells"),
        ("steps;kl\n1.024;0,5\n", "line 2: 1.024 is ambiguous"),
        ("steps\tkl\n512\t0.5\n1024\t1,500\n", "line 3: 1,500 is ambiguous"),
        ("steps,kl\n1024,#N/A\n", "'#N/A' is not a number"),
        ("steps,kl,kl\n1024,1,2\n", "more than one column 'kl'"),
        ("My run\nsteps,kl\n1024,1\n", "names in its first line"),
    ],
)
def test_what_could_be_misread_is_refused_and_kept(text, cause, capsys):
    PATH.write_text(text)
    with pytest.raises(InputError, match=f"metrics.csv.*{cause}"):
        list(read_rows(PATH))
    resumed(1024)
    assert cause in capsys.readouterr().err and Path("metrics.old.csv").read_text() == text
