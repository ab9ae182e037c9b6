"""Comparing runs and sets of seeds, and evaluating a set."""

import io
import json
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, SMALL, finish, start
from markdown_it import MarkdownIt
from scipy import stats

import ppo
from ppo import InputError

pytestmark = pytest.mark.usefixtures("no_curve")
FIXTURES = ROOT / "tests/fixtures"
HOSTILE = r"=a|b\|*c* _d_ <i>$x$ [e](f) www.g.org &amp; 5% #1 {~^} `h` --i;=j"
OWN_ENV = """
from gymnasium.envs.classic_control import CartPoleEnv

class Pole(CartPoleEnv):
    def __init__(self, **ignored):
        super().__init__()
        self.gravity = {}
"""


def train(out, env="CartPole-v1", **settings):
    return ppo.train(env, out=out, **SMALL | {"steps": 128, "eval_episodes": 4} | settings)


def make_set(out, seeds=3, **settings):
    """As `seeds=` leaves it, without the seconds that its processes take to start."""
    runs = [train(f"{out}/seed-{seed}", seed=seed, **settings) for seed in range(seeds)]
    shutil.copy(f"{out}/seed-0/config.toml", out)
    Path(out, "seeds.json").write_text(json.dumps({"format_version": 1, "seeds": seeds}))
    return runs


def test_two_runs_are_compared_over_episodes_with_just_what_differs(capsys):
    a, b = train("a"), train("b", lr=0.01, hidden=[8], env_kwargs={"sutton_barto_reward": False})
    Path("a/config.toml").write_text("lr = 0.5")  # which never ran
    result = ppo.compare(a, "b")
    for entry, run in zip(result.entries, (a, b), strict=True):
        assert (entry.score, entry.over, entry.steps) == (run.eval_return, "episodes", [128])
        students = stats.ttest_1samp(run.eval_returns, 0).confidence_interval()
        assert entry.interval == pytest.approx(students)
    wins = stats.mannwhitneyu(a.eval_returns, b.eval_returns).statistic
    assert result.pairs[0].probability == wins / 16
    assert result.differences == {
        "env_kwargs.sutton_barto_reward": [None, "False"],
        "lr": [7e-4, 0.01],
        "hidden": ["[64, 64]", "[8]"],
        "parameters": [sum(p.numel() for p in run.policy.parameters()) for run in (a, b)],
    }
    printed = capsys.readouterr().out
    assert printed == str(result) and "4 episodes" in printed
    assert "says nothing of how another seed" in printed and "different tasks" in printed


def test_sets_are_compared_over_seeds_and_a_seed_that_failed_is_left_out():
    def sabotage(run):
        if run.config.seed == 1:
            raise OSError("the cable came loose")

    whole, hurt = make_set("whole", 4), make_set("hurt", 4, epochs=1)
    shutil.rmtree("hurt/seed-1"), shutil.rmtree("hurt/seed-3")
    with pytest.raises(ppo.RunError):
        train("hurt/seed-1", seed=1, epochs=1, callback=sabotage)
    result = ppo.compare("whole", "hurt", whole[0])
    first, second, alone = result.entries
    assert first.score == stats.trim_mean([run.eval_return for run in whole], 0.25)
    assert second.returns == [hurt[0].eval_return, hurt[2].eval_return]
    assert [pair.over for pair in result.pairs] == ["seeds"] * 3 and alone.over == "episodes"
    assert result.differences == {"seed": ["0 to 3", "0, 2", 0], "epochs": [2, 1, 2]}
    assert "seed 1 is left out: it got to only 64 of 128" in str(result)
    assert "seed 3 is left out" in str(result)
    assert list(ppo.evaluate("hurt", episodes=1).seeds) == [0, 2]
    assert [entry.name for entry in ppo.compare(".").entries] == ["hurt", "whole"]


def test_runs_in_a_folder_are_a_set_only_if_their_seeds_alone_differ():
    train("runs/0"), train("runs/1", seed=1)
    assert [entry.over for entry in ppo.compare("runs").entries] == ["seeds"]
    train("runs/2", seed=2, lr=0.01)
    assert [entry.over for entry in ppo.compare("runs").entries] == ["episodes"] * 3


def test_an_edited_file_a_version_and_a_change_on_resuming_all_show():
    for name, gravity in [("a", 9.8), ("b", 1.6)]:
        Path(f"{name}_code").mkdir()
        Path(f"{name}_code/pole.py").write_text(OWN_ENV.format(gravity))
        train(name, f"{name}_code/pole.py:Pole", pause_at=64)
    assert "stopped short of 128 steps" in str(ppo.compare("a", "b"))
    record = json.loads(Path("b/launches.json").read_text())
    record["launches"][0]["versions"]["numpy"] = "1.0"
    Path("b/launches.json").write_text(json.dumps(record))
    ppo.train(resume="b", clip=0.1, quiet=True)
    found = ppo.compare("a", "b").differences
    assert found["version of numpy"] == [np.__version__, f"1.0 / {np.__version__}"]
    assert found["changes on resuming"] == [None, "at step 64: clip 0.2 -> 0.1"]
    assert len(set(found["file pole.py"])) == 2


def test_a_run_with_no_record_plays_its_closing_episodes_again():
    run = train("a", "Pendulum-v1", max_episode_steps=5, eval_env_kwargs={"g": 2.0})
    shutil.copytree("a", "older")
    Path("older/launches.json").unlink()
    result = ppo.compare("a", "older", "a/best.safetensors")
    assert all(entry.returns == pytest.approx(run.eval_returns) for entry in result.entries)
    assert not result.differences and "no record of versions and files for older" in str(result)
    (longer,) = ppo.compare("a", episodes="6").entries
    assert longer.returns[:4] == pytest.approx(run.eval_returns) and len(longer.returns) == 6
    assert ppo.compare("a", episodes=6, env_kwargs={"g": 9}).entries[0].returns != longer.returns


def test_earlier_releases_compare_and_a_strangers_code_is_not_run():
    result = ppo.compare(*(FIXTURES / name for name in ("run-v1", "set-v1", "run-v2")))
    assert [len(entry.returns) for entry in result.entries] == [10, 2, 0]
    assert result.differences["lr"] == [0.05, 7e-4, 7e-4] and "elites" not in result.differences
    assert "--trust" in str(result)
    train("a", eval_env="gymnasium:CartPole-v0")
    shutil.copytree("a", "received")
    with pytest.raises(InputError, match="--trust"):
        ppo.compare("received", episodes=2)


@pytest.mark.slow
def test_a_run_in_hand_plays_with_its_objects():
    runs = [train(out, lambda: gym.make("CartPole-v1"), lr=lambda _: 0.01) for out in "ab"]
    result = ppo.compare(runs, episodes=5)
    assert result.entries[0].returns[:4] == runs[0].eval_returns
    assert "may differ unseen: see env, lr" in str(result)


@pytest.mark.slow
def test_players_of_a_game_are_compared_against_an_opponent():
    run = train("a", "pettingzoo.classic.tictactoe_v3:env")
    result = ppo.compare(run, FIXTURES / "network-v2.safetensors", quiet=True)
    assert result.entries[0].returns == [0] * 4 and not result.differences
    (entry,) = ppo.compare(run, opponent="random", episodes=20).entries
    assert {-1, 1} <= set(entry.returns) and len(entry.returns) == 20


@pytest.fixture
def hostile():
    Path("pole.py").write_text(OWN_ENV.format(9.8))
    train("a", "pole.py:Pole", env_kwargs={"@k": HOSTILE, "n": -1, "api_key": "sk-12345678"})
    train("b", "pole.py:Pole")
    return ppo.compare("a", "b", labels=[HOSTILE, "[b\nc"], out="table.tex", quiet=True)


def test_users_text_stays_text_in_every_format(hostile):
    page = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(hostile.markdown())
    root = ElementTree.fromstring(f"<body>{page}</body>")
    cells = [cell for tag in ("th", "td") for cell in root.iter(tag)]
    assert [cell.text for cell in cells].count(HOSTILE) == 3 and not any(map(len, cells))
    table = pd.read_csv(io.StringIO(hostile.csv()))
    assert table["score"].tolist() == [entry.score for entry in hostile.entries]
    assert table["env_kwargs.n"][0] == -1 and table["run"][0].startswith("'=a")
    assert table[r"beats [b\nc"][0] == hostile.pairs[0].probability
    assert not re.search(r'(^|[,;]"|;)[=@]', hostile.csv(), re.MULTILINE)
    latex = Path("table.tex").read_text()
    assert r"5\% \#1 \{\textasciitilde{}" in latex and "\n{[}b" in latex
    assert "sk-1234" not in f"{hostile}{latex}{page}{hostile.csv()}"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_the_latex_compiles(hostile):
    Path("a.tex").write_text(r"\documentclass{article}\begin{document}\input{table}\end{document}")
    subprocess.run(["pdflatex", "-halt-on-error", "a.tex"], check=True, stdin=subprocess.DEVNULL)


@pytest.mark.parametrize(
    "runs, options, named",
    [
        ([], {}, "at least one"),
        (["nowhere"], {}, "no run or file nowhere"),
        ([3], {}, "must be a path"),
        ([FIXTURES / "study-v1"], {}, "holds no last"),
        ([FIXTURES / "run-v1"] * 2, {}, "named twice"),
        ([FIXTURES / "run-v1"], {"out": "a.doc"}, ".md or .tex"),
        ([FIXTURES / "run-v1"], {"out": "kept/metrics.csv"}, "never overwritten"),
    ],
)
def test_a_wrong_comparison_is_refused(runs, options, named):
    shutil.copytree(FIXTURES / "run-v1", "kept")
    with pytest.raises(InputError, match=named):
        ppo.compare(*runs, **options)


def test_each_seed_of_a_set_is_evaluated_on_episodes_of_its_own():
    result = ppo.evaluate(FIXTURES / "set-v1", episodes=3, seed=10)
    alone = [
        ppo.evaluate(FIXTURES / f"set-v1/seed-{k}", episodes=3, seed=10 + 3 * k) for k in (0, 1)
    ]
    assert list(result.seeds.values()) == alone
    assert result.returns == alone[0].returns + alone[1].returns
    means = [one.mean for one in alone]
    assert result.interval == pytest.approx(stats.ttest_1samp(means, 0).confidence_interval())


def test_a_plot_says_what_its_band_is():
    caption = ppo.plot(FIXTURES / "set-v1").get_suptitle()
    assert "interquartile mean of 2 runs" in caption and "95% confidence interval" in caption
    assert not ppo.plot(FIXTURES / "run-v1").get_suptitle()


@pytest.mark.slow
def test_the_commands_print_json():
    folders = FIXTURES / "set-v1", FIXTURES / "run-v1"
    status, output, errors = finish(start("-m", "ppo", "compare", *folders, "--json"))
    assert status == 0, errors
    result = json.loads(output)
    assert result["entries"][0]["score"] == ppo.compare(folders[0]).entries[0].score
    assert result["pairs"][0]["probability"] == 1 and result["differences"]["epochs"] == [10, 2]
    words = "evaluate", folders[0], "--json", "--seed", "0", "--video", "a.gif"
    result = json.loads(finish(start("-m", "ppo", *words))[1])
    assert result["iqm"] == ppo.evaluate(folders[0], episodes=1, seed=0).iqm
    assert [run["seed"] for run in result["runs"]] == [0, 1] and Path("a-seed-1.gif").exists()
