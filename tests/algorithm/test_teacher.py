"""A student drawn toward a teacher, and played without what only the teacher saw."""

import copy
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import ACTION_SPACES, SMALL, box, same_weights
from gymnasium import spaces
from torch import nn
from torch.distributions import Categorical, Normal, kl_divergence

import ppo

pytestmark = pytest.mark.usefixtures("no_curve")
QUICK = SMALL | {"rollout_length": 16, "epochs": 1, "hidden": [8]}


class Hinted(gym.Env):
    """It pays nothing, so all that a student learns is from its teacher. `hint` is `-sign`."""

    action_space = spaces.Discrete(2)

    def __init__(self, keys=("hint", "sign")):
        self.observation_space = spaces.Dict({key: box(-1, 1, (1,)) for key in keys})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def step(self, action):
        self.time, is_right = self.time + 1, action == (self.sign > 0)
        return self.look(), 0.0, self.time == 5, False, {"right": float(is_right)}

    def look(self):
        self.sign = self.np_random.choice([-1, 1])
        both = {"hint": np.float32([-self.sign]), "sign": np.float32([self.sign])}
        return {key: both[key] for key in self.observation_space}


class Script:
    def predict(self, obs):
        return int(obs["sign"][0] > 0)


def knowing(space):
    """A network that takes its first input for the sign."""
    policy = ppo.ActorCritic(space, Hinted.action_space, hidden=[], seed=0)
    policy.actor.weight.data[:, 0] = torch.tensor([-3.0, 3.0])
    return policy


class Own(nn.Module):
    def __init__(self, observation_space, action_space, reads="hint"):
        super().__init__()
        self.reads, self.actor, self.critic = reads, nn.Linear(1, 2), nn.Linear(1, 1)

    def act(self, states, actions=None):
        choice = Categorical(logits=self.actor(states[self.reads]))
        a, v = choice.sample() if actions is None else actions, self.critic(states["sign"])
        return {"a": a, "log_pi_a": choice.log_prob(a), "ent": choice.entropy(), "v": v}


@pytest.mark.parametrize(
    ("teacher", "student"),
    [
        (lambda: knowing(Hinted(["sign"]).observation_space), {"hidden": [8]}),
        (lambda: knowing(box(-1, 1, (1,))), {"policy": Own}),
        (Script, {"hidden": [8], "recurrent": True}),
    ],
)
def test_a_student_learns_from_any_teacher_and_plays_without_its_keys(teacher, student):
    settings = SMALL | {"rollout_length": 16, "steps": 384, "lr": 0.05, "epochs": 3} | student
    run = ppo.train(Hinted, teacher=teacher(), critic_only="sign", **settings)
    losses = run.metrics["loss_teacher"]
    assert losses[-1] < losses[0] / 2
    loaded = ppo.load(run.dir, policy=student.get("policy"))
    assert ppo.evaluate(loaded, Hinted(["hint"]), 8, seed=0).infos == {"right": 1}
    assert [loaded.predict({"hint": [x]}) for x in (-1, 1)] == [1, 0]


def test_its_term_is_the_weighted_kl_divergence():
    with ppo.parallelEnv(Hinted, 8, seed=0, workers=0) as envs:
        student = ppo.ActorCritic(envs.observation_space, envs.action_space, seed=1)
        rollout = ppo.collect_trajectories(envs, student, 256)
    teacher = knowing(envs.observation_space)
    teacher.actor.weight.data /= 6
    chances = [Categorical(logits=policy(rollout.states)[0]) for policy in (teacher, student)]
    settings = {"teacher_coef": lambda x: 4 * x, "lr": 0, "epochs": 1, "seed": 0}
    learner = ppo.PPO(student, teacher=teacher, **settings)
    found = learner.update(rollout, progress=0.5)["loss_teacher"]
    assert found == pytest.approx(2 * kl_divergence(*chances).mean().item(), rel=0.2)


def test_a_teacher_remembers_from_rollout_to_rollout_as_if_it_had_acted():
    with ppo.parallelEnv(Hinted, 3, seed=0, workers=0) as envs:
        student = ppo.ActorCritic(envs.observation_space, envs.action_space, recurrent=True, seed=0)
        student.actor.weight.data *= 300
        learner = ppo.PPO(student, teacher=copy.deepcopy(student), lr=0, epochs=1, value_coef=0)
        student.update_normalizers = lambda *_: None
        for _ in range(3):
            rollout = ppo.collect_trajectories(envs, student, 7)
            assert learner.update(rollout)["loss_teacher"] == pytest.approx(0, abs=1e-5)


def test_a_resumed_run_keeps_the_teacher_that_it_began_with():
    teacher = ppo.train(Hinted, recurrent=True, steps=64, out="teacher", **QUICK)
    settings = QUICK | {"steps": 192, "teacher": "teacher", "teacher_coef": 2}
    whole, paused = (ppo.train(Hinted, pause_at=at, **settings) for at in (None, 1))
    shutil.rmtree(teacher.dir)
    assert same_weights(ppo.train(Hinted, resume=paused.dir, quiet=True).policy, whole.policy)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"teacher": lambda: "nowhere"}, "teacher can't be loaded.*nowhere"),
        ({"teacher": lambda: knowing(box(-1, 1, (3,)))}, "no part of the environment's"),
        ({"teacher": lambda: knowing(box(-1, 1, (1,)))}, "name its own in --critic-only"),
        ({"teacher": lambda: ppo.ActorCritic(box(0, 1, (1,)), box(0, 1, (1,)))}, "action space"),
        ({"teacher_coef": lambda: 2}, "needs (a |--)teacher"),
        ({"policy": lambda: Own, "critic_only": lambda: "hint"}, r"depend on observation\['hint"),
    ],
)
def test_what_would_teach_wrongly_is_refused(settings, words):
    with pytest.raises(ppo.InputError, match=words):
        ppo.train(Hinted, steps=64, **SMALL, **{name: make() for name, make in settings.items()})


def test_a_loss_gets_the_parameters_of_the_distribution_with_gradients():
    policy = ppo.ActorCritic(box(-1, 1, (2,)), ACTION_SPACES["mixed"], seed=0)
    policy.actor.weight.data *= 100
    states = torch.randn(5, 2, generator=torch.Generator().manual_seed(0))
    actions = policy.act(states)["a"]
    out, (first, number, second) = policy.act(states, actions), actions["a"]
    numbers = torch.cat([actions["z"], number[:, None]], 1)
    expected = Normal(out["mean"], out["std"]).log_prob(numbers).sum(1)
    for logits, choice in zip(out["logits"].split([3, 2], 1), (first, second), strict=True):
        expected = expected + Categorical(logits=logits).log_prob(choice)
    assert torch.allclose(out["log_pi_a"], expected, atol=1e-5)
    assert all(out[name].requires_grad for name in ("logits", "mean", "std"))


@pytest.mark.parametrize("copies", [1, 2])
def test_a_further_output_keeps_its_shape_whatever_the_copies(copies):
    class Echo(Own):
        def act(self, states, actions=None):
            return super().act(states, actions) | {"echo": states["hint"]}

    class Reading(ppo.PPO):
        def loss(self, batch, out):
            assert batch.extras["echo"].equal(out["echo"])
            return super().loss(batch, out)

    run = ppo.train(Hinted, policy=Echo, learner=Reading, steps=1, **SMALL | {"num_envs": copies})
    assert run.status == "finished"
