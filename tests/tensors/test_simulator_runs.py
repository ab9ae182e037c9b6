"""`train` and `evaluate` on simulators, and how they are told from other environments."""

import json
import socket
import tomllib
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import ROOT, box, finish, same_weights, start
from devices import PretendGpu
from gymnasium.vector import AutoresetMode, VectorEnv
from sims import Robots, Samples, Walk, Walks

import ppo
import ppo.episodes
from envs.cartpoles import CartPoles
from ppo import InputError, parallelEnv
from ppo.cli import record
from ppo.runs.env_setup import open_envs
from ppo.runs.spec import new_run_spec
from ppo.utils.process_group import ProcessGroup

pytestmark = pytest.mark.usefixtures("no_curve")
QUICK = {"rollout_length": 8, "epochs": 2, "eval_episodes": 0, "quiet": True, "seed": 0}
EXAMPLE = f"{ROOT}/envs/cartpoles.py:CartPoles"


def test_a_robot_learns_with_a_privileged_critic_and_logs_its_means(capsys):
    settings = QUICK | {"steps": 8192, "lr": 5e-3, "gamma": 0.5, "eval_episodes": 40}
    run = ppo.train(gym.wrappers.OrderEnforcing(Robots(64)), **settings)
    assert run.metrics[0]["episode_return"] < -2 and run.eval_return > -0.1
    assert ppo.load(run.dir).predict({"policy": [0.5]}) == pytest.approx(0.5, abs=0.15)
    assert run.metrics[-1]["info_log/Curriculum/level"] == 3
    assert run.metrics[0]["info_log/Episode_Reward/near"] < -0.5
    assert "only the critic" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "settings", "unseen"),
    [
        (["state", "privileged_state"], {}, ["privileged_state"]),
        (["actor", "camera", "critic"], {"recurrent": True}, ["critic"]),
        (["policy", "critic"], {"critic_only": "none"}, []),
        (["policy", "critic", "goal"], {"critic_only": ["goal"]}, ["goal"]),
        (["critic"], {}, []),
    ],
)
def test_privileged_keys_move_no_action_and_a_run_resumes_as_it_began(keys, settings, unseen):
    space = gym.spaces.Dict({key: box(-1, 1, (2,)) for key in keys})
    make = partial(Samples, space, box(-1, 1, (1,)))
    ppo.train(make(), steps=48, pause_at=24, out="run", engine="torch", **QUICK | settings)
    policy = ppo.train(make(), resume="run", quiet=True).policy
    assert tomllib.loads(Path("run/config.toml").read_text())["critic_only"] == unseen

    def action(changed):
        states = {key: torch.full((1, 2), float(key == changed)) for key in keys}
        return policy.act(states, noise=torch.zeros(1, 1))["a"]

    assert [key for key in keys if action(key) == action(None)] == unseen


def test_a_seed_repeats_and_a_resumed_run_starts_new_episodes_with_a_notice(capsys):
    def resumed(out):
        ppo.train(Walks(4), steps=128, pause_at=64, out=out, **QUICK)
        assert "afresh" not in capsys.readouterr().err
        run = ppo.train(simulator := Walks(4), resume=out, quiet=True)
        assert capsys.readouterr().err.count("start afresh") == 1
        return run, simulator

    (first, simulator), (second, _) = resumed("a"), resumed("b")
    ppo.train(unbroken := Walks(4), steps=128, **QUICK)
    assert same_weights(first.policy, second.policy) and not simulator.closed
    assert list(first.metrics["steps"]) == [32, 64, 96, 128]
    assert len(simulator.seeds) == len(unbroken.seeds) == 1 and simulator.seeds != unbroken.seeds


def test_scores_are_taken_on_the_simulator_itself():
    made = []

    def make(num_envs, seed=None):
        made.append(Walks(num_envs))
        return made[-1]

    run = ppo.train(make, num_envs=4, steps=96, eval_every=32, **QUICK | {"eval_episodes": 6})
    (simulator,) = made
    trained, scored = simulator.seeds[:9:3], simulator.seeds[1:9:3]
    assert len(set(trained)) == 3 and len(set(scored)) == 1 and simulator.closed
    copies = [lambda i=i: Walk(i) for i in range(4)]
    plain = ppo.evaluate(run.policy, parallelEnv(copies, workers=0), 6)
    ours = ppo.evaluate(run.policy, Walks(4), 6)
    assert (ours.returns, ours.lengths, ours.infos) == (plain.returns, plain.lengths, plain.infos)
    assert run.eval_return == run.metrics[-1]["eval_return"] == plain.mean


class Own(torch.nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.inputs = ppo.nn.ObservationNormalizer(observation_space)
        self.actor, self.critic = ppo.nn.ActionHead(3, action_space), ppo.nn.ValueHead(3)

    def act(self, states, actions=None, mask=None):
        x = self.inputs(states)
        return self.actor(x, actions, mask=mask) | {"v": self.critic(x), "size": x.norm(dim=1)}

    def update_normalizers(self, states, returns):
        self.inputs.update(states)
        self.critic.update(returns)


class Frugal(ppo.PPO):
    def advantages(self, rollout):
        advantages, returns = super().advantages(rollout)
        return advantages - rollout.extras["cost"].view_as(returns), returns

    def loss(self, batch, out):
        return super().loss(batch, out) | {
            "size": (out["v"] - batch.extras["size"]).square().mean()
        }


class Rightward(ppo.Callback):
    def on_rollout(self, run, rollout):
        assert rollout.rewards.is_cuda and rollout.next_states.is_cuda
        rollout.rewards = 100.0 * (rollout.actions == 2)
        run.log("right", (rollout.actions == 2).float().mean())
        run.envs.set_attr("bonus", 2.0)


@pytest.mark.slow
def test_own_policies_learners_and_callbacks_run_on_the_simulators_device():
    own = {"policy": Own, "learner": Frugal, "callback": Rightward, "info_keys": ["cost"]}
    own["novelty_until_reward"] = 0  # or the first update reads the rewards, to see if they're rare
    with PretendGpu() as gpu:
        simulator = Walks(16, "cuda")
        run = ppo.train(
            simulator, steps=768, lr=0.2, lr_schedule="constant", gamma=0, **own, **QUICK
        )
    assert run.config.device == "cuda" and simulator.bonus == 2
    assert run.metrics[-1]["right"] > run.metrics[0]["right"] + 0.15
    assert run.metrics[-1]["loss_size"] > 0
    assert max(size for size, callers in gpu.reads if "update" in callers) < 16
    own["callback"] = type("Rightward", (ppo.Callback,), {})
    ppo.train(again := Walks(16), resume=run.dir, device="cpu", quiet=True, steps=896, **own)
    assert again.bonus == 2


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"num_envs": 8}, (8, 256, 128, 10, 100_000)),
        ({"num_envs": 32}, (32, 64, 128, 10, 102_400)),
        ({}, (4096, 32, 8192, 4, 50 * 4096 * 32)),
        ({"rollout_length": 8, "epochs": 7, "steps": 5}, (4096, 8, 2048, 7, 5)),
        (
            {"env": lambda num_envs=1024: Walks(num_envs), "minibatch_size": 9},
            (1024, 32, 9, 4, 50 * 1024 * 32),
        ),
        (
            {"env": lambda num_envs: gym.make_vec("CartPole-v1", num_envs)},
            (8, 256, 128, 10, 100_000),
        ),
        ({"env": parallelEnv(Walks(1024))}, (1024, 32, 2048, 4, 50 * 1024 * 32)),
        ({"env": lambda: Walks(1024)}, (1024, 32, 2048, 4, 50 * 1024 * 32)),
        ({"env": lambda: gym.make_vec("CartPole-v1", 32)}, (32, 64, 128, 10, 102_400)),
        ({"env": lambda: Walk(0), "num_envs": 32, "workers": 0}, (32, 256, 128, 10, 100_000)),
    ],
)
def test_sizes_follow_the_copies_unless_they_are_given(given, expected):
    spec = new_run_spec({"env": EXAMPLE} | given, use_preset=False)
    with open_envs(spec.config, ProcessGroup()) as envs:
        spec.settle(envs, ProcessGroup())
    names = "num_envs", "rollout_length", "minibatch_size", "epochs", "steps"
    assert tuple(spec.config[name] for name in names) == expected


def never_resetting():
    simulator = Walks(2)
    simulator.metadata = {"autoreset_mode": AutoresetMode.DISABLED}
    return simulator


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Walks(2), {"num_envs": 3}, "num_envs is 3, but env has 2"),
        (Walks(2), {"env_kwargs": {"last": None}}, "env_kwargs can't be applied"),
        (Walks(2), {"seeds": 2}, "environments of its own"),
        (Walks(2), {"self_play": True}, "self-play"),
        (Walks, {"workers": 2}, "workers can't be applied"),
        (Walks, {"env_kwargs": {"lost": 1}}, "arguments don't fit.*lost"),
        (lambda num_envs: Walks(3), {}, "the simulator made 3"),
        (lambda: type("Half", (Walks,), {"single_action_space": None})(2), {}, "no single_action"),
        (
            lambda num_envs: Walks(num_envs, "meta"),
            {"device": "cpu"},
            "on meta, and the policy is on cpu",
        ),
        (never_resetting(), {}, "must reset its finished copies"),
    ],
)
def test_what_cannot_apply_is_refused(env, settings, message):
    with pytest.raises(InputError, match=message):
        ppo.train(env, **QUICK | {"num_envs": 2, "steps": 16} | settings)


class Subclassed(Walks, VectorEnv):
    def __init__(self, takes_arrays):
        super().__init__(3, next_step=takes_arrays, masks=False)
        self.convert = torch.tensor if takes_arrays else torch.Tensor.clone

    def step(self, actions):
        return super().step(self.convert(actions))


def test_what_was_stepped_through_numpy_still_is(capsys):
    def rewards(env, **settings):
        seen = []
        spy = type("Spy", (ppo.Callback,), {"on_rollout": lambda _, run, r: seen.append(r.rewards)})
        ppo.train(env, steps=8, callback=spy, **QUICK | settings)
        return type(seen[0])

    assert rewards(Subclassed(takes_arrays=False)) is torch.Tensor
    assert "through NumPy" not in capsys.readouterr().err
    assert rewards(Subclassed(takes_arrays=True)) is np.ndarray
    assert "through NumPy" in capsys.readouterr().err
    arrays = gym.make_vec("CartPole-v1", 2)
    arrays.device = "cuda"  # of a model inside it, say
    assert rewards(arrays) is np.ndarray
    assert rewards(lambda num_envs=1: Walk(num_envs), workers=0) is np.ndarray
    assert rewards(lambda num_envs: Walk(0), env_kwargs={"num_envs": 2}, workers=0) is np.ndarray


@pytest.mark.filterwarnings("ignore:PyTorch was compiled without cuDNN")
def test_a_vector_class_on_a_gpu_is_a_simulator_and_memory_learns_there():
    class OnGpu(Walks, VectorEnv):
        """As ManiSkill's, which names no autoreset mode."""

    with PretendGpu():
        simulator = OnGpu(4, "cuda", last="final_observation")
        run = ppo.train(simulator, steps=64, recurrent=True, **QUICK | {"epochs": 1})
    assert run.envs.stepper.on_tensors and max(run.metrics["kl"]) < 1e-6


def test_episodes_are_recorded_with_their_true_last_observations():
    run = ppo.train(EXAMPLE, num_envs=4, steps=32, **QUICK)
    record.main(
        "ppo", [str(run.dir), "--episodes", "3", "--out", "played.safetensors", "--seed", "0"]
    )
    lasts = np.abs(
        [episode.obs[-1] for episode in ppo.episodes.load_episodes("played.safetensors")]
    )
    assert len(lasts) == 3 and ((lasts[:, 0] > 2.4) | (lasts[:, 2] > 0.2)).all()
    with pytest.raises(InputError, match="draws nothing"):
        ppo.evaluate(run.policy, video="policy.gif")


def test_a_time_limit_goes_to_a_function_that_takes_one():
    run = ppo.train(CartPoles, num_envs=4, steps=32, max_episode_steps=3, **QUICK)
    assert run.metrics[-1]["episode_length"] == 3
    assert ppo.evaluate(run.policy, episodes=5).lengths == [3] * 5


@pytest.mark.slow
def test_the_commands_train_the_example_and_its_export_balances_gymnasiums_pole():
    runtime = pytest.importorskip("onnxruntime")
    flags = ["--num-envs", "512", "--steps", "500k", "--seed", "0", "--out", "run", "--json"]
    status, output, errors = finish(start(ROOT / "train.py", "--env", EXAMPLE, *flags))
    assert status == 0 and json.loads(output)["eval_return"] > 450, errors
    assert ppo.evaluate("run", trust=True).mean > 450
    ppo.export("run", "policy.onnx")
    session, env = runtime.InferenceSession("policy.onnx"), gym.make("CartPole-v1")
    obs, name = env.reset(seed=0)[0], session.get_inputs()[0].name
    for _ in range(200):
        obs, _, terminated, *_ = env.step(session.run(None, {name: obs[None]})[0][0])
        assert not terminated


RANK = """
import os, sims, torch, ppo
from tensors.test_simulator_runs import QUICK, Own
for policy in None, Own:
    out = f"run-{bool(policy)}"
    ppo.train(sims.Walks, num_envs=4, steps=128, pause_at=64, policy=policy, out=out, **QUICK)
    run = ppo.train(sims.Walks, resume=out, policy=policy, quiet=True, eval_episodes=2)
    print(run.steps, sum(float(x.sum()) for x in run.policy.state_dict().values()))
print(run.envs.vector_env.seeds[0])
"""


@pytest.mark.slow
def test_two_ranks_have_a_simulator_each_and_keep_equal_weights():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    Path("rank.py").write_text(RANK)
    ranks = [start("rank.py", env=shared | {"RANK": str(rank)}) for rank in range(2)]
    results = list(map(finish, ranks))
    assert [status for status, *_ in results] == [0, 0], results
    (*first, seed), (*second, other_seed) = (output.splitlines() for _, output, _ in results)
    assert first == second and first[0].startswith("128 ") and seed != other_seed
