"""Trajectories: making, recording, storing and cloning them."""

import copy
import json
import pickle
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from conftest import ACTION_SPACES, OBSERVATION_SPACES, ROOT, SMALL, finish, same_weights, start
from gymnasium.vector import SyncVectorEnv
from owncode import Normalizing

import ppo
from ppo import ActorCritic, InputError, RunError, collect_trajectories, parallelEnv
from ppo.episodes import (
    EnvSampler,
    Episodes,
    SinglePathSimulator,
    Trajectory,
    TrajectoryAccumulator,
    convert_trajs,
    from_minari,
    load_episodes,
    record,
    rollout_policy,
    save_episodes,
    to_minari,
)

SAMPLE = ROOT / "checkpoints/cartpole.safetensors"
pytestmark = pytest.mark.usefixtures("no_curve")


def counting(steps=3, **fields):
    given = {
        "obs": np.arange(steps + 1.0)[:, None],
        "acts": np.arange(steps),
        "rews": np.ones(steps),
    }
    return Trajectory(**given | fields)


def untrained(env, **keywords):
    return ActorCritic(env.observation_space, env.action_space, seed=0, **keywords)


def replayed(env, episode):
    """The trajectory that a plain loop gets from the episode's seed and actions."""
    accumulator = TrajectoryAccumulator()
    accumulator.add_step({"obs": env.reset(seed=episode.seed)[0]})
    for t in range(len(episode)):
        action = ppo.utils.nested.rows(episode.acts, t)
        obs, reward, terminated, _, info = env.step(action)
        accumulator.add_step({"acts": action, "obs": obs, "rews": reward, "infos": info})
    return accumulator.finish_trajectory(terminal=terminated)


def spaced(observations, actions):
    pair = OBSERVATION_SPACES[observations], ACTION_SPACES[actions]
    return lambda: toys.Spaced(*copy.deepcopy(pair))


def test_slices_and_equality():
    whole = counting(infos=[{"k": np.zeros(2)}, {}, {"k": np.nan}], terminal=True, seed=4)
    assert whole == copy.deepcopy(whole) == whole[:] != counting(terminal=True)
    head, tail = whole[:2], whole[-1:]
    assert head.obs[:, 0].tolist() == [0, 1, 2] and (head.terminal, head.seed) == (False, 4)
    assert tail.obs[:, 0].tolist() == [2, 3] and (tail.terminal, tail.seed) == (True, None)
    assert len(tail) == len(tail.infos) == 1 and counting() != counting(rews=[1, 1, 2])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"obs": np.zeros(3)}, "obs has 3 entries, where 3 acts need 4"),
        ({"obs": {"a": np.zeros(4), "b": (np.zeros(2),)}}, r"obs\['b'\]\[0\] has 2"),
        ({"obs": [[0], [0], [0], [0, 0]]}, "steps of obs don't share one shape"),
        ({"rews": [1, 1]}, "rews has 2"),
        ({"rews": [1, np.nan, 1]}, r"NaN in rews\[1\]"),
        ({"rews": np.ones((3, 2))}, "one number a step"),
        ({"infos": [{}]}, "infos has 1"),
        ({"acts": []}, "at least one step"),
    ],
)
def test_a_trajectory_is_validated(fields, message):
    with pytest.raises(InputError, match=message):
        counting(**fields)


def test_the_accumulator_keeps_interleaved_episodes_apart_and_copies_them():
    accumulator, reused = TrajectoryAccumulator(), np.zeros(1)
    for key in "ab":
        accumulator.add_step({"obs": reused}, key)
    for t, key in [(0, "a"), (0, "b"), (1, "a"), (2, "a")]:
        reused[:] = t + 1
        accumulator.add_step({"acts": t, "rews": 1, "obs": reused}, key)
    assert accumulator.finish_trajectory("a") == counting(3)
    accumulator.add_step({"acts": 1, "rews": 1}, "b")
    with pytest.raises(InputError, match="episode 'b': obs has 2 entries"):
        accumulator.finish_trajectory("b")
    accumulator.add_step({"obs": [2]}, "b")
    assert accumulator.finish_trajectory("b") == counting(2)
    with pytest.raises(InputError, match="episode 'a' has no steps"):
        accumulator.finish_trajectory("a")


@pytest.mark.parametrize("next_step", [False, True])
def test_rollouts_are_cut_into_the_episodes_of_a_plain_loop(next_step):
    def make():
        return gym.make("Pendulum-v1", max_episode_steps=7)

    accumulator = TrajectoryAccumulator()
    with parallelEnv(SyncVectorEnv([make]) if next_step else make, 1, 3, workers=0) as envs:
        policy = untrained(envs)
        policy.head.log_std.data[:] = 1
        rollouts = [collect_trajectories(envs, policy, 5) for _ in range(4)]
        first, second = (t for rollout in rollouts for t in accumulator.add_rollout(rollout))
        (third,) = accumulator.add_rollout(collect_trajectories(envs, policy, 8, reset=True))
    env, first.seed = make(), 3
    assert replayed(env, first) == first and replayed(env, second) == second
    assert len(third) == 7 and np.abs(first.acts).max() == 2


@pytest.mark.filterwarnings("ignore:.*Casting input")
@pytest.mark.parametrize(
    ("make", "keywords"),
    [
        (lambda: gym.make("CartPole-v1"), {"workers": 2}),
        (lambda: gym.make("Pendulum-v1", max_episode_steps=300), {"workers": 2}),
        (lambda: gym.make("Taxi", max_episode_steps=20), {}),
        (toys.MaskedRecall, {"workers": 2, "recurrent": True}),
        (toys.Picture, {}),
        *[(spaced(o, a), {}) for o, a in zip(OBSERVATION_SPACES, ACTION_SPACES, strict=False)],
        (spaced("nested", "mixed"), {}),
    ],
)
def test_recorded_episodes_replay_and_survive_a_file(make, keywords):
    policy = untrained(make(), recurrent=keywords.get("recurrent", False))
    options = {"seed": 9, "deterministic": False}
    episodes = record(policy, make, 18, workers=keywords.get("workers", 0), **options)
    assert [episode.seed for episode in episodes] == list(range(9, 27))
    for episode in episodes[::4]:
        assert replayed(make(), episode) == episode
    if "recurrent" not in keywords and make is not toys.Picture:  # torch rounds by batch size
        assert record(policy, make, 2, workers=0, **options) == episodes[:2]
    save_episodes(episodes, "episodes")
    loaded = load_episodes("episodes")
    assert loaded == episodes and loaded.action_space == policy.action_space
    assert [episode.seed for episode in loaded] == list(range(9, 27))


def test_recording_and_evaluation_see_the_same_episodes():
    policy = untrained(gym.make("CartPole-v1"))
    for deterministic in (True, False):
        options = {"seed": 0, "deterministic": deterministic}
        lengths = list(map(len, record(policy, "CartPole-v1", 6, workers=0, **options)))
        assert lengths == ppo.evaluate(policy, "CartPole-v1", 6, **options).lengths


def test_loose_infos_are_stored_whole_or_as_text():
    infos = [{"n": 1, "text": "=a", 3: None, "deep": {"x": np.float32(1)}, "r": np.ones(2)}]
    infos += [{"n": 2.5, "r": np.ones(3), "lock": threading.Lock()}, {}]
    save_episodes([counting(infos=infos), counting(1)], "episodes")
    first, second = load_episodes("episodes")
    assert "lock" in first.infos[1]["lock"] and second.infos is None
    first.infos[1]["lock"] = infos[1]["lock"]
    assert first == counting(infos=infos)


def test_episodes_that_disagree_are_named():
    with pytest.raises(InputError, match=r"episode 1: .*'obs': \(2,\)"):
        save_episodes([counting(), counting(obs=np.zeros((4, 2)))], "episodes")
    spaces = {
        "observation_space": toys.Match.observation_space,
        "action_space": toys.Match.action_space,
    }
    with pytest.raises(InputError, match=r"episode 1, acts: got 2 in actions\[2\]"):
        save_episodes(Episodes([counting(2), counting(3)], **spaces), "episodes")
    with pytest.raises(InputError, match="holds a checkpoint"):
        load_episodes(SAMPLE)
    assert not list(Path().iterdir())


def test_a_version_1_file_of_episodes_opens():
    episodes = load_episodes(ROOT / "tests/fixtures/episodes-v1.safetensors")
    assert episodes == [
        counting(2, infos=[{"k": 1}, {"k": 2, "s": "x"}], terminal=True),
        counting(1),
    ]
    assert episodes[0].seed == 7 and episodes.action_space == toys.Match.action_space


def test_the_simulator_asks_only_about_running_episodes_and_filters_states():
    seen = []

    def policy(states):
        seen.append(states)
        return torch.distributions.Categorical(logits=torch.zeros(len(states), 2))

    def sample():
        with SinglePathSimulator(
            "CartPole-v1", policy, 6, 25, lambda s: s[:2] * 10, seed=0, sutton_barto_reward=True
        ) as simulator:
            return simulator.sample_trajectories(), simulator.sample_trajectories()

    first, second = sample()
    lengths = np.array(list(map(len, first)))
    assert [len(states) for states in seen[:25]] == [(lengths > t).sum() for t in range(25)]
    assert torch.allclose(seen[0], torch.tensor(np.array([e.obs[0, :2] * 10 for e in first])))
    assert lengths.min() < lengths.max() == 25 and (first, second) == sample() and first != second
    assert all(episode.rews.sum() == -episode.terminal for episode in first)
    with SinglePathSimulator("CartPole-v1", ppo.load(SAMPLE), 2, 40) as simulator:
        assert list(map(len, simulator.sample_trajectories())) == [40, 40]


@pytest.mark.parametrize(
    ("ending", "limit", "ends", "terminal"),
    [("terminated", 9, 3, True), ("truncated", 9, 3, False), ("terminated", 2, 2, False)],
)
def test_the_env_sampler_resets_by_itself(ending, limit, ends, terminal):
    class Agent:
        def select_action(self, state, eval_t):
            return int(eval_t)

    sampler = EnvSampler(toys.Counter(ending=ending), max_path_length=limit)
    steps = [sampler.sample(Agent(), eval_t=True) for _ in range(2 * ends)]
    assert [step[0][0] for step in steps] == [*range(ends)] * 2
    assert [step[2].tolist() for step in steps] == [[t + 1, 1] for t in range(ends)] * 2
    assert [step[4] for step in steps] == ([False] * (ends - 1) + [terminal]) * 2
    assert sampler.path_rewards == [sum(range(ends + 1))] * 2 and steps[0][5] == {"t": 1}


def test_the_env_sampler_heeds_masks_when_exploring_and_predicting():
    sampler = EnvSampler(toys.MaskedRecall, seed=0)
    assert {sampler.sample(None, random_explore=True)[1] for _ in range(200)} == {0, 1, 2}
    policy = untrained(toys.MaskedRecall, recurrent=True)
    assert {sampler.sample(policy)[1] for _ in range(200)} == {0, 1, 2}


def test_rollout_policy_is_repeatable_and_stops_at_an_episodes_end():
    episodes = rollout_policy(SAMPLE, 30, 1, "CartPole-v1", n_trajs=2)
    assert (
        episodes == rollout_policy(SAMPLE, 30, 1, "CartPole-v1", 2) and episodes[0] != episodes[1]
    )
    assert list(map(len, episodes)) == [30, 30]
    ppo.save(untrained(toys.Counter), "counter")
    (episode,) = rollout_policy("counter", 30, 1, toys.Counter)
    assert episode.rews.tolist() == [1, 2, 3] and episode.terminal


def test_convert_trajs():
    observations, actions = (
        np.arange(4.0)[None, :, None].repeat(2, 0),
        np.arange(3)[None].repeat(2, 0),
    )
    np.savez("a.npz", observations=observations, actions=actions)
    assert convert_trajs("a.npz", 9) == [counting(rews=np.zeros(3))] * 2
    np.savez("b.npz", observations=observations[:, :3], actions=actions, rewards=np.ones((2, 3)))
    assert convert_trajs("b.npz", 9) == [counting(2)] * 2 and convert_trajs("b.npz", 1)[
        0
    ] == counting(1)
    ragged = {"observations": [observations[0], observations[0, :2]], "actions": [[0, 1, 2], [0]]}
    Path("c.pkl").write_bytes(pickle.dumps(ragged))
    np.savez("d.npz", **{name: np.array(rows, object) for name, rows in ragged.items()})
    for name in ("c.pkl", "d.npz"):
        with pytest.raises(InputError, match="trust=True"):
            convert_trajs(name, 9)
        assert list(map(len, convert_trajs(name, 9, trust=True))) == [3, 1]
    for arrays, message in [
        ({"actions": actions[:, :1]}, "episode 0: observations has 4 entries"),
        ({"actions": actions[:1]}, "episode 1 is in only one of actions"),
        ({"acts": actions}, "no 'actions'"),
    ]:
        np.savez("e.npz", observations=observations, **arrays)
        with pytest.raises(InputError, match=message):
            convert_trajs("e.npz", 9)


@pytest.mark.parametrize(
    "make", [toys.Counter, spaced("nested", "mixed"), lambda: toys.Picture((40, 40, 3))]
)
def test_minari_reads_our_episodes_and_gives_them_back(make, monkeypatch, tmp_path):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episodes = record(untrained(make()), make, 3, seed=5, workers=0, deterministic=False)
    to_minari(episodes, "toy/random-v0")
    theirs = minari.load_dataset("toy/random-v0")
    assert theirs.total_steps == sum(map(len, episodes))
    assert theirs[1].terminations[-1] == episodes[1].terminal != theirs[1].truncations[-1]
    back = from_minari("toy/random-v0")
    assert back == episodes and [episode.seed for episode in back] == [5, 6, 7]
    with pytest.raises(InputError, match="Did you mean toy/random-v0"):
        from_minari("toy/randon-v0")


@pytest.mark.slow
def test_the_record_command_and_then_cloning_solve_cartpole():
    words = "-m", "ppo", "record", SAMPLE, "--episodes", 20, "--seed", 0, "--out", "demos", "--json"
    status, output, errors = finish(start(*words))
    assert status == 0 and json.loads(output)["steps"] == 10_000 and "episode 20" in errors
    assert finish(start(*words))[0] == 2  # the file is not overwritten
    settings = {"pretrain": "demos", "seed": 0, "workers": 0, "quiet": True}
    run = ppo.train("CartPole-v1", pause_at=0, **settings)
    assert run.policy.trained_steps == 0 and run.eval_return >= 475
    assert ppo.train(resume=run.dir, pause_at=8192, quiet=True).eval_return >= 475
    with pytest.raises(InputError, match="episode 0, obs: the episodes' observation space"):
        ppo.train("Acrobot-v1", **settings)


@pytest.mark.slow
def test_a_recurrent_policy_is_cloned_and_resumes_exactly(monkeypatch):
    class Expert:
        def predict(self, obs):
            self.sign = obs[0] > 0 if obs[0] else self.sign
            return int(self.sign)

    monkeypatch.setattr("ppo.episodes.cloning.LEAST_STEPS", 60)
    demos = record(Expert(), toys.Recall, 20, seed=0)
    np.savez("demos.npz", observations=[e.obs for e in demos], actions=[e.acts for e in demos])
    settings = SMALL | {
        "pretrain": "demos.npz",
        "recurrent": True,
        "steps": 192,
        "eval_episodes": 9,
    }
    whole, part = (ppo.train(toys.Recall, pause_at=at, **settings) for at in (None, 64))
    assert part.eval_return == 5
    assert same_weights(ppo.train(resume=part.dir, quiet=True).policy, whole.policy)


def test_an_error_while_recording_loses_no_finished_episode():
    policy, kept = untrained(toys.Match), Episodes()
    with pytest.raises(RunError, match="cable came loose"):
        record(policy, toys.Breaks, 40, env_kwargs={"at": 7}, workers=0, into=kept)
    assert len(kept) == 16


def test_a_policy_of_the_users_is_cloned_too(no_curve, monkeypatch):
    class Left:
        def predict(self, obs):
            return int(obs[2] < 0)

    monkeypatch.setattr("ppo.episodes.cloning.LEAST_STEPS", 200)
    save_episodes(demos := record(Left(), "CartPole-v1", episodes=20, seed=0, workers=0), "demos")
    run = ppo.train("CartPole-v1", policy=Normalizing, pretrain="demos", steps=0, **SMALL)
    agrees = [run.policy.predict(one.obs[:-1]) == one.acts for one in demos]
    assert np.concatenate(agrees).mean() > 0.85
