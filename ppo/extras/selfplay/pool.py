"""Past policies, and their turns as opponents."""

import contextlib
import copy
from functools import partial
from typing import cast

import numpy as np

from ppo.engines.select import choose_engine, make_actor
from ppo.errors import InputError
from ppo.interfaces import State, UserCode
from ppo.nn.state import freeze, thaw
from ppo.runs.callbacks import StockCallback
from ppo.runs.run import Run
from ppo.utils.seeds import derive_seed
from ppo.vector.games.sides import Opposition
from ppo.vector.games.stepper import GameStepper
from ppo.vector.replay.episode_state import EpisodeState
from ppo.vector.stepper import seats_of

# The opponent's seat in each copy, in turn. In half of them the policy plays itself.
SEATS = np.array([0, -1, 1, -1])


class OpponentPool(StockCallback):
    """The latest `pool_size` policies, one from every `pool_every` steps."""

    def __init__(self, run: Run, stack: contextlib.ExitStack) -> None:
        if not isinstance(stepper := run.envs.stepper, GameStepper):
            raise InputError("--self-play needs a game of two sides, as PettingZoo has them.")
        stepper.roster.sides()
        stack.callback(setattr, stepper, "opposition", None)  # the environments may be the user's
        self.members: list[State] = []  # frozen weights, the oldest first

    def on_start(self, run: Run) -> None:
        self._size, self._stand_in = run.config.pool_size, copy.deepcopy(run.policy)
        self._stand_in.eval()  # as the policy acts: no dropout, and no statistics of the batch
        self.members = [self._weights(run)]
        cast(GameStepper, run.envs.stepper).opposition = partial(self._opposition, run)

    def on_update(self, run: Run) -> None:
        if run.is_due(run.config.pool_every):
            self.members = [*self.members, self._weights(run)][-self._size :]

    def policy(self, k: int) -> UserCode:
        """Member k, until the next call."""
        self._stand_in.load_state_dict(thaw(self.members[k]))
        if hasattr(self._stand_in, "bind_envs"):  # a planner, whose random stream is not saved
            self._stand_in.reset()
        return self._stand_in

    def state_dict(self) -> State:
        return {"opponents": self.members}

    def load_state_dict(self, state: State) -> None:
        self.members = state["opponents"][-self._size :]

    def _weights(self, run: Run) -> State:
        """Without any module that a callback has attached since the start."""
        weights = run.policy.state_dict()
        return freeze({key: weights[key] for key in self._stand_in.state_dict()})

    def _opposition(self, run: Run, games: EpisodeState) -> Opposition:
        """One member for a whole rollout. The step alone decides the draw, so a resume has it."""
        rng = np.random.default_rng(derive_seed(run.config.seed, "pool", run.ranks.rank, run.steps))
        opponent, stepper = self.policy(int(rng.integers(len(self.members)))), run.envs.stepper
        engine, _ = choose_engine(opponent, run.config.engine)
        copies = np.arange(stepper.num_envs) // seats_of(stepper.env_info)
        seats = SEATS[(copies + rng.integers(len(SEATS))) % len(SEATS)]
        actor = make_actor(opponent, engine, stepper.env_info, games.memory)
        compiler = getattr(run.learner, "compiler", None)
        export = compiler.export(actor, stepper, games) if compiler else None
        return Opposition(export.actor if export else actor, seats)
