"""Moves that are answered rollouts later, and agents that are paid after they have left."""

import games
import numpy as np
import pytest
import torch
from conftest import SMALL, same_weights
from devices import PretendGpu
from gymnasium import spaces

import ppo

pytestmark = pytest.mark.usefixtures("no_curve")


class Ones(torch.nn.Module):
    """It always plays 1. A state's value is its clock, and what has been added since."""

    added = 0.0

    def act(self, states, actions=None):
        v = states["observation"][:, 0] + self.added
        zeros = torch.zeros(len(v))
        out = {"a": zeros.long() + 1, "log_pi_a": zeros - self.added, "ent": zeros, "v": v}
        return out | ({"drawn_at": states["observation"][:, 0]} if actions is None else {})


def rollouts_of(env, length, count, **options):
    policy = Ones()
    with ppo.parallelEnv(env, 2, seed=0, workers=0, **options) as envs:
        for policy.added in map(float, range(count)):
            yield ppo.collect_trajectories(envs, policy, length)


def steps_of(rollouts):
    """(agent, clock, reward) of each row that is learned from."""
    return [
        (int(r.states["agent"][row]), int(r.states["observation"][row]), r.rewards.flat[row])
        for r in rollouts
        for row in np.flatnonzero(r.valid)
    ]


def episodes_of(rollouts):
    return [e for r in rollouts for e in zip(r.episode_returns, r.episode_lengths, strict=True)]


@pytest.mark.parametrize("length", [1, 2, 5, 8])
def test_each_move_is_learned_from_once_as_the_present_policy_scores_it(length):
    rollouts = list(rollouts_of(games.Design, length, 50 // length + 1))
    steps = steps_of(rollouts)
    assert steps.count((0, 0, 1)) == 4 and all(steps.count((1, t, 0)) == 4 for t in range(14, 21))
    assert sorted(episodes_of(rollouts)) == [(0, 20)] * 4 + [(1, 1)] * 4
    for added, rollout in enumerate(rollouts):
        valid, clocks = rollout.valid.ravel(), rollout.states["observation"][:, 0].numpy()
        assert rollout.valid.shape == (length, 2)
        assert (rollout.log_probs_old[valid] == -added).all()
        assert np.array_equal(rollout.values.ravel()[valid], clocks[valid] + added)
        assert np.array_equal(rollout.extras["drawn_at"][valid], clocks[valid])
        goes_on = valid & ~rollout.dones.ravel()
        targets = ppo.compute_gae(rollout, 1, 0)[1].ravel()
        assert np.array_equal(targets[goes_on], clocks[goes_on] + 1 + added)


def test_advantages_are_the_sums_along_each_agents_moves():
    for rollout in rollouts_of(games.Shifts, 17, 4):
        errors = ppo.compute_gae(rollout, 0.9, 0)[0].ravel()
        expected = np.zeros_like(errors)
        for rows in rollout.sequences():
            assert len(set(rollout.states["agent"][rows].tolist())) == 1
            assert (rollout.states["observation"][rows, 0].diff() == 1).all()
            for k, row in enumerate(rows):
                expected[row] = errors[rows[k:]] @ 0.45 ** np.arange(len(rows) - k)
        assert ppo.compute_gae(rollout, 0.9, 0.5)[0].ravel() == pytest.approx(expected, abs=1e-4)


def test_a_move_that_waits_is_learned_and_reported_and_survives_a_resume():
    class Ratios(ppo.Callback):
        def on_rollout(self, run, rollout):
            now = run.policy.act(rollout.states, rollout.actions)["log_pi_a"]
            assert ((now - rollout.log_probs_old)[rollout.valid.ravel()].abs() < 1e-5).all()

    settings = SMALL | {"steps": 1280, "rollout_length": 8, "lr": 1e-2, "callback": Ratios()}
    whole, paused = (ppo.train(games.Design, pause_at=at, **settings) for at in (None, 320))
    resumed = ppo.train(games.Design, resume=paused.dir, callback=Ratios(), quiet=True)
    assert same_weights(whole.policy, resumed.policy)
    assert whole.metrics[-1]["info_return/first"] == 1


class TurnBased(games.Ledger):
    """`first` leaves after its move. Two moves later the game ends, and pays both 7."""

    def move(self, agent, action):
        self.terminations["first" if self.clock == 1 else "second"] = self.clock != 2
        if self.clock == 1:
            self._deads_step_first()
        return dict.fromkeys(self.possible_agents, 7) if self.clock == 3 else {}

    def _accumulate_rewards(self):
        for agent in self.agents:
            self._cumulative_rewards[agent] += self.rewards[agent]


class Obedient:
    def predict(self, obs):
        return 1


@pytest.mark.parametrize("length", [3, 10, 16])
def test_a_team_reward_goes_to_the_last_move_of_those_that_left(length):
    rollouts = list(rollouts_of(games.Sacrifice, length, 48 // length))
    assert set(episodes_of(rollouts)) == {(1006, 6), (1020, 2), (1200, 2)}
    paid = {step for step in steps_of(rollouts) if step[0]}
    assert paid == {(1, 0, 10), (1, 1, 1010), (2, 3, 100), (2, 4, 1100)}
    assert set(episodes_of(rollouts_of(TurnBased, length, 3))) == {(7, 1), (7, 2)}


def test_a_team_reward_counts_in_scores():
    wages = {"return/steady": 1006, "return/early": 1020, "return/late": 1200}
    result = ppo.evaluate(Obedient(), games.Sacrifice, 2)
    assert result.infos == wages and result.mean == pytest.approx(3226 / 3)
    assert ppo.evaluate(Obedient(), TurnBased, 2, opponent=Obedient()).returns == [7, 7]


class Traffic(games.Rounds):
    """Three of 600 cars drive at once, for two steps each, which pay 1."""

    possible_agents = [f"car_{k}" for k in range(600)]

    def __init__(self, length=None, bonus=0):
        self.length, self.bonus = length, bonus

    def cars(self):
        return [f"car_{(self.clock // 2 * 3 + k) % 600}" for k in range(3)]

    def reset(self, seed=None, options=None):
        self.clock = 0
        self.agents = self.cars()
        return {a: self.observe(a) for a in self.agents}, {}

    def step(self, actions):
        self.clock += 1
        self.agents = [] if self.clock == self.length else self.cars()
        rewards = dict.fromkeys(actions, 1)
        if not self.agents:
            rewards = {a: rewards.get(a, 0) + self.bonus for a in self.possible_agents}
        ends = {a: a not in self.agents for a in actions}
        return {a: self.observe(a) for a in [*actions, *self.agents]}, rewards, ends, {}, {}


def test_an_endless_game_of_many_possible_agents_trains_and_is_scored(monkeypatch):
    monkeypatch.setattr("ppo.evaluation.playing.EPISODE_CAP", 10)
    run = ppo.train(Traffic, steps=256, **SMALL | {"rollout_length": 64})
    assert run.metrics[-1]["episode_return"] == 2
    assert ppo.evaluate(run.policy, Traffic, 1).lengths == [30]
    assert ppo.evaluate(run.policy, Traffic(), 1, max_episode_steps=4).lengths == [12]


def test_a_large_team_is_paid_in_its_first_game_too():
    class Dwindling(Traffic):
        def cars(self):
            return self.possible_agents[5 * self.clock : 40]

    rollouts = list(rollouts_of(Dwindling, 19, 13, env_kwargs={"length": 8, "bonus": 100}))
    episodes = episodes_of(rollouts)
    assert len(episodes) >= 80 and all(earned == 100 + moves for earned, moves in episodes)


def test_once_a_game_has_paid_the_absent_any_number_of_them_wait():
    rollouts = list(rollouts_of(Traffic, 30, 12, env_kwargs={"length": 30, "bonus": 5}))
    assert set(episodes_of(rollouts[4:])) == {(7, 2)}


@pytest.mark.parametrize("passes_turn", [False, True])
def test_a_game_that_never_removes_its_players_ends(passes_turn):
    class Untidy(games.Ledger):
        def _was_dead_step(self, action):
            if passes_turn:
                self.agent_selection = self.agents[self.agent_selection == "first"]

    assert set(episodes_of(rollouts_of(Untidy, 7, 3))) == {(15, 2), (150, 3)}
    assert ppo.evaluate(Obedient(), Untidy, 2).returns == [(15 + 150) / 2] * 2


def test_a_finished_player_that_stays_is_passed_over_or_else_named():
    class Stuck(TurnBased):
        def _was_dead_step(self, action):
            pass

    class Passing(TurnBased):
        def _was_dead_step(self, action):
            self.agent_selection = "second"

    assert ppo.evaluate(Obedient(), Passing, 1).infos == {"return/first": 7, "return/second": 7}
    with pytest.raises(ppo.RunError, match="(?s)'first' has finished.*`agents`"):
        ppo.evaluate(Obedient(), Stuck, 1)


class Pictures(games.Rounds):
    possible_agents, length = ["a", "b", "c"], 4

    def observation_space(self, agent):
        return spaces.Box(0, 255, (36, 36, 3), np.uint8)

    def observe(self, agent):
        return self.rng.integers(256, size=(36, 36, 3), dtype=np.uint8)

    def play(self, actions):
        return {agent: float(action) for agent, action in actions.items()}


def test_on_a_gpu_each_image_is_learned_with_its_own_action():
    class Checked(ppo.PPO):
        def loss(self, batch, out):
            changes = out["v"] - batch.values_old, out["log_pi_a"] - batch.log_probs_old
            errors.append(float(torch.cat(changes).detach().abs().max()))
            return super().loss(batch, out)

    with PretendGpu(), ppo.parallelEnv(Pictures, 2, seed=0, workers=0) as envs:
        policy = ppo.ActorCritic(envs.observation_space, envs.action_space, seed=0).to("cuda")
        learner = Checked(policy, epochs=1, minibatch_size=64, lr=1e-2, compile="off")
        for _ in range(2):  # the second has moves that waited
            errors = []
            learner.update(ppo.collect_trajectories(envs, policy, 8))
            assert errors[0] < 1e-5
