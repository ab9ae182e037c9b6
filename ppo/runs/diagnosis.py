"""Measure a run's first rollouts and its end, for the checks that say why it doesn't learn."""

from ppo.nn.provenance import provenance_of
from ppo.report.advice import Facts, advise
from ppo.runs.callbacks import StockCallback
from ppo.runs.run import Run
from ppo.runs.spec import RunSpec


class Diagnosis(StockCallback):
    def __init__(self, spec: RunSpec) -> None:
        self._spec = spec

    def on_stop(self, run: Run, error: BaseException | None) -> None:
        history, env_info = run.history, run.envs.stepper.env_info
        rewards = history.lowest_reward, history.highest_reward
        needs_mask = provenance_of(run.policy).needs_mask
        vars(run)["advice"] = advise(Facts(run.metrics, run.config, env_info, *rewards, needs_mask))
