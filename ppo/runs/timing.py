"""Put the split of a run's time in its metrics, and say which flag would shorten it."""

from dataclasses import replace

import numpy as np

from ppo.algorithm.ppo import PPO
from ppo.algorithm.rollout import Rollout
from ppo.engines.select import choose_engine
from ppo.interfaces import Numbers
from ppo.report.timing import COLUMNS, TRAINING, hidden_resets
from ppo.runs.callbacks import StockCallback
from ppo.runs.devices import device_for
from ppo.runs.run import Run

FEW_SECONDS = 2.0  # a part that took less is not worth a flag
SLOW_STEP = 5e-4  # seconds for a step of all copies, above which workers repay their messages
MANY_SCORES = 4  # beside which the closing one is a small part


class Timing(StockCallback):
    """The trainer times collecting as acting. This takes the environments' part out of it."""

    def on_start(self, run: Run) -> None:
        self._first_step, last = run.steps, run.metrics[-1] if len(run.metrics) else {}
        earlier = {part: last[name] for part, name in COLUMNS.items() if last.get(name, 0) > 0}
        unsplit = run.seconds - sum(earlier.get(part, 0) for part in TRAINING)  # rows may be lost
        for part, seconds in [*earlier.items(), ("other", max(0, unsplit))]:
            run.clock.add_earlier(part, seconds)

    def on_rollout(self, run: Run, rollout: Rollout) -> None:
        if (steps := rollout.source) is None:
            return
        buffer, (_, terminated, truncated, invalid) = steps.buffer, steps.outcomes
        resets = buffer.events.reset_seconds
        if not resets:  # in next-step mode, a reset is a step that isn't valid
            has_reset = invalid if invalid.any() else terminated | truncated
            resets = hidden_resets(buffer.step_seconds, np.asarray(has_reset.any(1)))
        run.clock.move(sum(buffer.step_seconds) - resets, "acting", "environment")
        run.clock.move(resets, "acting", "resets")

    def on_update(self, run: Run) -> None:
        if run.steps > self._first_step:
            for part, seconds in run.clock.split().items():
                run.metrics.set_last(COLUMNS[part], round(seconds, 4))

    on_finish = on_update  # for the closing evaluation


def ways_to_save(run: Run, split: Numbers) -> list[str]:
    """Only flags that are known to shorten a part which took long."""

    def is_large(*parts: str, share: float = 0.4) -> bool:
        return sum(split[part] for part in parts) > max(FEW_SECONDS, share * sum(split.values()))

    ways = []
    if is_large("environment", "resets"):
        ways.append(_more_workers(run, split["environment"] + split["resets"]))
    if is_large("acting", "learning"):
        ways.append(_faster_arithmetic(run))
    if is_large("evaluation", share=0.25):
        ways.append(_fewer_scores(run))
    return [way for way in ways if way]


def _more_workers(run: Run, seconds: float) -> str | None:
    useful, copies = min(run.ranks.cores(), run.envs.num_envs), run.envs.num_envs * run.ranks.size
    is_slow = seconds > SLOW_STEP * run.steps / copies
    if is_slow and run.config.workers is not None and max(run.workers, 1) < useful:
        return f"--workers {useful} would step the environments on more cores."
    return None


def _faster_arithmetic(run: Run) -> str | None:
    config = run.config
    if config.method or not isinstance(run.learner, PPO) or config.device != "cpu":
        return None
    if device_for(replace(config, device="auto"), run.envs, run.ranks) != "cpu":
        return "--device cuda would run this network on the GPU."
    if run.engine == "torch" and choose_engine(run.policy, "auto", run.learner)[0] == "compiled":
        return "--engine auto would run this network on the compiled engine."
    return None


def _fewer_scores(run: Run) -> str | None:
    config = run.config
    every = config.eval_every or (config.self_play and config.pool_every)
    if every and run.steps >= MANY_SCORES * every:
        return f"--eval-every {MANY_SCORES * every} would score the policy less often."
    return None
