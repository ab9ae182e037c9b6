"""Runs on games of many agents, as a user makes them."""

import json
import shutil
import sys

import games
import numpy as np
import pytest
import torch
from conftest import ROOT, SMALL, finish, same_weights, start
from gymnasium import spaces
from PIL import Image
from torch import nn

import ppo
from ppo.cli import evaluate, export
from ppo.storage.archive import read_archive

pytestmark = pytest.mark.usefixtures("no_curve")
QUICK = SMALL | {"rollout_length": 64, "minibatch_size": 64, "epochs": 4, "lr": 5e-3}
POOL = {"self_play": True, "pool_every": 128, "pool_size": 3, "eval_games": 6}
FIXTURE = ROOT / "tests/fixtures/self-play-v2"


class Own(nn.Module):
    """Made of the public parts. Its critic alone may see a state."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.encoder = ppo.nn.Encoder(observation_space)
        seen = spaces.Dict([item for item in observation_space.items() if item[0] != "state"])
        self.eyes = ppo.nn.Encoder(seen)
        self.head = ppo.nn.ActionHead(self.eyes.size, action_space)
        self.critic = nn.Linear(self.encoder.size, 1)

    def act(self, states, actions=None, mask=None):
        out = self.head(self.eyes(states), actions, mask=mask)
        return out | {"v": self.critic(self.encoder(states))}


def nim_obs(stones):
    return {"stones": stones, "action_mask": np.arange(1, 4) <= stones}


def rows(run):
    return [{k: v for k, v in r.items() if "seconds" not in k and v == v} for r in run.metrics]


@pytest.fixture(scope="module")
def signal(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ppo.runs.checkpointer.draw_curve", lambda *_: None)
        return ppo.train(games.Signal, steps=8000, out=tmp_path_factory.mktemp("run"), **QUICK)


def test_one_policy_tells_its_agents_apart_and_only_its_critic_sees_the_state():
    run = ppo.train(games.Roles, steps=6000, critic_only="state", **QUICK)
    policy, names = ppo.load(run.dir), games.Roles.possible_agents
    assert run.engine == "compiled"
    assert [policy.predict([0.0], agent=name) for name in names] == [0, 1, 2, 3]
    states = {"agent": [0, 0], "observation": [[0.0], [0.0]], "state": [[0.0], [1.0]]}
    out = policy.act({k: torch.tensor(v) for k, v in states.items()}, torch.tensor([1, 1]))
    assert out["log_pi_a"][0] == out["log_pi_a"][1]
    assert out["v"].tolist() == pytest.approx([1, 6], abs=0.3)
    assert set(ppo.evaluate(policy, games.Roles, 20, seed=0).returns) == {1, 6}


def test_each_agents_return_is_reported():
    run = ppo.train(games.Shifts, steps=240, **SMALL | {"rollout_length": 30, "eval_episodes": 2})
    wages = {"return/steady": 6, "return/early": 20, "return/late": 200}
    assert {key: run.metrics[-1][f"info_{key}"] for key in wages} == wages
    assert run.steps == 240 and run.eval_return == pytest.approx(226 / 3)
    made = games.Shifts()
    assert ppo.evaluate(run.policy, made, 2).infos == wages and made.clock == 6


def test_a_speaker_and_a_listener_learn_a_language(signal):
    assert signal.engine == "compiled"
    assert ppo.evaluate(signal.policy, games.Signal, 20).mean == 1
    policy, mask = ppo.load(signal.dir), np.int8([[0, 1, 1]] * 2)
    words = policy.predict({"secret": [[0.0], [1.0]], "action_mask": mask}, agent="speaker")
    leanings = [policy.predict(word - 1, agent="listener") for word in words]
    assert leanings[0].shape == (1,) and leanings[0] < 0 < leanings[1]
    alone = ppo.load(signal.dir, agent="listener")
    assert alone.predict(words - 1) == pytest.approx(np.array(leanings), abs=1e-6)


def test_predict_gives_an_agent_what_it_had_in_training(signal):
    with ppo.parallelEnv(games.Signal, 1, seed=0, workers=0) as envs:
        speaker = envs.reset()
        action = signal.policy.predict(speaker)
        own = speaker["observation"]["speaker"]
        assert signal.policy.predict(own, agent="speaker") == action["speaker"]
        listener = envs.step(action)[0]
    own = listener["observation"]["listener"]
    expected = signal.policy.predict(listener)["listener"]
    assert np.array_equal(signal.policy.predict(own, agent="listener"), expected)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ({}, "agent='speaker'"),
        ({"agent": "listner"}, "Did you mean listener"),
        ({"agent": "speaker"}, "agent 'speaker'.*secret"),
    ],
)
def test_predict_says_what_it_lacks(signal, call, words):
    with pytest.raises(ppo.InputError, match=words):
        signal.policy.predict(1, **call)


def test_masks_from_the_infos_are_obeyed_and_asked_for():
    run = ppo.train(games.Nim, env_kwargs={"mask_in": "info"}, steps=256, **SMALL | POOL)
    assert run.policy.predict(3, agent="first", mask=[0, 1, 0]) == 2
    with pytest.raises(ppo.InputError, match="mask=mask"):
        run.policy.predict(3, agent="first")


@pytest.mark.slow
def test_self_play_finds_the_winning_moves():
    pool = POOL | {"pool_every": 2000, "eval_games": 40}
    run = ppo.train(games.Nim, steps=10_000, entropy_coef=0.02, **QUICK | pool)
    for stones in (1, 2, 3, 5, 6, 7):
        assert run.policy.predict(nim_obs(stones), agent="first") == stones % 4
    last = run.metrics[-1]
    assert last["win_rate_random"] > 0.8 and last["win_rate_pool"] + last["loss_rate_pool"] == 1
    result = ppo.evaluate(run.policy, games.Nim, 20, opponent=games.PerfectNim())
    assert (result.wins, result.draws, result.losses) == (10, 0, 10)


def test_the_opponents_are_past_policies_and_their_moves_are_not_learned_from():
    class Spy(ppo.Callback):
        seen = set()

        def on_start(self, run):  # after the pool has taken its first member
            run.policy.actor.bias.data = torch.tensor([-50.0, 50.0])

        def on_rollout(self, run, rollout):
            agents, valid = rollout.states["agent"].view(-1, 4).numpy(), rollout.valid
            actions = rollout.actions.view(-1, 4).numpy()
            assert actions[valid].all() and not actions[~valid].all()
            self.seen |= {tuple(set(agents[valid[:, i], i])) for i in range(4)}

    settings = SMALL | POOL | {"pool_every": 10**6, "rollout_length": 40}
    ppo.train(games.Ledger, steps=320, lr=0, callback=Spy(), **settings)
    assert Spy.seen == {(0,), (1,), (0, 1)}


def test_the_best_policy_is_the_one_that_did_best_against_random_play():
    scores = {}

    class Judge(ppo.Callback):
        def on_evaluation(self, run, evaluation):
            assert run.metrics[-1]["win_rate_random"] == evaluation.wins / 30
            scores[run.steps] = evaluation.wins - evaluation.losses

        def on_update(self, run):
            if run.steps == 512:  # from here on it always takes one stone
                run.policy.actor.bias.data = torch.tensor([50.0, 0.0, 0.0])

    settings = SMALL | POOL | {"eval_games": 30, "keep_every": 128, "lr": 1e-2}
    run = ppo.train(games.Nim, steps=768, callback=Judge(), **settings)
    best = max(scores, key=lambda steps: (scores[steps], steps))
    assert scores[best] > scores[768]
    assert same_weights(
        ppo.load(run.dir, best=True), ppo.load(run.dir / f"step-{best}.safetensors")
    )


@pytest.mark.parametrize("policy", [None, pytest.param(Own, marks=pytest.mark.slow)])
def test_a_resumed_run_with_its_pool_is_the_unbroken_one(policy, capsys):
    settings = SMALL | POOL | {"steps": 768, "policy": policy, "rollout_length": 16}
    whole = ppo.train(games.Nim, **settings)
    paused = ppo.train(games.Nim, pause_at=448, **settings)
    resumed = ppo.train(games.Nim, resume=paused.dir, policy=policy, quiet=True)
    assert same_weights(whole.policy, resumed.policy) and rows(whole) == rows(resumed)
    assert "afresh" not in capsys.readouterr().err
    saved = read_archive(whole.dir / "last.safetensors", "checkpoint")
    assert len(saved["training"]["opponents"]) == 3


@pytest.mark.slow
def test_exported_opponents_play_in_the_workers_as_they_do_in_torch(monkeypatch, capsys):
    settings = SMALL | POOL | {"steps": 384, "recurrent": True, "hidden": [8]}
    eager = ppo.train(games.Nim, **settings)
    monkeypatch.setattr("ppo.runs.learner_setup.repays_exporting", lambda _: True)
    monkeypatch.delattr("ppo.engines.torch_actor.TorchActor.bind")
    exported = ppo.train(games.Nim, **settings | {"workers": 2})
    assert "eagerly" not in capsys.readouterr().err
    for name in ("episode_length", "entropy", "value_loss"):
        assert exported.metrics[name] == pytest.approx(eager.metrics[name], rel=1e-3)


def test_self_play_stops_at_a_return_against_random_play():
    run = ppo.train(games.Nim, steps=2048, stop_at_return=-1, **SMALL | POOL)
    assert run.status == "reached" and run.steps == POOL["pool_every"]


def test_a_run_resumes_in_the_middle_of_a_parallel_step():
    settings = SMALL | {"steps": 4 * 33 * 4, "rollout_length": 33}
    whole, paused = (ppo.train(games.Signal, pause_at=at, **settings) for at in (None, 1))
    resumed = ppo.train(games.Signal, resume=paused.dir, quiet=True)
    assert same_weights(whole.policy, resumed.policy) and rows(whole) == rows(resumed)


def test_a_stored_run_with_a_pool_opens_and_resumes(tmp_path):
    run = shutil.copytree(FIXTURE, tmp_path / "run")
    assert [ppo.load(run).predict(nim_obs(n), agent="second") for n in (5, 6, 7)] == [1, 2, 3]
    resumed = ppo.train(games.Nim, resume=run, quiet=True)
    assert resumed.status == "finished" and resumed.metrics[-1]["win_rate_random"] > 0.7


def test_an_own_policy_may_have_the_state():
    settings = SMALL | {"steps": 128, "rollout_length": 32}
    run = ppo.train(games.Roles, policy=Own, critic_only="state", **settings)
    assert "state" in run.envs.observation_space.spaces
    assert run.policy.predict([0.0], agent="red_1") in range(4)


def test_a_match_gives_each_seat_half_the_games(capsys):
    result = ppo.evaluate(
        games.PerfectNim(), games.Nim, 7, env_kwargs={"stones": 5}, opponent=games.PerfectNim()
    )
    assert result.returns == [1] * 4 + [-1] * 4 and "playing 8 games" in capsys.readouterr().err


def test_random_play_takes_each_legal_move_as_often():
    # Of 2 stones, it takes both as often as one, and never three.
    result = ppo.evaluate(
        games.PerfectNim(), games.Nim, 800, seed=0, env_kwargs={"stones": 2}, opponent="random"
    )
    assert result.losses / 400 == pytest.approx(0.5, abs=0.08)


def test_one_agents_policy_plays_a_match_but_is_not_saved_alone():
    alone = ppo.load(FIXTURE, agent="second")
    result = ppo.evaluate(games.PerfectNim(), games.Nim, 20, seed=0, opponent=alone)
    assert (result.wins, result.losses) == (10, 10)
    with pytest.raises(ppo.InputError, match="Save the whole policy"):
        ppo.save(alone, "alone.safetensors")


def test_patience_follows_the_games_against_random_play(capsys):
    settings = SMALL | POOL | {"quiet": False, "lr": 0, "patience": 2}
    run = ppo.train(games.Nim, steps=6400, raw_observations=True, **settings)
    assert (run.status, run.steps) == ("stopped", 3 * 128)
    assert f"it won {run.metrics[-1]['win_rate_random']:.0%}" in capsys.readouterr().out


def test_pettingzoos_function_stands_for_its_name():
    from mpe2 import simple_spread_v4

    run = ppo.train(simple_spread_v4.parallel_env, steps=64, **SMALL | {"rollout_length": 24})
    assert run.dir.parent.name == "simple_spread_v4" and run.config.gamma == 0.9  # its preset
    assert ppo.evaluate(run.dir, episodes=1, trust=True).lengths == [75]
    assert "pool" not in (run.dir / "config.toml").read_text()


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "chess", None)
    with pytest.raises(ppo.InputError, match=r'pip install "pettingzoo\[classic\]"'):
        ppo.parallelEnv("chess_v6", 1, workers=0)
    monkeypatch.setitem(sys.modules, "pettingzoo", None)
    for name in ("tictactoe_v3", "pettingzoo.classic.tictactoe_v3:env"):
        with pytest.raises(ppo.InputError, match='pip install "?pettingzoo'):
            ppo.parallelEnv(name, 1, workers=0)


def test_teams_play_as_sides():
    class Always:
        def __init__(self, right):
            self.right = right

        def predict(self, obs, agent):
            return (games.Roles.possible_agents.index(agent) + (not self.right)) % 4

    assert ppo.evaluate(Always(True), games.Roles, 4, opponent=Always(False)).wins == 4
    assert ppo.evaluate(Always(True), games.Roles, 4, opponent=Always(True)).draws == 4


def test_the_commands_play_a_match_and_film_it(capsys):
    env, settings = games.named("Nim"), SMALL | {"steps": 64}
    ours, theirs = ppo.train(env, **settings), ppo.train(env, critic_only="state", **settings)
    capsys.readouterr()
    evaluate.main(
        "ppo", [str(ours.dir), "--opponent", str(theirs.dir), "--trust", "--video", "a.gif"]
    )
    assert "wins: " in capsys.readouterr().out and Image.open("a.gif").n_frames > 3


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        ("CartPole-v1", {"self_play": True}, "needs a game of two sides"),
        (games.Shifts, {"self_play": True}, "two sides"),
        (games.Nim, {"pool_size": 3}, "--pool-size needs --self-play"),
        (games.Ledger, {"critic_only": "state"}, "has none"),
        ("tictacto_v3", {}, "Did you mean tictactoe_v3"),
        ("simple_spread", {}, "Did you mean simple_spread_v"),
    ],
)
def test_what_cannot_work_is_refused(env, settings, words):
    with pytest.raises(ppo.InputError, match=words):
        ppo.train(env, steps=64, **SMALL | settings)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["compiled", "torch"])
def test_workers_change_nothing(engine):
    settings = SMALL | POOL | {"steps": 384, "engine": engine}
    alone, shared = (ppo.train(games.named("Nim"), **settings | {"workers": n}) for n in (0, 2))
    assert same_weights(alone.policy, shared.policy) and rows(alone) == rows(shared)


@pytest.mark.slow
def test_export_gives_the_shared_policy_or_one_agents(signal):
    import onnxruntime

    def play(path, inputs):
        model = onnxruntime.InferenceSession(path)
        assert {port.name for port in model.get_inputs()} == inputs.keys()
        return model.run(None, inputs)[0]

    export.main("ppo", [str(signal.dir), "--agent", "speaker", "--out", "speaker.onnx"])
    obs = {
        "secret": np.float32([[0], [1], [0]]),
        "action_mask": np.int8([[0, 1, 1]] * 2 + [[1, 0, 0]]),
    }
    words = play("speaker.onnx", {f"observation.{key}": value for key, value in obs.items()})
    assert words.tolist() == signal.policy.predict(obs, agent="speaker").tolist()
    assert sorted(words) == [0, 1, 2]

    ppo.export(FIXTURE, "nim.onnx")
    inputs = {"agent": np.zeros(3, np.int64), "observation.stones": np.array([5, 6, 7])}
    inputs["observation.action_mask"] = np.ones((3, 3), np.int8)
    assert play("nim.onnx", {f"observation.{k}": v for k, v in inputs.items()}).tolist() == [
        1,
        2,
        3,
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "name", "settings"),
    [
        ("mpe2.simple_spread_v4:parallel_env", "simple_spread_v4", {"critic_only": "state"}),
        ("mpe2.simple_speaker_listener_v4:env", "simple_speaker_listener_v4", {}),
        ("classic/connect_four-v3", "connect_four_v3", POOL),
    ],
)
def test_pettingzoos_own_environments_resume_exactly(env, name, settings):
    settings = SMALL | settings | {"steps": 800, "rollout_length": 50}
    whole, paused = (ppo.train(env, pause_at=at, **settings) for at in (None, 400))
    resumed = ppo.train(resume=paused.dir, quiet=True)
    assert same_weights(whole.policy, resumed.policy) and whole.dir.parent.name == name


@pytest.mark.slow
def test_a_set_of_seeds_from_the_command_line():
    words = "tictactoe_v3 --self-play --seeds 2 --seed 0 --steps 512 --no-preset --out s"
    assert finish(start(ROOT / "train.py", *words.split()))[0] == 0
    words = "s/seed-1 --opponent random --episodes 10 --json"
    report = json.loads(finish(start(ROOT / "evaluate.py", *words.split()))[1])
    assert report["wins"] + report["draws"] + report["losses"] == 10


@pytest.mark.slow
def test_a_run_with_one_agent_loads_none_of_this():
    program = (
        "import ppo, sys; ppo.train('CartPole-v1', steps=64, workers=0, quiet=True)\n"
        "print([m for m in sys.modules if 'pettingzoo' in m or m.startswith("
        "('ppo.vector.agents', 'ppo.vector.games', 'ppo.vector.simulators', "
        "'ppo.extras.selfplay'))])"
    )
    assert finish(start("-c", program))[1].strip() == "[]"
