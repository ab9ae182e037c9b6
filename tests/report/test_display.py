"""What a run shows while it trains, and pictures of many sets and in any script."""

import io
import math
import sys
from pathlib import Path
from types import SimpleNamespace

import matplotlib
import pytest
from conftest import SMALL
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from PIL import Image
from toys import Match

import ppo
from ppo.report.curve import draw_curve
from ppo.report.progress import open_progress

pytestmark = pytest.mark.usefixtures("no_curve")
OWN = "[/b] <i>$x$"
LETTER = "\U00010ffd"  # which no script has, and so no installed font


def train(**settings):
    watched = {"eval_every": 128, "eval_episodes": 2, "callback": lambda run: run.log(OWN, 7)}
    return ppo.train(Match, steps=192, **SMALL | watched | settings)


def write_run(folder, last):
    Path(folder).mkdir(parents=True)
    Path(folder, "metrics.csv").write_text(f"steps,episode_return\n1,0\n2,{last}\n")


def test_a_line_and_the_picture_show_the_runs_health(capsys, monkeypatch):
    run = train(quiet=False)
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("100%")]
    parts = line.partition(" left  ")[2].split("  ")
    shown = dict(part.partition(" ± ")[0].rsplit(" ", 1) for part in parts)
    assert all(" ± " in part for part in [line.split("  ")[2], *parts[:3]])
    last = run.metrics[-1] | {"eval_return": run.metrics[1]["eval_return"]}
    names = ["eval_return", "episode_length", "info_is_success"]
    names += ["kl", "entropy", "explained_variance"]
    labels = ["evaluation", "length", "success", "KL", "entropy", "explained variance", OWN]
    assert list(shown) == labels
    due = [last[name] for name in (*names, OWN)]
    assert list(map(float, shown.values())) == pytest.approx(due, rel=0.01, abs=0.05)

    drawn = []
    monkeypatch.setattr("ppo.report.chart.Chart.write", lambda self, *_, **__: drawn.append(self))
    draw_curve(run.metrics, "Match", Path("curve.png"))
    _, *small = drawn[0].axes
    assert [list(a.lines[0].get_ydata()) for a in small] == [
        run.metrics[name] for name in (*names[1:], OWN)
    ]
    assert small[-1].get_title().lower() == OWN


def test_a_terminal_shows_a_users_name_as_it_is(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    with open_progress(0, 2, "step", quiet=False) as progress:
        progress.note({OWN: 7, "kl": math.nan})
        progress.show(1, 0.5, 1)
    assert f"{OWN} 7" in terminal.getvalue() and "KL" not in terminal.getvalue()


def test_a_name_that_the_output_cannot_encode_ends_no_run(monkeypatch):
    monkeypatch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), "ascii"))
    train(quiet=False, callback=lambda run: run.log("\u03bb", 2))
    assert b"\\u03bb 2" in output.buffer.getvalue()


def test_a_notebook_gets_one_picture_that_is_drawn_again(monkeypatch):
    outputs = []

    def display(data, raw, display_id):
        outputs.append(versions := [])
        return SimpleNamespace(update=lambda data, raw: versions.append(data))

    kernel = SimpleNamespace(kernel=None)
    ipython = SimpleNamespace(get_ipython=lambda: kernel, display=SimpleNamespace(display=display))
    for module in ("progress", "curve"):
        monkeypatch.setattr(
            f"ppo.report.{module}.sys", SimpleNamespace(modules={"IPython": ipython}, stdout=None)
        )
    monkeypatch.setattr("ppo.report.curve.REDRAW_SECONDS", 0)
    train(quiet=False)
    bar, curve = outputs
    assert "&lt;i&gt;$x$ 7" in bar[-1]["text/html"]
    assert len(curve) >= 2 and curve[0] != curve[-1]
    assert Image.open(io.BytesIO(curve[-1]["image/png"])).format == "PNG"


def test_settings_are_a_dict_and_metrics_a_data_frame():
    pd = pytest.importorskip("pandas")
    run = train()
    assert dict(run.config) == vars(run.config) and run.config["epochs"] == 2
    written = pd.read_csv(run.dir / "metrics.csv")
    pd.testing.assert_frame_equal(pd.DataFrame(run.metrics), written)


def test_a_folder_of_sets_gives_a_line_for_each():
    for name, lasts in {"fast": [1, 3], "slow": [5, 7, 9]}.items():
        for seed, last in enumerate(lasts):
            write_run(f"all/Env/{name}/seed-{seed}", last)
        Path(f"all/Env/{name}/seeds.json").touch()
    write_run("all/Env/single", 4)
    Path("all/Env/empty").mkdir()
    for folder in ("all/Env", "all"):
        (axes,) = ppo.plot(folder).axes
        assert [line.get_ydata()[-1] for line in axes.lines] == [2, 4, 7]
        labels = [text.get_text() for text in axes.get_legend().get_texts()]
        assert labels == ["fast (2 runs)", "single", "slow (3 runs)"]
    with pytest.raises(ppo.InputError, match="1 labels for 3 runs: all/Env/fast, "):
        ppo.plot("all", labels=["one"])
    with pytest.raises(ppo.InputError, match="holds no metrics.csv"):
        ppo.plot("all/Env/empty")


def font_with_a_solid_letter(path):
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for corner in [(0, 900), (4000, 900), (4000, 0)]:
        pen.lineTo(corner)
    pen.closePath()
    font = FontBuilder(1000, isTTF=True)
    font.setupGlyphOrder([".notdef", "solid"])
    font.setupCharacterMap({ord(LETTER): "solid"})
    font.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "solid": pen.glyph()})
    font.setupHorizontalMetrics({".notdef": (500, 0), "solid": (4000, 0)})
    font.setupHorizontalHeader(ascent=900, descent=-100)
    font.setupNameTable({"familyName": "Solid", "styleName": "Regular"})
    font.setupOS2()
    font.setupPost()
    font.save(path)
    return str(path)


def test_a_label_takes_a_font_that_matplotlibs_settings_name(monkeypatch, tmp_path):
    def black_pixels():
        picture = ppo.plot("run", labels=[f"a {LETTER}"])._repr_png_()
        return Image.open(io.BytesIO(picture)).convert("L").histogram()[0]

    write_run("run", 1)
    with pytest.warns(UserWarning, match="missing from font"):
        without = black_pixels()
    monkeypatch.setattr(font_manager.fontManager, "ttflist", list(font_manager.fontManager.ttflist))
    font_manager.fontManager.addfont(font_with_a_solid_letter(tmp_path / "solid.ttf"))
    with matplotlib.rc_context({"font.family": ["DejaVu Sans", "Solid"]}):
        assert black_pixels() > without + 400
