"""Kinds of environment x kinds of policy x engines, through public names alone.

In each cell the first minibatch's ratio is 1, a resumed run equals an unbroken one, and `evaluate`
agrees with a plain loop.
"""

import contextlib
import gc
import itertools
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import box, same_weights
from devices import PretendGpu
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from torch import nn

import ppo

pytestmark = pytest.mark.usefixtures("no_curve")
COPIES, LENGTH = 2, 4
SETTINGS = {"rollout_length": 6, "steps": 36, "minibatch_size": 12, "epochs": 1, "lr": 0.05}
SETTINGS |= {"seed": 0, "eval_episodes": 0, "quiet": True, "compile": "off"}
# Sources whose episodes start afresh on resuming must end them with each rollout.
WHOLE_EPISODES = {"rollout_length": LENGTH, "steps": 24, "minibatch_size": 8}


class Walk(gym.Env):
    """A point that the actions move, and that is paid for its place. Its time limit bootstraps."""

    observation_space, action_space = box(-9, 9, (2,)), box(-1, 1, (1,))
    is_random = True

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = self.np_random.uniform(-1, 1) * self.is_random, 0
        return self.look(), {}

    def step(self, action):
        self.place, self.time = self.place + self.push(action), self.time + 1
        return self.look(), -abs(self.place - 1), False, self.time == LENGTH, {}

    def push(self, action):
        return float(action[0])

    def look(self):
        return np.array([self.place, self.time], np.float32)


class Steady(Walk):
    is_random = False


class Masked(Walk):
    observation_space = spaces.Dict(at=Walk.observation_space, turn=spaces.Discrete(3))
    action_space = spaces.Discrete(3)

    def action_masks(self):
        return np.arange(3) != self.time % 3

    def push(self, action):
        assert self.action_masks()[action]
        return float(action) - 1

    def look(self):
        return {"at": super().look(), "turn": self.time % 3}


class Crowded(Masked):
    """Sets that begin empty and grow, and a mask over pairs."""

    point = box(-9, 9, (2,))
    observation_space = spaces.Dict(trail=spaces.Sequence(point), map=spaces.Graph(point, None))
    action_space = spaces.MultiDiscrete([3, 4])

    def action_masks(self):
        return np.eye(3, 4, self.time % 2, dtype=bool)

    def push(self, action):
        assert self.action_masks()[tuple(action)]
        return float(action[0]) - 1

    def look(self):
        nodes = Walk.look(self) + np.arange(self.time)[:, None]
        links = [(k, 0) for k in range(self.time)]
        return {"trail": tuple(nodes), "map": spaces.GraphInstance(nodes, None, links)}


class Pictured(Walk):
    observation_space = spaces.Box(0, 255, (1, 8, 8), np.uint8)
    action_space = spaces.MultiDiscrete([2, 2])

    def push(self, action):
        return float(action[0] - action[1])

    def look(self):
        return (np.arange(64).reshape(1, 8, 8) * (self.place + 9) % 256).astype(np.uint8)


class Simulator:
    """`Steady` on tensors."""

    single_observation_space, single_action_space = Walk.observation_space, Walk.action_space

    def __init__(self, num_envs, device="cpu"):
        self.num_envs, self.device = num_envs, device

    def reset(self, *, seed=None):
        self.state, self.time = torch.zeros(self.num_envs, 2, device=self.device), 0
        return self.state, {}

    def step(self, actions):
        last = self.state + torch.cat([actions, torch.ones_like(actions)], dim=1)
        self.time = (self.time + 1) % LENGTH
        self.state = last * bool(self.time)
        cut = torch.full((self.num_envs,), not self.time, device=self.device)
        return self.state, -(last[:, 0] - 1).abs(), torch.zeros_like(cut), cut, {"final_obs": last}


class Game:
    """Two agents in parallel, each on a `Walk` of its own."""

    metadata, render_mode, possible_agents = {}, None, ["left", "right"]

    def __init__(self, walk=Walk):
        self.left, self.right = walk(), walk()

    def observation_space(self, agent):
        return Walk.observation_space

    def action_space(self, agent):
        return Walk.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        obs = {agent: getattr(self, agent).reset(seed=seed)[0] for agent in self.agents}
        return obs, {agent: {} for agent in self.agents}

    def step(self, actions):
        steps = {agent: getattr(self, agent).step(action) for agent, action in actions.items()}
        self.agents = [agent for agent, step in steps.items() if not step[3]]
        return tuple({agent: step[k] for agent, step in steps.items()} for k in range(5))

    def close(self):
        pass


class Games:
    """`Game` on tensors, but that both agents start at 0."""

    possible_agents = Game.possible_agents
    observation_space, action_space = Game.observation_space, Game.action_space

    def __init__(self, num_envs, device="cpu"):
        self.num_envs, self.device = num_envs, device
        self.each = {agent: Simulator(num_envs, device) for agent in self.possible_agents}

    def reset(self, seed=None):
        return {agent: one.reset()[0] for agent, one in self.each.items()}, {}

    def step(self, actions):
        steps = {agent: self.each[agent].step(action) for agent, action in actions.items()}
        *parts, infos = ({agent: step[k] for agent, step in steps.items()} for k in range(5))
        return *parts, {"final_obs": {agent: info["final_obs"] for agent, info in infos.items()}}


def vector():
    return SyncVectorEnv([Steady] * COPIES, autoreset_mode=AutoresetMode.SAME_STEP)


def vec_env():
    return pytest.importorskip("stable_baselines3.common.vec_env").DummyVecEnv([Steady] * COPIES)


class FromParts(nn.Module):
    """With the layers that differ between training and evaluation."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.normalizer = ppo.nn.ObservationNormalizer(observation_space)
        self.encoder = ppo.nn.Encoder(observation_space)
        layers = nn.Linear(self.encoder.size, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Tanh()
        self.trunk = nn.Sequential(*layers)
        self.actor, self.critic = ppo.nn.ActionHead(8, action_space), ppo.nn.ValueHead(8)

    def act(self, states, actions=None, mask=None, noise=None):
        x = self.trunk(self.encoder(self.normalizer(states)))
        return self.actor(x, actions, mask=mask, noise=noise) | {"v": self.critic(x)}

    def update_normalizers(self, states, returns):
        self.normalizer.update(states)
        self.critic.update(returns)


# How `train` gets it, its settings, and one copy for a plain loop.
ENVIRONMENTS = {
    "copies": (lambda: Walk, {"workers": 0}, Walk),
    "masks and a Dict": (lambda: Masked, {"workers": 0}, Masked),
    "images": (lambda: Pictured, {"workers": 0}, Pictured),
    "sets": (lambda: Crowded, {"workers": 0, "max_elements": 4, "max_edges": 4}, Crowded),
    "vector": (vector, WHOLE_EPISODES, Steady),
    "VecEnv": (lambda: vec_env, WHOLE_EPISODES, Steady),
    "wrapped vector": (vector, WHOLE_EPISODES | {"wrapper": ["OrderEnforcing"]}, Steady),
    "one object": (Masked, {"num_envs": 1, "steps": 18}, Masked),
    "simulator": (lambda: Simulator, WHOLE_EPISODES, Steady),
    "game": (lambda: Game, {"workers": 0}, Game),
    "game on tensors": (lambda: Games, WHOLE_EPISODES | {"num_envs": 1}, partial(Game, Steady)),
    "workers": (lambda: Masked, {"workers": 2}, Masked),
}
POLICIES = {
    "stock": {"hidden": [8]},
    "memory": {"hidden": [8], "recurrent": True},
    "own": {"policy": FromParts},
    "student": {"hidden": [8], "teacher": "teacher"},
}
ENGINES = {
    "compiled": {"engine": "compiled"},
    "torch": {"engine": "torch"},
    "exported": {"engine": "torch", "compile": "auto"},
    "gpu": {"device": "cuda"},
    "real gpu": {"device": "cuda", "compile": "auto"},
}


def cells():
    for env, policy, engine in itertools.product(ENVIRONMENTS, POLICIES, ENGINES):
        has_no_kernels = engine == "compiled" and (policy != "stock" or env in ("images", "sets"))
        if engine == "exported":  # which takes seconds, and acts alike for the other policies
            if policy in ("memory", "own") and env not in ("simulator", "game on tensors"):
                yield pytest.param(env, policy, engine, marks=pytest.mark.slow)
        elif engine == "real gpu":
            yield pytest.param(env, policy, engine, marks=pytest.mark.cuda)
        elif not has_no_kernels:
            is_usual = env in ("copies", "masks and a Dict", "simulator", "game")
            is_slow = env == "workers" or policy == "student"
            is_slow |= (
                (policy != "own" or not is_usual)
                if engine == "gpu"
                else (policy != "stock" and not is_usual)
            )
            yield pytest.param(env, policy, engine, marks=[pytest.mark.slow] * is_slow)


def plain_return(policy, env, seed):
    policy.reset()
    obs, _ = env.reset(seed=seed)
    total = 0
    for _ in range(LENGTH):
        if isinstance(env, Game):
            obs, rewards, *_ = env.step({k: policy.predict(x, agent=k) for k, x in obs.items()})
            total += np.mean(list(rewards.values()))
        else:
            mask = env.action_masks() if isinstance(env, Masked) else None
            obs, reward, *_ = env.step(policy.predict(obs, mask=mask))
            total += reward
    return total


@pytest.mark.parametrize(("env", "policy", "engine"), list(cells()))
def test_a_combination(env, policy, engine, monkeypatch, capsys):
    monkeypatch.setattr("ppo.runs.learner_setup.repays_exporting", lambda _: True)
    source, own, single = ENVIRONMENTS[env]
    settings = SETTINGS | {"num_envs": COPIES} | own | POLICIES[policy] | ENGINES[engine]
    train = partial(ppo.train, **settings)
    if policy == "student":
        train(source(), out="teacher", teacher=None, recurrent=True, pause_at=1, device="cpu")
    with PretendGpu() if engine == "gpu" else contextlib.nullcontext():
        whole = train(source(), out="whole")
        train(source(), out="resumed", pause_at=1)
        train(source(), resume="resumed")
        scored = source()
        scored = scored(COPIES, whole.config.device) if scored in (Simulator, Games) else scored
        returns = ppo.evaluate(whole.policy, scored, episodes=3, seed=5).returns
    # Each update is one gradient step, so its figures are those of its first minibatch.
    assert len(whole.metrics) == 3 and min(whole.metrics["grad_norm"]) > 0
    assert max(np.abs(whole.metrics["kl"])) < 1e-6 and not any(whole.metrics["clip_fraction"])
    assert len(whole.learner.compiler.exported) == (engine == "exported")
    assert "eagerly" not in capsys.readouterr().err or engine == "real gpu"
    loaded = ppo.load("whole")
    assert same_weights(ppo.load("resumed"), loaded)
    expected = [plain_return(loaded, single(), seed) for seed in (5, 6, 7)]
    assert returns == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("env", ["copies", "masks and a Dict", "images", "sets", "game"])
@pytest.mark.parametrize("policy", ["stock", "memory"])
def test_no_batch_waits_for_the_garbage_collector(env, policy):
    """One that did would pile up, by a minibatch for each gradient step."""
    source, own, _ = ENVIRONMENTS[env]
    with ppo.parallelEnv(source(), COPIES, **own) as envs:
        network = ppo.ActorCritic(envs.observation_space, envs.action_space, **POLICIES[policy])
        learner = ppo.PPO(network, epochs=1, compile="off")
        learner.update(ppo.collect_trajectories(envs, network, 6))
        gc.collect(1)
        gc.disable()  # so that all new objects stay in the youngest generation
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            learner.update(ppo.collect_trajectories(envs, network, 6))
            gc.collect(0)
            held = gc.get_referents(*gc.garbage)
        finally:
            gc.set_debug(0)
            gc.garbage.clear()
            gc.enable()
    assert not [x.shape for x in held if isinstance(x, torch.Tensor | np.ndarray)]
