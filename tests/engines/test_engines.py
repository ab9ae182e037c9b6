"""The compiled engine, held to autograd; and the learner on both."""

import copy

import numpy as np
import pytest
import torch
import toys
from conftest import ACTION_SPACES, OBSERVATION_SPACES, PLAIN_SHAPE, box, same_weights
from gymnasium import spaces

from ppo import PPO, ActorCritic, InputError, RunError, collect_trajectories, parallelEnv, train
from ppo.accel.numba.flat import FlatNetwork
from ppo.accel.numba.kernels import table
from ppo.accel.numba.kernels.network import activate, activate_backward, tanh
from ppo.accel.numba.team import Team
from ppo.nn.batches import flat_actions

ENGINES = ["compiled", "torch"]
NETWORKS = [
    {"hidden": (64, 64)},
    {"hidden": (13, 5, 9), "separate_critic": True},
    {"hidden": (7, 33)},
    {"hidden": ()},
]


class SomeMasked(toys.Spaced):
    def action_masks(self):
        sizes = self.sizes[self.sizes > 0]
        return np.concatenate([np.arange(n) != (self.t % n if n > 1 else -1) for n in sizes])


def setting(observations="vector", actions="box", masked=False, **network):
    """A factory of equal environments, and a policy far from its initial state."""
    pair = OBSERVATION_SPACES[observations], ACTION_SPACES[actions]
    policy = ActorCritic(*pair, seed=0, **PLAIN_SHAPE | network)

    def make_env():
        env = (SomeMasked if masked else toys.Spaced)(*copy.deepcopy(pair))
        env.sizes = policy.action_layout.choices
        return env

    def make_envs():
        return parallelEnv(make_env, 5, 0, workers=0)

    rollout = collect_trajectories(make_envs(), policy, 5, engine="torch")
    policy.update_normalizers(rollout.states, 3 + 7 * rollout.rewards)
    return make_envs, jiggled(policy, 0.3)


def jiggled(policy, amount):
    generator = torch.Generator().manual_seed(1)
    for parameter in policy.parameters():
        parameter.data += amount * torch.randn(parameter.shape, generator=generator)
    return policy


def test_the_fast_tanh_is_accurate_and_passes_nan():
    xs = np.concatenate([np.linspace(-12, 12, 4001), [1e-20, 1e30, -np.inf]]).astype(np.float32)
    assert np.abs([tanh(x) - np.tanh(np.float64(x)) for x in xs]).max() < 1e-6
    assert np.isnan(tanh(np.float32("nan")))


@pytest.mark.parametrize("name", table.KINDS)
def test_each_activation_and_its_slope_equal_torchs(name):
    x = torch.cat([torch.linspace(-30, 30, 2001), torch.tensor([-1e6, 1e6, 0])]).requires_grad_()
    expected = getattr(torch.nn.functional, name)(x)
    y, slopes = np.tile(x.detach().numpy(), 2), np.ones(len(x), np.float32)
    activate(table.KINDS[name], y, len(x))
    activate_backward(table.KINDS[name], y, slopes, len(x))
    assert np.allclose(y[: len(x)], expected.detach(), rtol=1e-6, atol=1e-5)
    assert np.allclose(slopes, torch.autograd.grad(expected.sum(), x)[0], atol=1e-5)
    y[0] = np.nan
    activate(table.KINDS[name], y, 1)
    assert np.isnan(y[0])


def test_neither_engine_clips_a_raw_observation():
    space = spaces.Dict(far=box(50, 90, (2,)), near=box(50, 90, (1,)))
    policy = ActorCritic(space, ACTION_SPACES["box"], hidden=(), raw_observations="far", seed=0)
    policy.critic.weight.data[:] = 1
    with parallelEnv(lambda: toys.Spaced(space, ACTION_SPACES["box"]), 2, 0, workers=0) as envs:
        for engine in ENGINES:
            rollout = collect_trajectories(envs, policy, 4, engine=engine)
            assert np.allclose(rollout.values.ravel(), rollout.states["far"].sum(1) + 10)
            figures = PPO(copy.deepcopy(policy), engine=engine, lr=0).update(rollout)
            assert figures["kl"] == pytest.approx(0, abs=1e-6)


CASES = [("vector", actions, False, NETWORKS[0]) for actions in ACTION_SPACES]
CASES += [(observations, "mixed", True, NETWORKS[1]) for observations in OBSERVATION_SPACES]
CASES += [("vector", a, False, n) for a in ("discrete", "box") for n in NETWORKS[1:]]
CASES += [("vector", actions, True, NETWORKS[2]) for actions in ("discrete", "multi-discrete")]
SETTINGS = [
    *({"activation": name, "hidden": (19, 8)} for name in ("relu", "elu", "silu")),
    *({"activation": name, "layer_norm": True, "hidden": (19, 8)} for name in table.KINDS),
    {"hidden": (6,), "critic_hidden": (33, 9, 4)},
    {"hidden": (6,), "critic_hidden": ()},
    {"hidden": (), "critic_only": ["z"]},
    {"hidden": (24, 3, 24), "critic_only": ["a"], "critic_hidden": (24, 3, 24)},
    {"hidden": (9, 5), "critic_only": ["a"], "raw_observations": True},
    {"critic_only": ["a"], "critic_hidden": (7,), "layer_norm": True, "activation": "silu"},
]
CASES += [("nested", "mixed", True, network) for network in SETTINGS]
each_case = pytest.mark.parametrize(("observations", "actions", "masked", "network"), CASES)


@each_case
def test_both_engines_act_alike(observations, actions, masked, network):
    make_envs, policy = setting(observations, actions, masked, **network)
    ours, theirs = (collect_trajectories(make_envs(), policy, 7, engine=e) for e in ENGINES)
    flat = [flat_actions(policy.action_layout, rollout.actions, 35) for rollout in (ours, theirs)]
    assert torch.allclose(*flat, rtol=1e-4, atol=1e-3)
    for name in ("log_probs_old", "values", "vals_last", "final_values"):
        assert np.allclose(getattr(ours, name), getattr(theirs, name), atol=2e-4), name
    assert (ours.masks is not None) == masked
    again = policy.act(ours.states, ours.actions, mask=ours.masks)
    assert torch.allclose(again["log_pi_a"], ours.log_probs_old, atol=1e-4)


@each_case
def test_gradients_and_adam_steps_equal_autograds(observations, actions, masked, network):
    make_envs, policy = setting(observations, actions, masked, **network)
    rollout = collect_trajectories(make_envs(), policy, 9)
    jiggled(policy, 0.03)  # so that ratios leave the clip range
    options = {"entropy_coef": 0.03, "value_coef": 0.7, "clip": 0.05, "seed": 0}

    still = {"lr": 0, "epochs": 1, "max_grad_norm": 1e9}
    ours, theirs = (PPO(copy.deepcopy(policy), engine=e, **options, **still) for e in ENGINES)
    figures = ours.update(rollout)
    assert figures == pytest.approx(theirs.update(rollout), rel=1e-3, abs=1e-4)
    assert 0 < figures["clip_fraction"] < 1
    names = {parameter: name for name, parameter in ours.policy.named_parameters()}
    # After one unclipped step, Adam's first moment is a tenth of the gradient.
    for parameter, gradient in ours.engine_choice.engine.network.views(
        10 * ours.engine_choice.engine.moments[0]
    ):
        expected = theirs.policy.get_parameter(names[parameter]).grad
        if parameter.numel():
            assert np.allclose(gradient, expected, rtol=1e-3, atol=1e-5 * figures["grad_norm"])

    moving = {"epochs": 2, "minibatch_size": 11}  # 45 rows: the last minibatch has one
    ours, theirs = (PPO(copy.deepcopy(policy), engine=e, **options, **moving) for e in ENGINES)
    for progress in (0, 0.5):
        figures = ours.update(rollout, progress)
        assert figures == pytest.approx(theirs.update(rollout, progress), rel=1e-2, abs=1e-3)
    for a, b in zip(ours.policy.parameters(), theirs.policy.parameters(), strict=True):
        assert torch.allclose(a, b, atol=1e-4)
    assert (ours.policy.actor.weight - policy.actor.weight).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("size", "network", "sides", "pieces"),
    [
        (400, {}, 1, 2),
        (520, {}, 1, 4),
        (2050, {}, 1, 8),
        (64, {"separate_critic": True}, 2, 1),
        (520, {"separate_critic": True, "layer_norm": True}, 2, 2),
        (400, {"separate_critic": True, "critic_hidden": (16,)}, 1, 2),
    ],
)
def test_a_step_in_parts_equals_autograds_on_any_number_of_threads(size, network, sides, pieces):
    make_envs, policy = setting("vector", "mixed", True, **network)
    rollout = collect_trajectories(make_envs(), policy, size // 4 + 11)
    options = {"minibatch_size": size, "epochs": 3, "entropy_coef": 0.03, "seed": 0}
    reference = PPO(copy.deepcopy(policy), engine="torch", **options)
    expected, learners = reference.update(rollout), []
    for threads in (1, 2, 4):
        learners.append(learner := PPO(copy.deepcopy(policy), **options))
        (team := learner.engine_choice.engine.team).threads = threads
        assert learner.update(rollout) == pytest.approx(expected, rel=1e-2, abs=1e-3)
        assert (len(team._sides), team._pieces(size)) == (sides, pieces)
        assert same_weights(learner.policy, learners[0].policy)
    for a, b in zip(learner.policy.parameters(), reference.policy.parameters(), strict=True):
        assert torch.allclose(a, b, atol=1e-4)


def test_each_weight_is_in_one_half_and_a_side_has_its_own():
    assert {checked_sides(seed) for seed in range(40)} == {1, 2}


def checked_sides(seed):
    rng = np.random.default_rng(seed)
    hidden = tuple(rng.integers(1, 40, rng.integers(3)).tolist())
    network = {"hidden": hidden, "critic_hidden": hidden, "layer_norm": bool(hidden and seed % 2)}
    network |= {"critic_only": ["a"]} if seed % 3 == 0 else {}
    actions = ACTION_SPACES[rng.choice(["discrete", "box", "mixed"])]
    policy = ActorCritic(OBSERVATION_SPACES["nested"], actions, separate_critic=True, **network)
    team = Team(flat := FlatNetwork(policy), [])
    in_half = np.zeros((2, flat.size))
    for flags, spans in zip(in_half, team._halves, strict=True):
        for start, end in spans:
            flags[start:end] += 1
    assert (in_half.sum(0) == 1).all()
    critic = {*policy.trunks[-1].parameters(), *policy.critic.parameters()}
    for parameter, flags in flat.views(in_half[1]) if len(team._sides) == 2 else ():
        assert (flags == (parameter in critic)).all()
    return len(team._sides)


def test_the_loss_is_the_one_written_out_by_hand():
    make_envs, policy = setting("vector", "discrete")
    rollout = collect_trajectories(make_envs(), policy, 9)
    jiggled(policy, 0.05)
    logits, values, _ = policy(rollout.states)
    distribution = torch.distributions.Categorical(logits=logits)
    ratio = (distribution.log_prob(rollout.actions + 1) - rollout.log_probs_old).exp()
    returns = torch.tensor(rollout.rewards).flatten()  # since gamma is 0
    advantages = returns - torch.tensor(rollout.values).flatten()
    offset = advantages.mean()  # which goes straight into the value head's bias
    explained = 1 - advantages.var() / returns.var()
    advantages = (advantages - advantages.mean()) / advantages.std(correction=0)
    expected = {
        "policy_loss": -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean(),
        "value_loss": ((values - returns + offset) / policy.value_normalizer.scale).square().mean(),
        "entropy": distribution.entropy().mean(),
        "kl": (ratio - 1 - ratio.log()).mean(),
        "clip_fraction": ((ratio - 1).abs() > 0.2).float().mean(),
        "explained_variance": explained,
    }
    figures = PPO(policy, gamma=0, epochs=1, lr=0.01).update(rollout, progress=0.75)
    assert figures["lr"] == 0.0025 and policy.trained_steps == 45
    for name, value in expected.items():
        assert figures[name] == pytest.approx(value.item(), rel=1e-3, abs=1e-5), name


@pytest.mark.parametrize("engine", ENGINES)
def test_one_row_and_target_kl(engine):
    make_envs, policy = setting()
    with parallelEnv("Pendulum-v1", 1, 0, workers=0) as envs:
        lone = ActorCritic(envs.observation_space, envs.action_space)
        PPO(lone, engine=engine).update(collect_trajectories(envs, lone, 1))
    assert all(p.isfinite().all() for p in lone.parameters())
    rollout = collect_trajectories(make_envs(), policy, 8)
    for target_kl, steps in [(1e-9, 4), (1e9, 12)]:
        learner = PPO(
            copy.deepcopy(policy), engine=engine, epochs=3, minibatch_size=10, target_kl=target_kl
        )
        learner.update(rollout)
        assert learner.state_dict()["adam"]["actor.bias"][0] == steps


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("epochs", [1, 3])
def test_a_diverging_update_changes_nothing(engine, epochs):
    make_envs, policy = setting()
    rollout = collect_trajectories(make_envs(), policy, 8)
    hurt, spared = (PPO(copy.deepcopy(policy), engine=engine, epochs=epochs, seed=0) for _ in "ab")
    hurt.lr = 1e30
    with pytest.raises(RunError, match="diverged"):
        hurt.update(rollout)
    assert same_weights(hurt.policy, policy)
    hurt.lr = spared.lr
    assert hurt.update(rollout) == spared.update(rollout)
    assert same_weights(hurt.policy, spared.policy)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_copy_of_a_learner_goes_on_as_the_original_does(engine):
    make_envs, policy = setting()
    rollout, learner = collect_trajectories(make_envs(), policy, 8), PPO(policy, engine=engine)
    learner.update(rollout)
    twin = copy.deepcopy(learner)
    assert twin.update(rollout) == learner.update(rollout)
    assert same_weights(twin.policy, policy)


def test_changed_policies_fall_back_to_torch():
    class Custom(ActorCritic):
        def act(self, *args, **keywords):
            return super().act(*args, **keywords)

    pair = OBSERVATION_SPACES["vector"], ACTION_SPACES["box"]
    frozen, hooked = ActorCritic(*pair), ActorCritic(*pair)
    frozen.trunks.requires_grad_(False)
    hooked.actor.register_forward_hook(lambda *_: None)
    assert PPO(ActorCritic(*pair)).engine == "compiled"
    for policy in (Custom(*pair), frozen, hooked, ActorCritic(*pair, recurrent=True)):
        assert PPO(policy).engine == "torch"
        with pytest.raises(InputError, match="compiled engine can't"):
            PPO(policy, engine="compiled")


def test_any_module_with_act_learns():
    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 3)

        def act(self, states, actions=None):
            outputs = self.layer(states)
            choice = torch.distributions.Categorical(logits=outputs[:, :2])
            a = choice.sample() if actions is None else actions
            return {
                "a": a,
                "log_pi_a": choice.log_prob(a),
                "ent": choice.entropy(),
                "v": outputs[:, 2:],
            }

    torch.manual_seed(0)
    policy = Plain()
    learner = PPO(policy, lr=0.05, gamma=0, seed=0)
    with parallelEnv(toys.Match, 8, 0, workers=0) as envs:
        for _ in range(12):
            learner.update(rollout := collect_trajectories(envs, policy, 20))
    assert rollout.rewards.mean() > 0.9


@pytest.mark.cuda
class TestCuda:
    @pytest.mark.parametrize("recurrent", [False, True])
    def test_an_update_equals_the_cpus(self, recurrent):
        make_envs, policy = setting("nested", "mixed", True, recurrent=recurrent)
        on_gpu = copy.deepcopy(policy).cuda()
        rollouts = [
            collect_trajectories(make_envs(), p, 9, engine="torch") for p in (policy, on_gpu)
        ]
        assert torch.allclose(*(rollout.log_probs_old for rollout in rollouts), atol=1e-2)
        figures = [PPO(p, engine="torch", seed=0).update(rollouts[0]) for p in (policy, on_gpu)]
        assert figures[0] == pytest.approx(figures[1], rel=0.05, abs=0.01)

    def test_a_run_learns_from_images_and_resumes_on_the_cpu(self):
        run = train(toys.Picture, steps=10_000, device="cuda", seed=0, pause_at=8000, quiet=True)
        assert run.policy.actor.weight.is_cuda and run.eval_return == 5
        assert train(resume=run.dir, device="cpu", quiet=True).eval_return == 5
