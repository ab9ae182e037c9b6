"""`ppo card`, read back with a YAML and a Markdown parser."""

import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import imageio_ffmpeg
import pytest
import toys
from conftest import ROOT, SMALL, same_weights
from markdown_it import MarkdownIt

import ppo
from ppo.cli.main import main

yaml = pytest.importorskip("yaml")
pytestmark = pytest.mark.usefixtures("no_curve")


@pytest.fixture
def command(monkeypatch):
    monkeypatch.setattr("ppo.runs.signals.SignalGuard.owns_process", False)
    monkeypatch.setattr("ppo.cli.main._prepare_to_exit", lambda: None)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["ppo", *map(str, words)])
        return main()

    return run


def read_card(folder="hub"):
    """Its metadata, its Markdown as HTML, and its code blocks."""
    _, front, body = Path(folder, "README.md").read_text().split("---\n", 2)
    blocks = [token.content for token in MarkdownIt().parse(body) if token.type == "fence"]
    return yaml.safe_load(front), MarkdownIt().render(body), blocks


def test_the_folder_has_a_policy_a_replay_and_a_score_that_its_command_repeats(
    command, monkeypatch, capsys
):
    run = ppo.train("CartPole-v1", steps=64, **SMALL)
    assert command("card", run.dir, "--out", "hub", "--episodes", 4, "--stochastic") == 0
    assert sorted(p.name for p in Path("hub").iterdir()) == [
        *("README.md", "policy.safetensors", "replay.mp4")
    ]
    assert same_weights(ppo.load("hub"), run.policy)
    assert imageio_ffmpeg.count_frames_and_secs("hub/replay.mp4")[0] > 5
    metadata, _, (shell, python, settings) = read_card()
    (result,) = metadata["model-index"][0]["results"]
    assert result["dataset"]["type"] == "CartPole-v1" in metadata["tags"]
    assert tomllib.loads(settings) == tomllib.loads((run.dir / "config.toml").read_text())
    monkeypatch.chdir("hub")
    exec(python, {"observation": [0, 0, 0, 0]})
    capsys.readouterr()
    assert command(*shlex.split(shell)[1:]) == 0
    mean = float(result["metrics"][0]["value"].partition(" +/- ")[0])
    printed = capsys.readouterr().out.partition("mean return ")[2].partition(", std")[0]
    assert float(printed.split()[0]) == pytest.approx(mean, abs=0.5)
    assert printed.replace(" (", "** (") in Path("README.md").read_text()


def test_a_users_text_stays_text_and_no_folder_is_named(command, monkeypatch, capsys, tmp_path):
    text = '```\n<script>x</script>\n---\n# "[a](b)" \u65e5\u672c'
    Path("it's.py").write_text(
        "import toys\nclass _a_(toys.Match):\n    def __init__(self, text): super().__init__()\n"
    )
    start = shutil.copy(ppo.train(toys.Match, steps=64, **SMALL).dir / "best.safetensors", "start")
    ppo.train(
        "it's.py:_a_", env_kwargs={"text": text}, init_from=start, out="run", steps=64, **SMALL
    )
    assert command("card", "run", "--out", "hub", "--episodes", 2) == 0
    assert "no replay" in capsys.readouterr().err
    metadata, page, (shell, _, code, settings) = read_card()
    assert metadata["tags"][0] == "_a_" and "<code>_a_</code>" in page
    assert "<script>" not in page and "href" not in page and page.count("<h1>") == 1
    assert tomllib.loads(settings)["env_kwargs"] == {"text": text}
    assert tomllib.loads(code) == {"env": "it's.py:_a_"}
    assert not any(bytes(tmp_path) in file.read_bytes() for file in Path("hub").iterdir())
    shutil.copy("it's.py", "hub")
    monkeypatch.chdir("hub")
    assert command("evaluate", ".") == 2 and command(*shlex.split(shell)[1:]) == 0


def test_a_player_of_a_game_is_scored_against_random_play(command, monkeypatch):
    pytest.importorskip("pettingzoo")
    monkeypatch.setattr("ppo.extras.hub._film", lambda *_: False)
    run = ppo.train("tictactoe_v3", self_play=True, steps=64, eval_games=2, **SMALL)
    assert command("card", run.dir, "--out", "hub", "--seed", 3) == 0
    _, page, (shell, python, _) = read_card()
    due = ppo.evaluate("hub", opponent="random", seed=3)
    assert f"won {due.wins}, drew {due.draws} and lost {due.losses}." in page
    assert "--opponent random" in shell and "agent=" in python


def test_nothing_is_overwritten_and_a_failure_leaves_no_file(command, capsys):
    sample = ROOT / "checkpoints/cartpole.safetensors"
    assert command("card", sample, "--out", "hub", "--env", "Pendulum-v1") == 2
    assert not list(Path().glob("hub/*"))
    Path("hub").mkdir(exist_ok=True)
    Path("hub/README.md").write_text("mine")
    assert command("card", sample, "--out", "hub") == 2
    assert "never overwritten" in capsys.readouterr().err
    assert Path("hub/README.md").read_text() == "mine"
