"""Games on tensors, against the same game as PettingZoo would have it."""

import contextlib

import numpy as np
import pytest
import torch
from conftest import SMALL, box, same_weights
from devices import PretendGpu
from gymnasium import spaces

import ppo
from ppo.episodes import record

pytestmark = pytest.mark.usefixtures("no_curve")
SETTINGS = {k: v for k, v in SMALL.items() if k != "workers"} | {"num_envs": 4, "hidden": [8]}
LENGTH = 3


class Auction:
    """The higher bid takes a point. Red may not bid 2 at first, and blue bids any number."""

    possible_agents, state_space = ["red", "blue"], box(0, 9, (1,))

    def __init__(self, num_envs, device="cpu"):
        self.num_envs, self.device = num_envs, device

    def observation_space(self, agent):
        return box(0, 9, (1 if agent == "red" else 2,))

    def action_space(self, agent):
        return spaces.Discrete(3) if agent == "red" else box(0, 2, (1,))

    def reset(self, seed=None):
        self.time = 0
        return self.look(), self.infos()

    def step(self, actions):
        assert self.time or self.device != "cpu" or (actions["red"] < 2).all()
        won = (actions["red"] - actions["blue"][:, 0]).sign()
        self.time += 1
        last, is_over = self.look(), torch.full_like(won, self.time == LENGTH).bool()
        self.time %= LENGTH
        flags = [dict.fromkeys(actions, flag) for flag in (is_over & False, is_over)]
        return self.look(), {"red": won, "blue": -won}, *flags, self.infos() | {"final_obs": last}

    def state(self):
        return torch.full((self.num_envs, 1), float(self.time), device=self.device)

    def look(self):
        return {"red": self.state(), "blue": self.state().expand(-1, 2)}

    def infos(self):
        mask = torch.ones(self.num_envs, 3, device=self.device)
        mask[:, 2] = self.time
        return {"red": {"action_mask": mask}, "blue": {}}


class OneAuction:
    """One copy, on NumPy's arrays."""

    metadata, possible_agents = {}, Auction.possible_agents

    def __init__(self):
        self.game = Auction(1)
        self.observation_space, self.action_space = (
            self.game.observation_space,
            self.game.action_space,
        )

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return tuple(map(self.row, self.game.reset()))

    def step(self, actions):
        result = self.game.step({k: torch.as_tensor(a)[None] for k, a in actions.items()})
        obs, rewards, terminated, truncated, infos = map(self.row, result)
        self.agents = [] if truncated["red"] else self.agents
        return infos.pop("final_obs") or obs, rewards, terminated, truncated, infos

    def state(self):
        return self.row(self.game.state())

    def row(self, values):
        is_dict = isinstance(values, dict)
        return {k: self.row(v) for k, v in values.items()} if is_dict else values[0].numpy()

    def close(self):
        pass


class Bidder:
    def __init__(self, red, blue):
        self.bids = {"red": red, "blue": [blue]}

    def predict(self, obs, agent):
        return self.bids[agent]


@pytest.mark.parametrize("recurrent", [False, True])
def test_it_plays_as_the_same_game_does_off_tensors(recurrent):
    settings = SETTINGS | {"steps": 48, "rollout_length": LENGTH, "critic_only": "state"}
    run = ppo.train(Auction, recurrent=recurrent, lr=0.1, **settings)
    assert (
        run.steps == 48 and run.metrics["info_return/red"][0] == -run.metrics["info_return/blue"][0]
    )
    on, off = (ppo.evaluate(run.policy, env, 5, seed=0) for env in (Auction, OneAuction))
    assert (on.returns, on.lengths, on.infos) == (off.returns, off.lengths, off.infos)
    on, off = (record(run.policy, env, 2, seed=0, workers=0) for env in (Auction, OneAuction))
    for ours, theirs in zip(on, off, strict=True):
        assert (ours.rews == theirs.rews).all() and (ours.acts["red"] == theirs.acts["red"]).all()
        assert (ours.obs["observation"]["red"] == theirs.obs["observation"]["red"]).all()


def test_a_match_gives_each_seat_half_the_games():
    result = ppo.evaluate(Bidder(1, 2.0), Auction(2), 2, opponent=Bidder(0, 1.5))
    assert result.returns == [-LENGTH, LENGTH] and (result.wins, result.losses) == (1, 1)


@pytest.mark.parametrize("engine", ["compiled", "torch", "gpu"])
def test_self_play_learns_from_its_own_moves_alone(engine):
    seen = []

    class Watch(ppo.Callback):
        def on_rollout(self, run, rollout):
            seen.append(rollout)

    settings = SETTINGS | {"self_play": True, "pool_every": 48, "eval_games": 4, "steps": 144}
    settings |= {"rollout_length": 2 * LENGTH, "epochs": 1, "minibatch_size": 48}
    settings |= {"lr": 0.05, "callback": Watch}
    settings |= {"device": "cuda", "compile": "off"} if engine == "gpu" else {"engine": engine}
    with PretendGpu() if engine == "gpu" else contextlib.nullcontext():
        whole = ppo.train(Auction, recurrent=engine == "torch", **settings)
        valid, rollout = seen[0].valid.cpu().numpy(), seen[0]
        assert len(rollout.final_rows) == len(rollout.final_states["agent"]) == 12
    assert (valid == valid[0]).all() and sorted(valid[0].reshape(4, 2).sum(1)) == [1, 1, 2, 2]
    assert len(rollout.episode_returns) == 12 and max(np.abs(whole.metrics["kl"])) < 1e-6
    assert 0 <= whole.metrics[-1]["win_rate_pool"] <= 1
    if engine != "gpu":
        paused = ppo.train(Auction, recurrent=engine == "torch", pause_at=1, **settings)
        resumed = ppo.train(Auction, resume=paused.dir, callback=Watch, quiet=True)
        assert same_weights(resumed.policy, whole.policy)


@pytest.mark.slow
def test_self_play_finds_the_highest_bids():
    settings = SETTINGS | {"num_envs": 32, "steps": 8000, "rollout_length": 6, "lr": 0.02}
    policy = ppo.train(Auction, self_play=True, pool_every=2000, eval_games=2, **settings).policy
    assert policy.predict([1.0], agent="red", mask=[1, 1, 1]) == 2
    assert policy.predict([1.0, 1.0], agent="blue")[0] > 1.5
