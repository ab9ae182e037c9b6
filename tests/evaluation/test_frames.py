"""Videos of environments that draw little or nothing, and encoders that fail."""

import os
from pathlib import Path

import imageio.v3
import numpy as np
import pytest
import toys
from conftest import SMALL

import ppo
from ppo.evaluation.saved_env import EnvSettings
from ppo.evaluation.screen import Screen, renderable

POLICY = ppo.ActorCritic(toys.Match.observation_space, toys.Match.action_space, seed=0)


def drawing(frame):
    return type("Drawing", (toys.Match,), {"render": lambda self: frame})


class OnlyText(toys.Match):
    metadata = {"render_modes": ["ansi"]}

    def __init__(self, render_mode=None):
        assert render_mode in (None, "ansi")
        super().__init__()


@pytest.mark.parametrize(
    "env", [toys.Match, OnlyText, *map(drawing, ["text", [], [[1], [1, 2]], np.zeros((0, 0, 3))])]
)
def test_an_environment_without_frames_is_refused_plainly(env):
    with pytest.raises(ppo.InputError, match="^the environment draws nothing"):
        ppo.evaluate(POLICY, env, 1, video="a.mp4")
    assert not os.listdir()


@pytest.mark.parametrize("name", ["a.gif", "-a:b/c.mp4"])
def test_tiny_frames_are_enlarged_with_sharp_cells(name):
    cells = np.uint8(255 * (np.indices((5, 10)).sum(0) % 2))
    ppo.evaluate(POLICY, drawing(cells), 1, video=name)
    frame = imageio.v3.imread(Path(name).absolute(), index=0)
    assert frame.shape[:2] == (200, 400)
    assert np.abs(frame[2::40, 2::40, 0].astype(int) - cells).max() < 30


@pytest.mark.parametrize("reading", ["cat > /dev/null", ""])
def test_an_encoder_that_fails_leaves_the_old_video(reading, monkeypatch):
    encoder = Path("encoder").absolute()
    encoder.write_text(
        f'#!/bin/sh\n{reading}\nfor out; do :; done\necho half > "$out"\necho No space >&2\nexit 3'
    )
    encoder.chmod(0o755)
    monkeypatch.setattr("imageio_ffmpeg.get_ffmpeg_exe", lambda: str(encoder))
    Path("a.mp4").write_text("old")
    with pytest.raises(ppo.RunError, match="a.mp4 could not be written.*status 3. No space"):
        ppo.evaluate(POLICY, drawing(np.zeros((4, 4))), 1, video="a.mp4")
    assert Path("a.mp4").read_text() == "old"


@pytest.mark.parametrize("backend", ["native", "envpool"])
def test_a_video_shows_the_episodes_that_are_scored_without_one(backend, no_curve):
    pytest.importorskip("envpool" if backend == "envpool" else "gymnasium")
    run = ppo.train("CartPole-v1", backend=backend, steps=64, **SMALL | {"num_envs": 1})
    options = {"episodes": 3, "seed": 1, "deterministic": False}
    filmed = ppo.evaluate(run.policy, video="a.gif", **options)
    assert filmed.returns == ppo.evaluate(run.policy, **options).returns
    assert renderable(EnvSettings("CartPole-v1", {}, backend=backend), None).backend == backend


def test_a_backend_that_cannot_draw_is_left_with_a_note(capsys):
    pytest.importorskip("ale_py")
    settings = renderable(EnvSettings("ALE/Pong-v5", {}, backend="native"), Screen(False, "a.gif"))
    assert settings.backend == "subprocess" and "score differently" in capsys.readouterr().err
