"""Environments that come already made, against the same ones made copy by copy."""

import json
import tomllib
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import box, same_weights
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from sims import Walk, Walks

import ppo
import ppo.episodes
from ppo import InputError, RunError, parallelEnv

sb3 = pytest.importorskip("stable_baselines3")
vec = pytest.importorskip("stable_baselines3.common.vec_env")
pettingzoo = pytest.importorskip("pettingzoo")

pytestmark = pytest.mark.usefixtures("no_curve")
BRIEF = {"steps": 96, "rollout_length": 16, "epochs": 1, "eval_episodes": 0, "seed": 0}
BRIEF |= {"quiet": True}


class Doors(gym.Env):
    """A random walk far from 0, with both kinds of end. It raises on a door that is shut."""

    observation_space, action_space = box(-np.inf, np.inf, (2,)), gym.spaces.Discrete(3)
    metadata, render_mode = {"render_modes": ["rgb_array"]}, "rgb_array"

    def __init__(self, masks="info"):
        self.masks, self.bonus, self.closed = masks, 0.0, False
        if masks == "method":
            self.action_masks = lambda: self.allowed

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.age = 0
        return self.observe()

    def step(self, action):
        assert self.allowed[action]
        self.place += int(action) - 1
        self.age += 1
        obs, info = self.observe()
        return obs, self.place + self.bonus, abs(self.place) >= 3, self.age >= 6, info

    def observe(self):
        self.allowed = (
            np.arange(3) != self.np_random.integers(3) if self.masks else np.ones(3, bool)
        )
        info = {"age": self.age} | ({"action_mask": self.allowed} if self.masks == "info" else {})
        return np.array([100 + self.place, self.np_random.random()], np.float32), info

    def render(self):
        return np.full((8, 8, 3), self.age, np.uint8)

    def close(self):
        self.closed = True


def dummy(masks="info", n=3):
    return vec.DummyVecEnv([partial(Doors, masks)] * n)


def assert_same_run(ours, plain):
    assert same_weights(ours.policy, plain.policy)
    for column in ("episode_return", "episode_length", "info_age"):
        assert ours.metrics[column] == plain.metrics[column]


@pytest.mark.parametrize("masks", ["info", "method"])
@pytest.mark.parametrize("form", ["object", "function", "n_envs"])
def test_a_vec_env_trains_and_scores_as_its_copies_do(form, masks):
    env = {
        "object": vec.VecMonitor(dummy(masks)),
        "function": lambda: dummy(masks),
        "n_envs": lambda n_envs=3: dummy(masks, n_envs),
    }[form]
    ours = ppo.train(env, **BRIEF)
    plain = ppo.train(partial(Doors, masks), num_envs=3, workers=0, **BRIEF)
    assert_same_run(ours, plain)
    assert tomllib.loads((ours.dir / "config.toml").read_text())["num_envs"] == 3
    scores = [ppo.evaluate(ours.policy, e, 7, seed=1) for e in (env, partial(Doors, masks))]
    assert scores[0].returns == scores[1].returns
    assert ours.envs.get_attr("closed") == [form != "object"] * 3


def test_a_normalizer_is_bypassed_so_the_saved_policy_takes_raw_observations(capsys):
    envs = vec.VecFrameStack(normalizer := vec.VecNormalize(dummy()), 2)
    ours = ppo.train(envs, **BRIEF)
    assert "VecNormalize is bypassed" in capsys.readouterr().err
    assert_same_run(ours, ppo.train(vec.VecFrameStack(dummy(), 2), **BRIEF))
    assert ppo.load(ours.dir).inputs.vector.mean[2] == pytest.approx(100, abs=3)
    assert normalizer.norm_obs and normalizer.norm_reward


@pytest.mark.parametrize("has_its_env", [True, False])
def test_a_model_of_that_library_is_normalized_once(has_its_env):
    envs = vec.VecNormalize(dummy(None, 1), training=False)
    envs.obs_rms.mean[:], envs.obs_rms.var[:] = [100, 0.5], 0.01
    model = sb3.PPO("MlpPolicy", envs, seed=0, device="cpu")
    expected = ppo.evaluate(model, partial(Doors, None), 6, seed=0).returns
    if not has_its_env:
        model.save("model.zip")
        model = sb3.PPO.load("model.zip", device="cpu")
        assert ppo.evaluate(model, partial(Doors, None), 6, seed=0).returns != expected
    assert ppo.evaluate(model, envs, 6, seed=0).returns == expected


class Engine(vec.VecEnv):
    """As Godot RL Agents': one at a time, no seeds, no last observations, and stubs."""

    observation_space = gym.spaces.Dict(obs=box(0, 9, (1,)))
    action_space, num_envs = box(-1, 1, (1,)), 2

    def __init__(self):
        with Path("made").open("x"):
            self.age = 0

    def reset(self):
        self.age = 0
        return {"obs": np.zeros((2, 1))}

    def step(self, actions):
        self.age = (self.age + 1) % 4
        return {"obs": np.full((2, 1), self.age)}, np.ones(2), np.full(2, not self.age), [{}] * 2

    def get_attr(self, name, indices=None):
        raise AttributeError(name)

    def close(self):
        Path("closed").touch(exist_ok=False)

    def seed(self, *_):
        raise NotImplementedError

    step_async = step_wait = set_attr = env_method = env_is_wrapped = seed


class OneDoor(Doors):
    def __init__(self):
        Path("made").touch(exist_ok=False)
        super().__init__()


def one_simulator():
    Path("made").touch(exist_ok=False)
    return Walks(2)


@pytest.mark.parametrize("is_object", [False, True])
@pytest.mark.parametrize("make", [Engine, one_simulator])
def test_what_can_exist_only_once_is_made_once(make, is_object):
    settings = BRIEF | {"eval_every": 32, "eval_episodes": 3, "out": "run"}
    run = ppo.train(env := make() if is_object else make, pause_at=64, **settings)
    assert Path("closed").exists() == (make is Engine and not is_object)
    for file in [] if is_object else [*Path().glob("made"), *Path().glob("closed")]:
        file.unlink()
    run = ppo.train(env, resume="run", quiet=True)
    assert run.status == "finished" and run.envs.stepper.on_tensors == (make is one_simulator)
    assert np.isfinite(run.metrics["eval_return"]).all()
    assert make is one_simulator or run.eval_return == run.metrics[-1]["episode_return"] == 4


def test_a_function_of_one_copy_is_called_once_for_one():
    settings = BRIEF | {"num_envs": 1, "eval_every": 32, "eval_episodes": 2}
    ours, plain = ppo.train(lambda: OneDoor(), **settings), ppo.train(Doors, workers=0, **settings)
    assert_same_run(ours, plain)
    assert ours.metrics[-1]["eval_return"] == plain.metrics[-1]["eval_return"]


def test_workers_refuse_a_whole_before_a_second_is_made():
    def make():
        with Path("made").open("a") as file:
            file.write("x")
        return SyncVectorEnv([lambda: gym.make("CartPole-v1")])

    with pytest.raises(InputError, match="SyncVectorEnv of many copies.*\n.*no --workers"):
        ppo.train(make, workers=2, **BRIEF)
    assert Path("made").read_text() == "x"


def test_one_object_trains_resumes_and_records_as_a_run_of_one_copy():
    settings = BRIEF | {"wrapper": ["FrameStackObservation(2)"], "max_episode_steps": 4}
    settings |= {"eval_every": 32, "eval_episodes": 2}
    plain, env = ppo.train(Doors, num_envs=1, workers=0, **settings), OneDoor()
    ppo.train(env, out="run", pause_at=48, **settings)
    ours = ppo.train(env, resume="run", quiet=True)
    assert_same_run(ours, plain)
    assert ours.eval_return == plain.eval_return
    assert ppo.evaluate(ours.policy, env, seed=0).returns == ppo.evaluate(plain.dir, seed=0).returns
    assert len(ppo.episodes.record(ours.policy, env, 3)) == 3 and not env.closed
    parallelEnv(env).close()
    assert env.closed


def test_recorded_episodes_end_with_their_terminal_observations():
    run, envs = ppo.train(Doors, workers=0, **BRIEF), dummy()
    ours, plain = (ppo.episodes.record(run.policy, e, 5, seed=2, workers=0) for e in (envs, Doors))
    assert [e.obs.tolist() for e in ours] == [e.obs.tolist() for e in plain]
    assert [e.terminal for e in ours] == [e.terminal for e in plain]
    ppo.evaluate(run.policy, envs, 1, video="policy.gif")
    assert Path("policy.gif").exists() and envs.get_attr("closed") == [False] * 3


@pytest.mark.parametrize(
    "kind", [vec.DummyVecEnv, pytest.param(vec.SubprocVecEnv, marks=pytest.mark.slow)]
)
def test_attributes_reach_beneath_a_monitor(kind, capsys):
    made = sb3.common.env_util.make_vec_env(partial(Doors, "method"), 2, vec_env_cls=kind)
    with parallelEnv(made, seed=0) as envs:
        envs.reset()
        envs.set_attr("bonus", [10.0, 20.0])
        assert envs.step(envs.action_masks().argmax(1))[1] == pytest.approx([10, 20], abs=1)
        with pytest.raises(RunError, match="bonnus"):
            envs.get_attr("bonnus")
        envs.set_attr("bonnus", 1)
        assert "no attribute 'bonnus'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Doors(), {"num_envs": 4}, "num_envs is 4, but env has 1 copy"),
        (Doors(), {"workers": 1}, "workers can't be applied"),
        (Doors(), {"seeds": 2}, "environments of its own"),
        (dummy, {"num_envs": 4}, "num_envs is 4, but env has 3"),
        (dummy(), {"env_kwargs": {"n": 1}}, "env_kwargs can't be applied"),
        (lambda count: dummy(n=count), {}, "arguments don't fit.*count"),
    ],
)
def test_what_cannot_apply_is_refused(env, settings, message):
    with pytest.raises(InputError, match=message):
        ppo.train(env, out="run", **BRIEF | settings)
    assert not Path("run").exists()


@pytest.mark.slow
def test_seeds_make_one_each(monkeypatch):
    monkeypatch.setattr("ppo.studies.job_pool.available_cores", lambda: 4)
    runs = ppo.train(dummy, seeds=2, out="set", **BRIEF)
    assert [run.status for run in runs.runs] == ["finished"] * 2
    assert len(ppo.train(dummy, resume="set", steps=192, quiet=True).runs) == 2


# SuperSuit


class Pair(pettingzoo.ParallelEnv):
    """Two on a `Doors` each, for three steps."""

    metadata, render_mode, possible_agents = {"name": "pair"}, None, ["a", "b"]

    def __init__(self):
        self.each = {name: Doors() for name in self.possible_agents}

    def observation_space(self, agent):
        return Doors.observation_space

    def action_space(self, agent):
        return Doors.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.each)
        seeds = [seed, seed and seed + 1000]
        return self.by_agent(map(lambda env, s: env.reset(seed=s), self.each.values(), seeds))

    def step(self, actions):
        obs, rewards, *_, infos = self.by_agent(e.step(actions[k]) for k, e in self.each.items())
        is_over = self.each["a"].age == 3
        self.agents = [] if is_over else self.agents
        return obs, rewards, dict.fromkeys(obs, False), dict.fromkeys(obs, is_over), infos

    def by_agent(self, results):
        return tuple(dict(zip(self.each, x, strict=True)) for x in zip(*results, strict=True))


class Valuing:
    """Takes the first open door, and values a state by what it sees."""

    def act(self, states, actions=None, mask=None):
        a = torch.zeros(len(states), dtype=torch.long) if mask is None else mask.int().argmax(1)
        return {"a": a, "log_pi_a": a * 0.0, "ent": a * 0.0, "v": states.flatten(1).sum(1)}


def episodes_of(envs, steps=40):
    """For each copy, its episodes as lists of (state, reward, terminated, bootstrapped value)."""
    rollout = ppo.collect_trajectories(envs, Valuing(), steps)
    states = rollout.states.reshape(steps, envs.num_envs, -1)
    columns = states, rollout.rewards, rollout.terminations, rollout.final_values
    each = []
    for i in range(envs.num_envs):
        each.append([[]])
        for t in np.flatnonzero(rollout.valid[:, i]):
            each[i][-1].append([column[t, i].tolist() for column in columns])
            each[i] += [[]] * bool(rollout.dones[t, i])
    return [episodes[:-1] for episodes in each]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("base", ["gymnasium", "stable_baselines3", "monitored"])
@pytest.mark.parametrize("cpus", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_supersuits_time_limits_seeds_and_masks_come_through(base, cpus):
    supersuit = pytest.importorskip("supersuit")
    game = supersuit.pettingzoo_env_to_vec_env_v1(Pair())
    made = supersuit.concat_vec_envs_v1(
        game, 2, cpus, base.replace("monitored", "stable_baselines3")
    )
    if cpus:  # it waits so long for processes that never answer
        getattr(made, "venv", made).graceful_shutdown_timeout = 0
        getattr(made, "venv", made).render_mode = None
    with parallelEnv(vec.VecMonitor(made) if base == "monitored" else made, seed=5) as envs:
        found = episodes_of(envs, 9)
    for episodes, seed in zip(found, [5, 1005, 6, 1006], strict=True):
        env = Doors()
        assert len(episodes) == 3
        for k, episode in enumerate(episodes):
            obs, info = env.reset(seed=None if k else seed)
            for state, reward, terminated, _ in episode:
                assert state == obs.tolist() and not terminated
                obs, paid, *_, info = env.step(info["action_mask"].argmax())
                assert reward == paid
            assert episode[-1][-1] == pytest.approx(obs.sum())


def test_a_function_may_make_several_copies_for_each_and_predict_plays_them_all():
    supersuit = pytest.importorskip("supersuit")

    def make(num_envs):
        return supersuit.concat_vec_envs_v1(
            supersuit.pettingzoo_env_to_vec_env_v1(Pair()), num_envs
        )

    run = ppo.train(make, num_envs=3, **BRIEF | {"eval_episodes": 4})
    assert (run.config.num_envs, run.envs.num_envs) == (3, 6)

    class Plain:
        def predict(self, obs, mask):
            return run.policy.predict(obs, mask=mask)

    ours, plain = (ppo.evaluate(one, make(2), 8, seed=1) for one in (Plain(), run.policy))
    assert ours.returns == plain.returns


# Wrappers and time limits


WHOLES = {
    "VecEnv": lambda: vec.DummyVecEnv([partial(Walk, i) for i in range(3)]),
    "tensors": partial(Walks, 3),
    "tensors, next step": partial(Walks, 3, next_step=True),
    **{
        mode.value: partial(
            SyncVectorEnv, [partial(Walk, i) for i in range(3)], autoreset_mode=mode
        )
        for mode in AutoresetMode
    },
}


class Mirrored(gym.ActionWrapper):
    """Every other step of its own count, 1 and 2 change places."""

    steps = 0

    def reset(self, **options):
        self.steps = 0
        return super().reset(**options)

    def action(self, action):
        self.steps += 1
        return [0, 2, 1][action] if self.steps % 2 else action


@pytest.mark.parametrize("limit", [None, 2, 3])
@pytest.mark.parametrize("whole", WHOLES)
def test_each_copy_of_a_whole_gets_the_wrappers_and_the_limit(whole, limit):
    making = {"wrappers": [Mirrored, "FrameStackObservation(2)"], "max_episode_steps": limit}
    found = episodes_of(parallelEnv(WHOLES[whole](), **making))
    expected = episodes_of(parallelEnv([partial(Walk, i) for i in range(3)], workers=0, **making))
    for ours, plain in zip(found, expected, strict=True):
        assert len(ours) >= 5 and ours == plain[: len(ours)]


def test_a_backend_takes_wrappers_and_keeps_what_they_learn():
    settings = BRIEF | {"backend": "native", "wrapper": ["NormalizeObservation"], "num_envs": 300}
    run = ppo.train("CartPole-v1", **settings | {"rollout_length": 4, "minibatch_size": 1200})
    (*_, last) = ppo.load(run.dir).provenance.wrappers["copies"]
    assert last["NormalizeObservation"]["obs_rms"]["count"] == pytest.approx(5, abs=0.01)
    assert json.dumps(ppo.evaluate(run.dir, episodes=2).returns)


def test_a_wrappers_fault_is_named_with_a_short_traceback():
    class Twice(gym.Wrapper):
        def step(self, action):
            self.env.step(action)
            return self.env.step(action)

    with pytest.raises(RunError, match="more or fewer steps"):
        episodes_of(parallelEnv(dummy(), wrappers=[Twice]))
    broken = partial(gym.wrappers.TransformReward, func=lambda reward: 1 / 0)
    with pytest.raises(RunError, match="ZeroDivisionError") as raised:
        episodes_of(parallelEnv(dummy(n=50), wrappers=[broken]))
    assert len(str(raised.value).splitlines()) < 30
