"""Tiny PettingZoo games whose right values are known."""

from pathlib import Path

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


def named(name):
    return f"{Path(__file__).resolve()}:{name}"


class Turns(AECEnv):
    """What the turn-based games share. `move` returns the rewards, and may end or pass the turn."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 2}
    possible_agents = ["first", "second"]

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)
        self.agents, self.agent_selection = list(self.possible_agents), self.possible_agents[0]
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in "ab")
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in "ab")
        self.infos, self.clock = {agent: {} for agent in self.agents}, 0
        self.begin()

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        self.clock += 1
        self.agent_selection = self.agents[(self.agents.index(agent) + 1) % len(self.agents)]
        self._cumulative_rewards[agent] = 0
        paid = self.move(agent, action)
        self.rewards = dict.fromkeys(self.agents, 0) | paid
        self._accumulate_rewards()

    def begin(self):
        pass

    def end(self):
        self.terminations = dict.fromkeys(self.agents, True)

    def render(self):
        return np.full((16, 16, 3), 20 * self.clock, np.uint8)


class Ledger(Turns):
    """Moves go first, second, second, first, second. Move k pays k to first and 10 k to second."""

    ORDER = "first", "second", "second", "first", "second"

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return np.array([self.clock], np.float32)

    def move(self, agent, action):
        self.infos = {one: {"clock": self.clock} for one in self.agents}
        if self.clock == len(self.ORDER):
            self.end()
        else:
            self.agent_selection = self.ORDER[self.clock]
        return {"first": self.clock, "second": 10 * self.clock}


class Relay(Ledger):
    """`first` makes two moves and is cut. Then `second` joins for two. Move k pays its mover k."""

    def begin(self):
        self.agents = ["first"]
        for table in self.tables():
            del table["second"]

    def tables(self):
        flags = self.terminations, self.truncations
        return self.rewards, self._cumulative_rewards, self.infos, *flags

    def move(self, agent, action):
        if self.clock == 2:
            self.agents.append("second")
            for table, blank in zip(self.tables(), (0, 0, {}, False, False), strict=True):
                table["second"] = blank
            self.truncations["first"], self.agent_selection = True, "second"
            self._deads_step_first()
        if self.clock == 4:
            self.end()
        return {agent: self.clock}


class Nim(Turns):
    """Take 1 to 3 of up to 7 stones; the last wins. A multiple of 4 is lost for the mover."""

    def __init__(self, mask_in="observation", stones=None, render_mode=None):
        super().__init__(render_mode)
        self.mask_in, self.first_stones = mask_in, stones

    def observation_space(self, agent):
        if self.mask_in == "info":
            return spaces.Discrete(8)
        return spaces.Dict(stones=spaces.Discrete(8), action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(3, start=1)

    def mask(self):
        return (np.arange(1, 4) <= self.stones).astype(np.int8)

    def observe(self, agent):
        if self.mask_in == "info":
            return self.stones
        return {"stones": self.stones, "action_mask": self.mask()}

    def state(self):
        return np.array([self.stones, self.clock], np.float32)

    def begin(self):
        self.leave(self.first_stones or int(self.rng.integers(4, 8)))

    def leave(self, stones):
        assert stones >= 0, "an illegal move"
        self.stones = stones
        if self.mask_in == "info":
            self.infos = {agent: {"action_mask": self.mask()} for agent in self.agents}

    def move(self, agent, action):
        self.leave(self.stones - int(action))
        if self.stones:
            return {}
        self.end()
        return {agent: 1, self.agent_selection: -1}


class PerfectNim:
    def predict(self, obs):
        return obs["stones"] % 4 or 1


class Shifts(ParallelEnv):
    """Each agent is in play for the steps of its shift, and earns its wage in each.

    `early` is terminated and `late` is cut, while `steady` goes on until the time limit. Each sees
    the clock, in an array that is used again.
    """

    metadata = {}
    SHIFTS = {"steady": (0, 6), "early": (0, 2), "late": (3, 5)}
    WAGES = {"steady": 1, "early": 10, "late": 100}
    possible_agents = list(SHIFTS)

    def __init__(self, fault=None):
        self.fault, self.seen = fault, np.zeros(1, np.float32)

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.set_clock(0)
        return dict.fromkeys(self.agents, self.seen), {agent: {} for agent in self.agents}

    def set_clock(self, clock):
        self.clock = self.seen[0] = clock
        self.agents = [a for a, (start, end) in self.SHIFTS.items() if start <= clock < end]

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        self.set_clock(self.clock + 1)
        known = list(dict.fromkeys([*actions, *self.agents]))
        observations = dict.fromkeys(known, self.seen)
        rewards = {agent: self.WAGES[agent] * (agent in actions) for agent in known}
        terminations = {agent: agent == "early" and agent not in self.agents for agent in known}
        truncations = {agent: agent != "early" and agent not in self.agents for agent in known}
        infos = {agent: {} for agent in known}
        if self.fault and "late" in actions:
            where, value = self.fault
            {"observation": observations, "reward": rewards, "info": infos}[where]["late"] = value
        return observations, rewards, terminations, truncations, infos


class Sacrifice(Shifts):
    """`early` leaves after two steps. At the end, all are paid 1000 if its last move was a 1."""

    def step(self, actions):
        self.choice = actions.get("early", getattr(self, "choice", 0))
        observations, rewards, *rest = super().step(actions)
        if not self.agents:
            rewards = {a: rewards.get(a, 0) + 1000 * self.choice for a in self.possible_agents}
        return observations, rewards, *rest


class Design(Ledger):
    """`first` moves once. After `wait` moves of `second`, it is paid its action."""

    def __init__(self, wait=20):
        super().__init__()
        self.wait = wait

    def observation_space(self, agent):
        return spaces.Box(0, self.wait + 1, (1,))

    def move(self, agent, action):
        self.agent_selection = "second"
        if agent == "first":
            self.design = int(action)
        if self.clock <= self.wait:
            return {}
        self.end()
        return {"first": self.design}


class Rounds(ParallelEnv):
    """What the parallel games share: `length` steps, and then a termination."""

    metadata, length = {}, 1

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)
        self.agents, self.clock = list(self.possible_agents), 0
        self.secret, self.heard = int(self.rng.integers(2)), 2
        return {a: self.observe(a) for a in self.agents}, {a: {} for a in self.agents}

    def step(self, actions):
        assert all(self.action_space(a).contains(action) for a, action in actions.items())
        rewards, self.clock = self.play(actions), self.clock + 1
        over = dict.fromkeys(actions, self.clock == self.length)
        self.agents = [agent for agent in self.agents if not over[agent]]
        observations = {agent: self.observe(agent) for agent in actions}
        return observations, rewards, over, dict.fromkeys(actions, False), {a: {} for a in actions}

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return np.zeros(1, np.float32)


class Roles(Rounds):
    """All see the same, and each earns 1 for its own number. Only `state()` shows a bonus of 5."""

    possible_agents = ["red_0", "red_1", "blue_0", "blue_1"]

    def action_space(self, agent):
        return spaces.Discrete(4)

    def state(self):
        return np.array([self.secret], np.float32)

    def play(self, actions):
        return {a: (actions[a] == k) + 5 * self.secret for k, a in enumerate(self.possible_agents)}


class Signal(Rounds):
    """The speaker sees a secret and says a word. Both earn 1 if the listener then leans its way."""

    possible_agents, length = ["speaker", "listener"], 2

    def observation_space(self, agent):
        if agent == "speaker":
            return spaces.Dict(secret=spaces.Box(0, 1, (1,)), action_mask=spaces.MultiBinary(3))
        return spaces.Discrete(3)

    def action_space(self, agent):
        return spaces.Discrete(3) if agent == "speaker" else spaces.Box(-1, 1, (1,))

    def observe(self, agent):
        if agent == "listener":
            return self.heard
        return {"secret": np.float32([self.secret]), "action_mask": np.int8([0, 1, 1])}

    def play(self, actions):
        assert actions["speaker"], "an illegal word"
        self.heard = int(actions["speaker"]) - 1
        is_right = self.clock == 1 and (actions["listener"][0] > 0) == self.secret
        return dict.fromkeys(actions, float(is_right))
