"""Each move gets the rewards and the next value that are its agent's."""

import games
import numpy as np
import pytest
import torch
from pettingzoo.utils import parallel_to_aec

import ppo

STEADY, EARLY, LATE = range(3)


class Known(torch.nn.Module):
    """A state's value is 1000 times its agent's number, and its clock."""

    def act(self, states, actions=None):
        v = 1000.0 * states["agent"] + states["observation"][:, 0]
        zeros = torch.zeros(len(v))
        return {"a": zeros.long(), "log_pi_a": zeros, "ent": zeros, "v": v, "echo": v}


def collect(env, length, rollouts=1, keys=(), **options):
    with ppo.parallelEnv(env, 2, seed=0, **{"workers": 0} | options) as envs:
        return [
            ppo.collect_trajectories(envs, Known(), length, info_keys=keys) for _ in range(rollouts)
        ]


def by_move(rollouts, column):
    """For each (agent, clock) that is learned from, the one value that `column` gives it."""
    found = {}
    for rollout in rollouts:
        agents, clocks = rollout.states["agent"], rollout.states["observation"][:, 0]
        values = np.ravel(column(rollout))
        for row in np.flatnonzero(rollout.valid):
            value = found.setdefault((int(agents[row]), int(clocks[row])), values[row])
            assert value == values[row]
    return found


def one_step_returns(rollout):
    return ppo.compute_gae(rollout, gamma=1, gae_lambda=0)[1]


@pytest.mark.parametrize("length", [3, 4, 7, 11, 20])
def test_a_turn_has_all_the_reward_up_to_its_agents_next_wherever_the_rollout_ends(length):
    rollouts = collect(games.Ledger, length, rollouts=5)
    rewards = {(0, 0): 1 + 2 + 3, (0, 3): 4 + 5, (1, 1): 20, (1, 2): 30 + 40, (1, 4): 50}
    next_values = {(0, 0): 3, (0, 3): 0, (1, 1): 1002, (1, 2): 1004, (1, 4): 0}
    assert by_move(rollouts, lambda r: r.rewards) == rewards
    assert by_move(rollouts, one_step_returns) == {m: rewards[m] + next_values[m] for m in rewards}
    assert all((~rollout.valid).sum(axis=0).max() <= 1 for rollout in rollouts)
    assert {r for rollout in rollouts for r in rollout.episode_returns} == {15, 150}


def test_whole_returns_stay_within_an_agent():
    returns = by_move(collect(games.Ledger, 20), lambda r: ppo.compute_gae(r, 0.5, 1)[1])
    assert returns == {(0, 0): 10.5, (0, 3): 9, (1, 1): 67.5, (1, 2): 95, (1, 4): 50}


def test_the_loser_learns_of_the_loss():
    with ppo.parallelEnv(games.Nim, 2, seed=0, workers=0, env_kwargs={"stones": 4}) as envs:
        policy = ppo.ActorCritic(envs.observation_space, envs.action_space, seed=0)
        rollout = ppo.collect_trajectories(envs, policy, 200)
    last = rollout.rewards[rollout.terminations]
    assert (last == -1).sum() == (last == 1).sum() == len(last) / 2 > 50
    assert not rollout.rewards[~rollout.terminations].any()


@pytest.mark.parametrize("length", [4, 10, 13])
def test_agents_leave_and_join_and_each_has_its_own_time_limit(length):
    rollouts = collect(games.Shifts, length, rollouts=10)
    expected = {(STEADY, t): 1 + (t + 1) for t in range(6)}
    expected |= {(EARLY, 0): 10 + 1001, (EARLY, 1): 10}
    expected |= {(LATE, 3): 100 + 2004, (LATE, 4): 100 + 2005}
    assert by_move(rollouts, one_step_returns) == expected
    ends = [zip(r.episode_returns, r.episode_lengths, strict=True) for r in rollouts]
    assert {end for each in ends for end in each} == {(6, 6), (20, 2), (200, 2)}


def test_agents_leave_and_join_a_turn_based_game():
    expected = {(0, 0): 1 + 1, (0, 1): 2 + 2, (1, 2): 3 + 1003, (1, 3): 4}
    assert by_move(collect(games.Relay, 17, rollouts=3), one_step_returns) == expected


def test_a_parallel_game_and_its_turn_based_form_give_the_same_steps():
    def rollout(env):
        with ppo.parallelEnv(env, 2, seed=0, workers=0) as envs:
            policy = ppo.ActorCritic(envs.observation_space, envs.action_space, seed=0)
            return ppo.collect_trajectories(envs, policy, 35)

    def turn_based():
        return parallel_to_aec(type("Drawn", (games.Roles,), {"render_mode": None})())

    first, second = rollout(games.Roles), rollout(turn_based)
    assert first.rewards.any() and first.episode_returns == second.episode_returns
    assert np.array_equal(ppo.compute_gae(first), ppo.compute_gae(second))


def test_a_time_limit_cuts_the_game_for_all_and_loses_no_reward():
    parallel = by_move(collect(games.Shifts, 28, max_episode_steps=4), one_step_returns)
    assert parallel[STEADY, 3] == 1 + 4 and parallel[LATE, 3] == 100 + 2004 and len(parallel) == 7
    turns = by_move(collect(games.Ledger, 16, max_episode_steps=2), one_step_returns)
    assert turns == {(0, 0): 6 + 3, (0, 3): 4 + 4, (1, 1): 20 + 1002, (1, 2): 70 + 1004}


def test_extras_and_next_states_follow_their_rows():
    rollouts = collect(games.Ledger, 12, rollouts=2, keys=["clock"])
    next_clocks = {(0, 0): 3, (0, 3): 5, (1, 1): 2, (1, 2): 4, (1, 4): 5}
    assert by_move(rollouts, lambda r: r.extras["clock"]) == next_clocks
    assert by_move(rollouts, lambda r: r.next_states["observation"]) == next_clocks
    assert all(np.array_equal(r.extras["echo"], r.values.ravel()) for r in rollouts)


def test_a_rebuilt_copy_gives_its_open_moves_no_outcome():
    built = []

    class Fragile(games.Ledger):
        def __init__(self):
            built.append(self)

        def move(self, agent, action):
            assert self is not built[0] or self.clock < 3
            return super().move(agent, action)

    (rollout,) = collect(Fragile, 18, max_restarts=1)
    assert by_move([rollout], one_step_returns) == by_move(
        collect(games.Ledger, 20), one_step_returns
    )
    assert (~rollout.valid[:, 0]).sum() == 2  # the move that failed, and the one before it


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (("observation", np.float32([np.nan])), "NaN in observation"),
        (("observation", np.zeros(3)), r"shape \(3,\)"),
        (("reward", np.inf), "inf as a reward"),
        (("reward", "much"), "'much' as a reward"),
        (("info", {"action_mask": [0, 0]}), "allows no action"),
    ],
)
def test_bad_data_names_the_agent(fault, words):
    with pytest.raises(ppo.RunError, match=f"environment 0 .*agent 'late'.*{words}"):
        collect(games.Shifts, 30, env_kwargs={"fault": fault})


def test_an_exception_names_the_agent_that_moved():
    class Broken(games.Ledger):
        def move(self, agent, action):
            return super().move(agent, action) if agent == "first" else 1 / 0

    with pytest.raises(ppo.RunError, match="(?s)agent 'second'.*ZeroDivisionError"):
        collect(Broken, 30)
