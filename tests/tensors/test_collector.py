"""Rollouts on tensors, against those on arrays of the same task written plainly."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import ACTION_SPACES, OBSERVATION_SPACES, box
from devices import PretendGpu
from gymnasium.vector import SyncVectorEnv
from sims import Robots, Samples, Walk, Walks

import ppo
from envs.cartpoles import CartPoles
from ppo import ActorCritic, InputError, RunError, collect_trajectories, parallelEnv
from ppo.errors import forget_notices
from ppo.nn.batches import to_numpy
from ppo.utils.nested import map_leaves, walk

FIELDS = "log_probs_old states actions rewards values dones vals_last terminations truncations "
FIELDS += "final_values valid masks memory final_rows final_states next_states extras "
FIELDS += "episode_returns episode_lengths"


@pytest.fixture(autouse=True)
def notices_anew():
    forget_notices()


def policy_for(envs, **shape):
    policy = ActorCritic(envs.observation_space, envs.action_space, hidden=[8], seed=0, **shape)
    with torch.no_grad():
        policy.critic.weight.copy_(torch.linspace(-1, 1, 8))
        policy.actor.weight *= 50
    return policy


def assert_close(ours, theirs):
    for (path, a), (_, b) in zip(walk(ours), walk(theirs), strict=True):
        if a is not None or b is not None:
            np.testing.assert_allclose(to_numpy(a), to_numpy(b), 1e-4, 1e-5, err_msg=str(path))


def both(device="cpu", next_step=False, **habits):
    mode = "NextStep" if next_step else "SameStep"
    plain = SyncVectorEnv([partial(Walk, i) for i in range(5)], autoreset_mode=mode)
    simulator = Walks(5, device, next_step=next_step, **habits)
    return parallelEnv(simulator, seed=3), parallelEnv(plain, seed=3)


@pytest.mark.parametrize(
    ("engine", "shape"),
    [("compiled", {"separate_critic": True}), ("torch", {}), ("torch", {"recurrent": True})],
)
@pytest.mark.parametrize("habits", [{}, {"last": "final_observation"}, {"next_step": True}])
def test_rollouts_and_advantages_are_those_on_arrays(habits, engine, shape):
    pair = both(**habits)
    policy = policy_for(pair[0], **shape)
    for turn in range(2):  # episodes, their returns and the memory go on
        ours, theirs = (
            collect_trajectories(e, policy, 9, engine=engine, info_keys=["cost"]) for e in pair
        )
        assert theirs.final_values.any() and (theirs.terminations.any() or turn)
        assert isinstance(ours.rewards, torch.Tensor)
        for rollout in ours, theirs:  # GAE never reads those that follow an ending
            rollout.vals_last *= rollout.valid[-1] & ~rollout.dones[-1]
        assert_close(*({k: getattr(r, k) for k in FIELDS.split()} for r in (ours, theirs)))
        assert_close(ppo.compute_gae(ours), ppo.compute_gae(theirs))
        assert ours.episode_infos == theirs.episode_infos
        assert ours.reward_range() == theirs.reward_range()


@pytest.mark.parametrize("next_step", [False, True])
@pytest.mark.parametrize("length", [1, 4, 24])
def test_episodes_are_those_of_a_plain_loop_however_rollouts_cut_them(length, next_step):
    for envs in both(next_step=next_step):
        policy, walks = policy_for(envs), [Walk(i) for i in range(5)]
        rollouts = [collect_trajectories(envs, policy, length) for _ in range(24 // length)]
        actions = torch.cat([r.actions for r in rollouts]).view(24, 5)
        valid = np.concatenate([to_numpy(r.valid) for r in rollouts])
        expected, rewards = [], [[] for walk in walks if walk.reset()]
        for t, i in np.argwhere(valid):
            _, reward, terminated, truncated, _ = walks[i].step(actions[t, i])
            rewards[i].append(reward)
            if terminated or truncated:
                expected.append((sum(rewards[i]), len(rewards[i])))
                rewards[i].clear()
                walks[i].reset()
        found = [
            e for r in rollouts for e in zip(r.episode_returns, r.episode_lengths, strict=True)
        ]
        assert found == expected and len(found) > 10 and valid.all() != next_step


@pytest.mark.parametrize("habits", [{}, {"next_step": True}])
def test_updates_on_a_device_are_those_on_arrays(habits):
    def trained(envs, device):
        policy = policy_for(envs).to(device)
        learner = ppo.PPO(policy, epochs=2, minibatch_size=16, engine="torch", seed=0)
        metrics = [learner.update(collect_trajectories(envs, policy, 9)) for _ in range(2)]
        return map_leaves(to_numpy, policy.state_dict()), metrics[-1]

    with PretendGpu():
        ours = trained(both("cuda", **habits)[0], "cuda")
    assert_close(ours, trained(both(**habits)[1], "cpu"))


def test_without_a_last_observation_a_time_limit_takes_the_value_before_it(capsys):
    envs = parallelEnv(Walks(5, last=None), seed=0)
    for _ in range(2):
        rollout = collect_trajectories(envs, policy_for(envs), 9)
    cut = rollout.truncations & ~rollout.terminations
    assert cut.any() and torch.equal(rollout.final_values, rollout.values * cut)
    assert capsys.readouterr().err.count("value before the step") == 1
    with pytest.raises(InputError, match="final_obs"):
        _ = rollout.next_states


def test_only_the_rows_that_the_info_flags_have_a_last_observation():
    class Flagged(Walks):
        def step(self, actions):
            *result, info = super().step(actions)
            info["final_obs"][1:] = torch.nan
            return *result, info | {"_final_obs": torch.arange(5) == 0}

    envs, whole = parallelEnv(Flagged(5), seed=0), parallelEnv(Walks(5), seed=0)
    ours, known = (collect_trajectories(e, policy_for(e), 30) for e in (envs, whole))
    expected = ours.values * (ours.truncations & ~ours.terminations)
    assert not torch.equal(expected[:, 0], known.final_values[:, 0]) and expected[:, 1:].any()
    expected[:, 0] = known.final_values[:, 0]
    assert_close(ours.final_values, expected)


@pytest.mark.parametrize("make", [Walks, Robots])
def test_a_rollout_reads_its_device_once_and_an_update_only_a_few_numbers(make):
    def reads(copies, length, epochs):
        with PretendGpu() as gpu:
            envs = parallelEnv(make(copies, "cuda"), seed=0)
            policy = policy_for(envs).to("cuda")
            learner = ppo.PPO(policy, epochs=epochs, minibatch_size=32, recompute_advantages=False)
            for _ in range(2):
                gpu.reads.clear()
                rollout = collect_trajectories(envs, policy, length)
                advantages, _ = ppo.compute_gae(rollout)
                assert len(gpu.reads) == 1 and advantages.is_cuda
                learner.update(rollout)
        return [size for size, _ in gpu.reads[1:]]

    few = reads(3, 5, 1)
    assert reads(8, 8, 2) == few and len(few) <= 10 and max(few) <= 6


def test_the_pretended_gpu_refuses_and_counts_what_a_real_one_would():
    with PretendGpu() as gpu:
        x = torch.ones(3, device="cuda")
        for mistake in (lambda: x + torch.ones(3), lambda: np.asarray(x), x.numpy):
            with pytest.raises((RuntimeError, TypeError)):
                mistake()
        assert (x * 2).sum() and x.cpu().is_cpu and len(x[x > 0]) and x.to("cpu").is_cpu
    assert len(gpu.reads) == 4


def test_the_example_steps_with_no_data_until_the_one_transfer(monkeypatch):
    """Meta tensors have no values, so torch itself would refuse any earlier read."""
    monkeypatch.setattr(torch, "Generator", lambda device: None)
    envs = parallelEnv(CartPoles(4, "meta"))
    policy = policy_for(envs, recurrent=True).to("meta")
    with pytest.raises(NotImplementedError, match="meta") as caught:
        collect_trajectories(envs, policy, 3)
    assert caught.traceback[-1].name == "fetch" and envs.stepper.step_count == 3


IMAGES = gym.spaces.Dict(view=box(0, 255, (8, 8, 3), np.uint8), arm=box(-1, 1, (2,)))


@pytest.mark.parametrize(
    ("observations", "actions"),
    list(zip([*OBSERVATION_SPACES.values(), IMAGES], ACTION_SPACES.values(), strict=True)),
)
def test_any_spaces_learn_on_a_device_and_actions_arrive_within_theirs(observations, actions):
    with PretendGpu() as gpu:
        envs = parallelEnv(simulator := Samples(observations, actions, device="cuda"))
        policy = policy_for(envs, initial_std=5).to("cuda")
        rollout = collect_trajectories(envs, policy, 4)
        assert len(gpu.reads) == 1
        assert abs(ppo.PPO(policy, epochs=1).update(rollout)["kl"]) < 1e-6
        batches = [map_leaves(to_numpy, batch) for batch in simulator.actions]
    assert all(batch in gym.vector.utils.batch_space(actions, 3) for batch in batches)


def test_stepping_by_hand_and_collecting_share_their_episodes():
    pair = both()
    policy, results = policy_for(pair[0], recurrent=True), []
    for envs in pair:
        first = envs.reset()
        before = collect_trajectories(envs, policy, 4)
        steps = [envs.step(np.full(5, 2)) for _ in range(3)]
        after = collect_trajectories(envs, policy, 5)
        lasts = [info["final_obs"] for step in steps for info in step[3] if "final_obs" in info]
        numbers = before.states, after.states, after.memory, after.episode_returns
        results.append((first, *(s[:3] for s in steps), lasts, envs.action_masks(), *numbers))
    assert_close(*results)


class Faulty(Walks):
    """At its third step, `spoil` changes what it returns."""

    def __init__(self, spoil):
        super().__init__(4)
        self.spoil, self.count = spoil, 0

    def step(self, actions):
        result, self.count = list(super().step(actions)), self.count + 1
        return tuple(self.spoil(result) or result) if self.count == 3 else tuple(result)


def put(tensor, index, value):
    tensor[index] = value


def cut_with_nan(result):
    result[2][0], result[3][0], result[4]["final_obs"][0] = False, True, np.nan


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda r: put(r[0], (2, 1), np.nan), r"environment 2 .* NaN in observation\[1\].* step 3"),
        (lambda r: put(r[1], 3, np.inf), "environment 3 returned inf in the reward.* step 3"),
        (lambda r: put(r[4]["action_mask"], 1, 0), "environment 1 .* allows no action"),
        (cut_with_nan, "environment 0 .* NaN"),
        (lambda r: put(r[4]["cost"], 0, np.nan) or put(r[4], "final_info", {}), "'cost'.* finite"),
        (lambda r: put(r, 1, r[1][:2]), r"rewards of shape \(2,\), where \(4,\) is due at step 12"),
        (lambda r: put(r, 0, r[0].numpy()), "ndarray as observation, where a torch tensor is due"),
        (lambda r: put(r[4], "final_obs", r[0][:1]), "final_obs.* a row for each copy"),
        (lambda r: r[:4], "other than"),
        (lambda r: 1 / 0, "simulator failed at step 12.*ZeroDivisionError"),
    ],
)
@pytest.mark.parametrize("engine", ["compiled", "torch"])
def test_bad_data_is_named_and_the_next_rollout_starts_afresh(spoil, message, engine):
    envs = parallelEnv(simulator := Faulty(spoil), seed=0)
    with pytest.raises(RunError, match=message):
        collect_trajectories(envs, policy_for(envs), 6, engine=engine, info_keys=["cost"])
    assert collect_trajectories(envs, policy_for(envs), 2).states[:4, 1].tolist() == [0] * 4
    assert len(simulator.seeds) == 2


def test_a_policys_own_faults_are_not_blamed_on_the_simulator():
    envs = parallelEnv(simulator := Samples(box(-1, 1, (2,)), box(-1, 1, (1,))))
    policy = policy_for(envs)
    policy.actor.bias.data[:] = np.nan
    with pytest.raises(RunError, match="the policy gave a NaN .*its own step 1"):
        collect_trajectories(envs, policy, 3, engine="torch")
    with pytest.raises(RunError, match="the policy gave a NaN"):
        collect_trajectories(envs, policy, 3, engine="compiled")
    assert torch.cat(simulator.actions).isfinite().all()

    class Wild:
        def act(self, states):
            return dict.fromkeys(["a", "log_pi_a", "ent", "v"], torch.full([len(states)], 7))

    with pytest.raises(InputError, match=r"outside Discrete\(3\)"):
        collect_trajectories(parallelEnv(Walks(2, masks=False)), Wild(), 3)


def test_a_simulator_that_never_resets_its_copies_is_noticed(capsys):
    class Stuck(CartPoles):
        def step(self, actions):
            self.steps += 1
            return self.state, actions * 1.0, self.steps < 0, self.steps > 10, {}

    for kind, is_told in (CartPoles, False), (Stuck, True):
        envs = parallelEnv(kind, 4)
        collect_trajectories(envs, policy_for(envs), 24)
        assert ("ends at every step" in capsys.readouterr().err) == is_told


def test_the_example_moves_as_gymnasiums_cart_pole_does():
    simulator, plain = CartPoles(1), gym.make("CartPole-v1").unwrapped
    plain.reset()
    plain.state = simulator.reset(seed=0)[0][0].double().numpy()
    for t in range(100):
        *_, terminated, _, info = simulator.step(torch.tensor([t % 3 // 2]))
        obs, _, is_over, *_ = plain.step(t % 3 // 2)
        assert_close((info["final_obs"][0], terminated[0]), (obs, is_over))
        if is_over:
            break
    assert is_over and simulator.state.abs().max() <= 0.05
