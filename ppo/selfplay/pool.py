"""Past policies, and their turns as opponents."""

import copy
from functools import partial
from typing import cast

import numpy as np

from ppo.engines.select import choose_engine, make_actor
from ppo.interfaces import State, UserCode
from ppo.networks.frozen import freeze, thaw
from ppo.runs.callbacks import Callback
from ppo.runs.evaluator import is_due
from ppo.runs.run import Run
from ppo.utils.seeds import derive_seed
from ppo.vector.games.stepper import GameStepper
from ppo.vector.games.versus import Opposition

# The opponent's seat in each copy, in turn. In half of them the policy plays itself.
SEATS = np.array([0, -1, 1, -1])


class OpponentPool(Callback):
    """The latest `pool_size` policies, one from every `pool_every` steps."""

    def __init__(self) -> None:
        self.members: list[State] = []  # frozen weights, the oldest first

    def on_start(self, run: Run) -> None:
        self._size, self._stand_in = run.config.pool_size, copy.deepcopy(run.policy)
        self.members = [self._weights(run)]
        cast(GameStepper, run.envs.stepper).opposition = partial(self._opposition, run)

    def on_update(self, run: Run) -> None:
        if is_due(run, run.config.pool_every):
            self.members = [*self.members, self._weights(run)][-self._size :]

    def policy(self, k: int) -> UserCode:
        """Member k, until the next call."""
        self._stand_in.load_state_dict(thaw(self.members[k]))
        return self._stand_in

    def state_dict(self) -> State:
        return {"opponents": self.members}

    def load_state_dict(self, state: State) -> None:
        self.members = state.get("opponents", self.members)[-self._size :]

    def _weights(self, run: Run) -> State:
        """Without any module that a callback has attached since the start."""
        weights = run.policy.state_dict()
        return freeze({key: weights[key] for key in self._stand_in.state_dict()})

    def _opposition(self, run: Run) -> Opposition:
        """One member for a whole rollout. The step alone decides the draw, so a resume has it."""
        rng = np.random.default_rng(derive_seed(run.config.seed, "pool", run.ranks.rank, run.steps))
        opponent, stepper = self.policy(int(rng.integers(len(self.members)))), run.envs.stepper
        engine, _ = choose_engine(opponent, run.config.engine)
        seats = SEATS[(np.arange(stepper.num_envs) + rng.integers(len(SEATS))) % len(SEATS)]
        return Opposition(make_actor(opponent, engine, stepper.env_info, None), seats)
