"""Experience, the model fitted to it, and the planner that uses the model."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from ppo.algorithm.rollout import Rollout
from ppo.config.settings import DEFAULTS, parse_argument
from ppo.interfaces import Action, Numbers, Observation, State
from ppo.utils.nested import map_leaves
from ppo.utils.process_group import ProcessGroup
from ppo.utils.seeds import derive_seed
from ppo.world.buffer import ReplayBuffer, transitions_of
from ppo.world.ensemble import Ensemble
from ppo.world.fitting import train_predict_model
from ppo.world.planner import MPCPolicy

# For each new row, and within the limits below: later fits start close to where they end.
STEPS_PER_ROW, MIN_STEPS, MAX_STEPS = 2, 200, 20_000


class ModelTrainer:
    """A buffer of real steps, and an ensemble that keeps up with it.

    All randomness comes from the seed and a count, so that none needs saving.
    """

    def __init__(
        self, model: Ensemble, seed: int | None, capacity: int = 1_000_000, plans: bool = False
    ) -> None:
        self.model, self.buffer, self._plans = model, ReplayBuffer(capacity), plans
        self.ranks = ProcessGroup()  # each of which fits the same model, to the steps of all
        self._seed = derive_seed(seed, "knowledge")  # the word is part of every seeded result

    def fit(self, new_rows: int) -> Numbers:
        steps = min(max(STEPS_PER_ROW * new_rows, MIN_STEPS), MAX_STEPS)
        seed = derive_seed(self._seed, "fit", int(self.model.fits))
        return train_predict_model(
            self.buffer, self.model, max_steps=steps, for_planning=self._plans, seed=seed
        )

    def seed(self, purpose: str, *numbers: int) -> int:
        """This rank's own."""
        rank = [self.ranks.rank] if self.ranks.rank else []
        return derive_seed(self._seed, purpose, int(self.model.fits), *numbers, *rank)

    @contextlib.contextmanager
    def learning(self, rollout: Rollout) -> Iterator[Numbers]:
        """Take in a rollout and fit. An error, here or in the block, takes both back."""
        before = self.state_dict()
        try:
            for steps in (each_rank := self.ranks.gather(transitions_of(rollout))):
                self.buffer.push_batch(*steps)
            yield self.fit(len(each_rank) * len(rollout.log_probs_old))
        except BaseException:
            self.load_state_dict(before)
            raise

    def state_dict(self) -> State:
        return {"buffer": self.buffer.state_dict(), **self.model.checkpoint_content()}

    def load_state_dict(self, state: State) -> None:
        self.buffer.load_state_dict(state["buffer"])
        self.model.load_state_dict(map_leaves(torch.tensor, state["ensemble"]["weights"]))


class MBAgent:
    """A `buffer`, a `model` and a planning `policy`. Further keywords go to `MPCPolicy`."""

    engine = "torch"

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        members: int = DEFAULTS.members,
        model_hidden: Sequence[int] = DEFAULTS.model_hidden,
        seed: int | None = None,
        masked: bool = False,
        **planning: Any,
    ) -> None:
        seed = parse_argument("seed", seed)
        self.model = Ensemble(
            observation_space,
            action_space,
            members=members,
            hidden=model_hidden,
            seed=seed,
            masked=masked,
        )
        self.trainer = ModelTrainer(self.model, seed, plans=True)
        self.buffer = self.trainer.buffer
        self.policy = MPCPolicy(self.model, seed=seed, **planning)

    def update(self, rollout: Rollout | None = None, progress: float = 0.0) -> Numbers:
        """Add a rollout to the buffer and fit the model. With none, fit what the buffer holds."""
        if rollout is None:
            return self.trainer.fit(len(self.buffer))
        with self.trainer.learning(rollout) as metrics:
            self._reseed()
            return metrics

    def predict(self, obs: Observation, deterministic: bool = True, mask: Any = None) -> Action:
        return self.policy.predict(obs, mask=mask)

    def reset(self) -> None:
        self.policy.reset()

    def _reseed(self) -> None:
        self.policy.rng = np.random.default_rng(self.trainer.seed("planning"))

    def state_dict(self) -> State:
        return self.trainer.state_dict()

    def load_state_dict(self, state: State) -> None:
        self.trainer.load_state_dict(state)
        if self.model.fits:
            self._reseed()
