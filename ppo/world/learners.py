"""PPO whose rollouts come from a learned model."""

import copy
from typing import Any

from ppo.algorithm.ppo import PPO
from ppo.algorithm.rollout import Rollout, collect_trajectories
from ppo.config.settings import Config
from ppo.interfaces import Numbers, State
from ppo.vector.parallel import parallelEnv
from ppo.world.agent import ModelTrainer


class ModelLearner:
    """Stands in for a run's `PPO`, and saves a model and its data beside the optimizer.

    Its settings, such as `lr`, are those of that `PPO`.
    """

    ppo: PPO
    policy: Any
    engine: str
    _trainer: ModelTrainer
    _imagined: parallelEnv
    _config: Config

    def __init__(
        self, ppo: PPO, trainer: ModelTrainer, imagined: parallelEnv, config: Config
    ) -> None:
        own = {"ppo": ppo, "model": trainer.model, "buffer": trainer.buffer}
        vars(self).update(own, _trainer=trainer, _imagined=imagined, _config=config)

    def __getattr__(self, name: str) -> Any:
        if name == "ppo":  # as while it is being copied
            raise AttributeError(name)
        return getattr(self.ppo, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.ppo, name, value)

    def state_dict(self) -> State:
        return PPO.state_dict(self.ppo) | self._trainer.state_dict()

    def load_state_dict(self, state: State) -> None:
        PPO.load_state_dict(self.ppo, state)
        self._trainer.load_state_dict(state)


class OfflineLearner(ModelLearner):
    """The run's own environments are the model."""

    def update(self, rollout: Rollout, progress: float) -> Numbers:
        metrics = self.ppo.update(rollout, progress)
        self._start_new_branches()
        return metrics

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        if self.policy.trained_steps:
            self._start_new_branches()

    def _start_new_branches(self) -> None:
        self._imagined.tracker.reseed(self._trainer.seed("branches", self.policy.trained_steps))


class BranchingLearner(ModelLearner):
    """Real rollouts teach the model, and branches from their states teach the policy."""

    def update(self, rollout: Rollout, progress: float) -> Numbers:
        weights, optimizer = copy.deepcopy((self.policy.state_dict(), self.ppo.state_dict()))
        steps_before = self.policy.trained_steps
        try:
            with self._trainer.learning(rollout) as fit:
                each = [self._improve(k, progress) for k in range(self._config.model_updates)]
        except BaseException:  # as with plain PPO, an update counts whole or not at all
            self.policy.load_state_dict(weights)
            self.policy.trained_steps = steps_before
            self.ppo.load_state_dict(optimizer)
            raise
        return {name: sum(metrics[name] for metrics in each) / len(each) for name in each[0]} | fit

    def _improve(self, turn: int, progress: float) -> Numbers:
        self._imagined.tracker.reseed(self._trainer.seed("branches", turn))
        horizon, engine = self._config.horizon, self._config.engine
        imagined = collect_trajectories(
            self._imagined, self.policy, horizon, engine=engine, compiler=self.ppo.compiler
        )
        return self.ppo.update(imagined, progress)
