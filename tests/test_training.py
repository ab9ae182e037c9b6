"""train(): the run's folder, callbacks, and starting from another policy."""

import csv
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from conftest import SMALL, as_a_strangers, same_weights
from PIL import Image

import ppo
from envs import Reach
from ppo import InputError, RunError, parallelEnv, train
from ppo.config.files import FOR_CONTINUOUS_ACTIONS
from ppo.config.settings import POOL_SETTINGS, SETTINGS, WORLD_SETTINGS


def test_cartpole_is_solved_and_the_folder_tells_all(capsys):
    run = train("CartPole-v1", steps="30k", seed=1)
    assert run.eval_return >= 475 and run.engine == "compiled" and run.workers > 0
    assert run.dir == Path("checkpoints/CartPole-v1/0") and run.status == "finished"
    output = capsys.readouterr().out
    assert "rounded up to 30,720" in output and f"evaluate {run.dir} --render" in output
    assert "\r" not in output and "\x1b" not in output and "steps/s" in output
    rows = list(csv.DictReader((run.dir / "metrics.csv").open()))
    assert list(rows[0])[:4] == ["steps", "seconds", "episode_return", "episode_length"]
    assert [int(row["steps"]) for row in rows] == list(range(2048, 30_721, 2048))
    assert [float(row["kl"]) for row in rows] == run.metrics["kl"]
    assert run.metrics["lr"] == pytest.approx([7e-4 * (1 - k / 15) for k in range(15)])
    written = tomllib.loads((run.dir / "config.toml").read_text())
    assert set(written) == set(SETTINGS) - {
        *WORLD_SETTINGS,
        *POOL_SETTINGS,
        *FOR_CONTINUOUS_ACTIONS,
        *("auto_defaults", "teacher", "teacher_coef", "memory_last"),
    }
    assert np.asarray(Image.open(run.dir / "curve.png")).std() > 0
    assert same_weights(ppo.load(run.dir), run.policy)


@pytest.mark.usefixtures("no_curve")
class TestSmallRuns:
    def test_the_example_environment_is_learned(self):
        run = train(Reach, steps=30_000, seed=0, quiet=True, workers=0, eval_episodes=0)
        assert run.metrics[0]["info_is_success"] < 0.5 < run.metrics[-1]["info_is_success"]
        assert ppo.evaluate(run.policy, episodes=20, seed=0).infos["is_success"] >= 0.9

    def test_an_unseeded_run_is_repeated_by_its_config(self):
        first, second = (train("Pendulum-v1", steps=128, **SMALL | {"seed": None}) for _ in "ab")
        assert first.dir != second.dir and not same_weights(first.policy, second.policy)
        again = train(config=first.dir / "config.toml", quiet=True, workers=2)
        assert same_weights(again.policy, first.policy)

    def test_neighboring_seeds_share_no_episode(self):
        def seeds_in_use(seed):
            seen = []
            look = lambda run: seen.extend(run.envs.get_attr("np_random_seed"))  # noqa: E731
            train(toys.Match, steps=64, callback=look, **SMALL | {"seed": seed})
            return set(seen)

        assert len(seeds_in_use(0) | seeds_in_use(1)) == 8

    def test_best_is_the_highest_recent_return(self):
        def spoil(run):
            run.envs.set_attr("scale", 100 if run.steps == 256 else 1)

        run = train(toys.Scaled, env_kwargs={"scale": 1}, steps=640, callback=spoil, **SMALL)
        peak = run.metrics[int(np.argmax(run.metrics["episode_return"]))]["steps"]
        assert 256 < peak == ppo.load(run.dir, best=True).trained_steps < run.steps

    def test_a_callback_or_a_goal_stops_the_run(self):
        for callback in (lambda run: run.steps < 128, lambda run: run.steps < 128 or run.stop()):
            run = train(toys.Match, steps=9999, callback=callback, **SMALL)
            assert (run.status, ppo.load(run.dir).trained_steps) == ("stopped", 128)
        run = train(toys.Match, steps=99_999, stop_at_return=4.5, **SMALL | {"lr": 0.01})
        assert run.status == "reached" and run.metrics[-1]["episode_return"] >= 4.5
        assert run.steps < 9999

    def test_a_failing_callback_loses_nothing(self):
        with pytest.raises(RunError, match=r"(?s)ZeroDivisionError.*saved up to step 64"):
            train(toys.Match, out="run", callback=lambda run: 1 / 0, **SMALL)
        assert ppo.load("run").trained_steps == 64

    def test_init_from_takes_weights_normalizers_and_shape(self):
        first = train("CartPole-v1", steps=128, hidden=[9], separate_critic=True, **SMALL)
        second = train(init_from=first.dir, steps=64, lr=0, **SMALL | {"seed": 5})
        assert torch.equal(second.policy.actor.weight, first.policy.actor.weight)
        assert second.policy.inputs.vector.count == second.policy.trained_steps == 192
        with pytest.raises(InputError, match="--hidden is"):
            train(init_from=first.dir, hidden=[8], **SMALL)
        with pytest.raises(InputError, match="policy's observation space"):
            train("Acrobot-v1", init_from=first.dir, **SMALL)

    def test_a_users_encoder_trains_saves_and_resumes(self, tmp_path):
        (tmp_path / "my_encoder.py").write_text(
            "import torch\nclass Net(torch.nn.Sequential):\n"
            "    def __init__(self, space):\n"
            "        super().__init__(torch.nn.Linear(space.shape[0], 5), torch.nn.Dropout())\n"
        )
        settings = SMALL | {"encoder": "my_encoder.py:Net", "steps": 192}
        whole, part = (
            train("CartPole-v1", **settings),
            train("CartPole-v1", pause_at=64, **settings),
        )
        assert not same_weights(whole.policy.trunks[0].encoder, part.policy.trunks[0].encoder)
        assert same_weights(train(resume=part.dir, quiet=True).policy, whole.policy)
        with pytest.raises(InputError, match="--trust"):
            ppo.load(received := as_a_strangers(whole))
        for keywords in ({"trust": True}, {"encoder": "my_encoder.py:Net"}):
            assert same_weights(ppo.load(received, **keywords), whole.policy)

    def test_the_users_own_parallel_env_stays_open(self):
        with parallelEnv(toys.Match, 4, workers=0) as envs:
            settings = SMALL | {"workers": None, "steps": 64}
            assert same_weights(train(envs, **settings).policy, train(envs, **settings).policy)
            assert envs.reset().shape == (4, 1)
            with pytest.raises(InputError, match="--max-restarts can't be applied"):
                train(envs, max_restarts=1)

    def test_a_run_is_never_overwritten_or_shared(self):
        def intrude(run):
            with pytest.raises(InputError, match="in use"):
                train(resume="run")

        train(toys.Match, steps=64, out="run", callback=intrude, **SMALL)
        before = Path("run/last.safetensors").read_bytes()
        with pytest.raises(InputError, match="--resume run"):
            train(toys.Match, out="run", **SMALL)
        assert Path("run/last.safetensors").read_bytes() == before

    @pytest.mark.parametrize(
        ("settings", "message"),
        [
            ({"env": "CartPol-v1"}, "Did you mean"),
            ({"rollout_length": "1e12"}, r"needs [\d,.]+ GB"),
            ({"hidden": [65_536] * 999}, r"network needs [\d,.]+ GB"),
            ({"device": "cuda:99"}, "not available"),
            ({"engine": "compiled", "recurrent": True}, "it has memory"),
        ],
    )
    def test_a_refused_run_leaves_no_folder(self, settings, message):
        with pytest.raises(InputError, match=message):
            train(**SMALL | {"env": "CartPole-v1", "out": "run"} | settings)
        assert not Path("run").exists()


def test_with_an_older_torch_a_long_run_goes_on_eagerly(monkeypatch, capsys, no_curve):
    monkeypatch.setattr("ppo.accel.guarded.OLDEST_TORCH", "99")
    monkeypatch.setattr("ppo.engines.compiler.EAGER_STEPS", 0)
    run = ppo.train("toys:Match", recurrent=True, steps="10M", pause_at=64, **SMALL)
    assert run.status == "paused" and "needs torch 99" in capsys.readouterr().err
