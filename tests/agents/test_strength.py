"""Matches, and what is kept as the best policy of a zero-sum game."""

import games
import pytest
import torch
from conftest import SMALL, same_weights
from gymnasium import spaces
from torch import nn

import ppo

pytestmark = pytest.mark.usefixtures("no_curve")


class Digits(games.Ledger):
    """Five moves of 0 to 2, with no chance. A game's number is its moves, in base 3."""

    def action_space(self, agent):
        return spaces.Discrete(3)

    def begin(self):
        self.number = 0

    def move(self, agent, action):
        super().move(agent, action)
        self.number = 3 * self.number + int(action)
        return dict.fromkeys(self.agents, self.number * (self.clock == 5))


class Always:
    def __init__(self, action):
        self.action = action

    def predict(self, obs):
        return self.action


def test_two_deterministic_players_get_as_many_different_games_as_were_asked_for():
    result = ppo.evaluate(Always(1), Digits, 16, seed=0, opponent=Always(2))
    first, second = result.returns[:8], result.returns[8:]
    assert len(set(result.returns)) == 16
    assert (first[0], second[0]) == (int("12212", 3), int("21121", 3))  # their own games
    # After the same two random moves in both seats, they play as they choose.
    assert [number // 27 for number in first[1:]] == [number // 27 for number in second[1:]]
    assert {number % 27 for number in first} == {int("212", 3)}


def test_a_match_says_when_the_game_has_too_few_openings(capsys):
    class Short(Digits):
        ORDER = "first", "second", "first"

    assert ppo.evaluate(Always(1), Short, 20, seed=0, opponent=Always(2)).draws == 20
    assert "only 16 of the 20 games differ" in capsys.readouterr().err


def test_a_game_with_chance_gets_no_openings():
    result = ppo.evaluate(games.PerfectNim(), games.Nim, 20, seed=0, opponent=games.PerfectNim())
    alone = ppo.evaluate(games.PerfectNim(), games.Nim, 10, seed=0)
    assert result.lengths == 2 * alone.lengths


class Contest(games.Rounds):
    """Whoever plays 1 takes a point from each that plays 0. All also get `base`."""

    def __init__(self, players=2, base=0):
        self.possible_agents, self.base = [f"player_{k}" for k in range(players)], base

    def play(self, actions):
        total = sum(actions.values())
        return {a: self.base + len(actions) * own - total for a, own in actions.items()}


class Script(ppo.Callback):
    """The policy plays at random, then well for one update, and then badly."""

    def on_rollout(self, run, rollout):
        if run.steps >= 128:
            run.policy.actor.bias.data = torch.tensor([0.0, 9.0 if run.steps == 128 else -9.0])
        else:
            run.policy.actor.bias.data = torch.tensor([0.1, 0.0])


@pytest.mark.parametrize("game", [{}, {"base": 1}, {"players": 3}])
def test_the_best_policy_of_a_zero_sum_game_is_the_strongest(game):
    run = ppo.train(Contest, env_kwargs=game, steps=320, lr=0, callback=Script(), **SMALL)
    assert ppo.load(run.dir, best=True).predict([0.0], agent="player_0") == 1
    assert run.policy.predict([0.0], agent="player_0") == 0


def test_patience_in_a_zero_sum_game_follows_strength_through_a_resume():
    settings = SMALL | {"eval_every": 64, "eval_episodes": 20, "patience": 3, "lr": 0}
    paused = ppo.train(Contest, steps=6400, pause_at=256, callback=Script(), **settings)
    run = ppo.train(Contest, resume=paused.dir, callback=Script(), quiet=True)
    assert (run.status, run.steps) == ("stopped", 192 + 3 * 64)
    assert ppo.load(run.dir, best=True).predict([0.0], agent="player_0") == 1


def test_measuring_strength_in_the_runs_own_environments_changes_nothing():
    settings = SMALL | {"steps": 128, "rollout_length": 15}
    apart = ppo.train(games.Nim, **settings)
    with ppo.parallelEnv(games.Nim, 4, workers=0) as envs:
        within = ppo.train(envs, **settings | {"workers": None})
    assert same_weights(apart.policy, within.policy)
    assert apart.metrics["win_rate_random"] == within.metrics["win_rate_random"]


def test_a_game_with_a_common_goal_plays_no_matches():
    assert "win_rate_random" not in ppo.train(games.Roles, steps=128, **SMALL).metrics.columns


class Moody(nn.Module):
    """It refuses to act in training mode, where its dropout and batch norm would be wrong."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1, 4), nn.Dropout(0.5))
        self.head, self.critic = ppo.nn.ActionHead(4, action_space), nn.Linear(4, 1)

    def act(self, states, actions=None):
        assert not self.layers[1].training
        x = self.layers(states["observation"])
        return self.head(x, actions) | {"v": self.critic(x)}


def test_past_policies_and_opponents_act_in_eval_mode():
    class Player(nn.Dropout):
        def predict(self, obs):
            return int(not self.training)

    pool = {"self_play": True, "pool_every": 64, "eval_games": 4, "compile": "off"}
    assert ppo.train(Contest, policy=Moody, steps=128, **SMALL | pool).status == "finished"
    ours, theirs = Player(), Player()
    assert ppo.evaluate(ours, Contest, 2, opponent=Always(0)).wins == 2
    assert ppo.evaluate(Always(0), Contest, 2, opponent=theirs).losses == 2
    assert ours.training and theirs.training
