"""Many agents with memory, recording and cloning."""

import games
import numpy as np
import pytest
from conftest import SMALL, same_weights
from torch import nn

import ppo
from envs.whisper import Whisper
from ppo.episodes import TrajectoryAccumulator, load_episodes, record, save_episodes

pytestmark = pytest.mark.usefixtures("no_curve")


class Counting(nn.Module):
    """It remembers how often it has moved, and that is its value."""

    memory_size = 1

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.head = ppo.nn.ActionHead(1, action_space)

    def act(self, states, actions=None, mask=None, memory=None, starts=None):
        return self.head(memory, actions, mask=mask) | {"v": memory[:, 0], "memory": memory + 1}


class Summing(Counting):
    """It answers 1 if all that it has seen adds up to 1."""

    def act(self, states, actions=None, mask=None, memory=None, starts=None):
        total = memory + states["observation"][:, :1]
        chosen = (total[:, 0] == 1).long() if actions is None else actions
        out = self.head(total, chosen)
        return out | {"v": out["ent"], "memory": total}


@pytest.mark.parametrize("length", [1, 3, 4, 11])
def test_each_agent_has_a_memory_of_its_own_for_the_game(length):
    earlier_moves = [0, 0, 1, 1, 2]  # of the agent that is due at each time: see Ledger.ORDER
    with ppo.parallelEnv(games.Ledger, 2, seed=0, workers=0) as envs:
        policy = Counting(envs.observation_space, envs.action_space)
        for _ in range(6):
            rollout = ppo.collect_trajectories(envs, policy, length)
            valid, clock = rollout.valid.ravel(), rollout.states["observation"][:, 0].long()
            due = np.take(earlier_moves, clock[valid])
            assert (rollout.memory[valid, 0].numpy() == due).all()
            is_cut = valid & (rollout.next_rows.ravel() < 0) & ~rollout.dones.ravel()
            assert (
                rollout.final_values.ravel()[is_cut] == rollout.values.ravel()[is_cut] + 1
            ).all()


def test_self_play_with_memory_starts_each_update_at_a_ratio_of_one_and_resumes_exactly():
    settings = SMALL | {"recurrent": True, "hidden": [8], "self_play": True, "pool_every": 20}
    settings |= {"rollout_length": 5, "steps": 80, "epochs": 1, "lr": 0.05, "eval_games": 2}
    whole, paused = (ppo.train(games.Nim, pause_at=at, **settings) for at in (None, 40))
    assert max(np.abs(whole.metrics["kl"])) < 1e-7
    assert same_weights(ppo.train(games.Nim, resume=paused.dir, quiet=True).policy, whole.policy)


def test_every_way_to_play_keeps_the_agents_memories_apart():
    run = ppo.train(Whisper, policy=Summing, steps=64, **SMALL)
    policy, env, guesses = run.policy, Whisper(), []
    for seed in range(6):
        policy.reset()
        obs, _ = env.reset(seed)
        while env.agents:
            actions = {agent: policy.predict(obs[agent], agent=agent) for agent in env.agents}
            guesses.append(list(actions.values()))
            obs, *_ = env.step(actions)
    expected = np.reshape(guesses, (6, 4, 2))
    assert 0 < expected.mean() < 1 and (expected[:, 1:, 0] == expected[:, :1, 0]).all()
    recorded = record(policy, Whisper, 6, seed=0, workers=0)
    assert (np.reshape([one.acts for one in recorded], (6, 2, 4)) == expected.swapaxes(1, 2)).all()
    with ppo.parallelEnv(Whisper, 6, seed=0, workers=0) as envs:
        policy.reset()
        obs = envs.reset()
        for move in expected.reshape(6, 8).T:
            assert (policy.predict(obs) == move).all()
            obs, *_ = envs.step(move)


@pytest.mark.slow
def test_only_memory_lets_an_agent_answer_what_it_was_told():
    settings = SMALL | {"steps": 4096, "rollout_length": 64, "epochs": 4, "lr": 0.005}
    settings |= {"hidden": [16], "env_kwargs": {"delay": 1}, "entropy_coef": 0.01}
    runs = [ppo.train(Whisper, recurrent=recurrent, **settings) for recurrent in (True, False)]
    with_memory, without = (ppo.evaluate(run.policy, episodes=100, seed=0).mean for run in runs)
    assert with_memory == 1 and without < 0.65


class First:
    def predict(self, obs):
        return 0


def test_a_recorded_game_has_a_trajectory_for_each_agent():
    save_episodes(record(First(), games.Ledger, 2, seed=5, workers=0), "games")
    first, second, *others = load_episodes("games")
    assert first.obs["observation"].ravel().tolist() == [0, 3, 5] and not first.obs["agent"].any()
    assert second.obs["observation"].ravel().tolist() == [1, 2, 4, 5] and second.obs["agent"].all()
    assert first.rews.tolist() == [1 + 2 + 3, 4 + 5] and second.rews.tolist() == [20, 70, 50]
    assert first.terminal and first.infos == [{"clock": 3}, {"clock": 5}]
    assert others == [first, second] and [one.seed for one in others] == [6, 6]


@pytest.mark.parametrize("game", [games.Ledger, games.Shifts, games.Sacrifice])
def test_rollouts_cut_into_episodes_agree_with_recorded_ones(game):
    def outline(episodes):
        return {(one.obs["observation"].tobytes(), *one.rews, one.terminal) for one in episodes}

    with ppo.parallelEnv(game, 1, seed=0, workers=0) as envs:
        policy = ppo.ActorCritic(envs.observation_space, envs.action_space, seed=0)
        policy.actor.bias.data[0] = 100
        accumulator, cut = TrajectoryAccumulator(), []
        for _ in range(12):
            cut += accumulator.add_rollout(ppo.collect_trajectories(envs, policy, 3))
    assert outline(cut) == outline(record(policy, game, 1, seed=0, workers=0))


@pytest.mark.slow
def test_a_cloned_player_goes_on_to_self_play():
    save_episodes(record(games.PerfectNim(), games.Nim, 40, seed=0, workers=0), "games")
    settings = SMALL | {"self_play": True, "steps": 512, "rollout_length": 32, "eval_games": 20}
    run = ppo.train(games.Nim, pretrain="games", **settings)
    assert run.metrics[-1]["win_rate_random"] > 0.5
    for stones in (3, 5, 6, 7):
        obs = {"stones": stones, "action_mask": np.arange(1, 4) <= stones}
        assert run.policy.predict(obs, agent="first") == games.PerfectNim().predict(obs)
