"""Measure a run's first rollouts and its end, for the checks that say why it doesn't learn."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from torch import nn

from ppo.algorithm.checks import act_fault, own_layers
from ppo.algorithm.ppo import PPO
from ppo.algorithm.rollout import Rollout
from ppo.algorithm.statistics import valid_rows
from ppo.errors import InputError, describe, notice_once
from ppo.interfaces import State
from ppo.report import advice, env_advice
from ppo.report.advice import Mean, column
from ppo.report.env_advice import Experiment, Findings, Steps
from ppo.runs.best import is_new_task, is_zero_sum
from ppo.runs.callbacks import StockCallback
from ppo.runs.probes import Peaks, never_updated, numbers_in, sample_steps, sizes
from ppo.runs.run import Run
from ppo.runs.spec import RunSpec
from ppo.runs.users import ppo_of

FIRST_UPDATES, RATE_UPDATES = 3, 10  # in which the policy is judged, and the rate
SAMPLED_STEPS, FEWEST_SAMPLED = 2000, 500  # for the environment, the latter in a shorter run
WATCHED_STEPS = 100_000  # for huge values
PATIENCE = 1_000_000  # steps, for a rare reward
LEAST_UPDATES, LEAST_STEPS, LEAST_EPISODES = 5, 5000, 10  # before a run's outcome is judged

OF_THE_POLICY = {"act", "no gradient", "normalizers"}  # findings
OF_THE_RATE = {"lr", "lr_schedule", "epochs", "minibatch_size", "max_grad_norm", "target_kl"}


@dataclass
class Notes:
    """What a checkpoint keeps of the diagnosis."""

    findings: Findings = field(default_factory=dict)
    has_seen_task: bool = False
    has_seen_policy: bool = False
    began_at_random: bool = False  # with a new policy and no teacher, on the present task
    rate_since: int = 0  # the step from which it has been as it is
    episodes: int = 0
    first_return: tuple[float, float] | None = None


class Diagnosis(StockCallback):
    """Fills `run.advice`, and changes nothing else. Each rank judges its own rollouts."""

    def __init__(self, spec: RunSpec) -> None:
        self._spec = spec
        self._samples: list[Steps] = []
        self._lengths: list[int] = []
        self._weights: dict[str, float] = {}  # their sizes at the start
        self._gradients = Counter[str]()  # the sums of their sizes

    def on_start(self, run: Run) -> None:
        is_taught = run.config.init_from or run.config.pretrain or run.config.teacher is not None
        is_new = not (is_taught or self._spec.resumed)
        self._notes = Notes(began_at_random=is_new and not getattr(run.policy, "trained_steps", 0))
        self._run, self._first_step = run, run.steps
        self._peaks = Peaks(run.envs.stepper.env_info.observations)

    def on_rollout(self, run: Run, rollout: Rollout) -> None:
        notes = self._notes
        notes.episodes += len(rollout.episode_returns)
        is_real = rollout.source is not None and not run.config.offline
        is_watched = run.steps - self._first_step < WATCHED_STEPS and "huge" not in notes.findings
        with _never_failing():
            if is_real and not notes.has_seen_task:
                self._examine_task(run, rollout)
            if is_real and is_watched:
                self._note("huge", self._peaks.finding(rollout.states))
            if not notes.has_seen_policy and isinstance(ppo_of(run), PPO):
                self._weights = self._weights or sizes(dict(run.policy.named_parameters()))
                is_open = run.steps == self._first_step or "act" not in notes.findings
                if is_open and own_layers(run.policy):
                    self._note("act", act_fault(run.policy, rollout, valid_rows(rollout)))

    def on_update(self, run: Run) -> None:
        notes, size = self._notes, run.steps_per_update
        with _never_failing():
            if self._weights and not notes.has_seen_policy:
                notes.has_seen_policy = run.steps - self._first_step >= FIRST_UPDATES * size
                self._examine_policy(run)
            if run.steps - notes.rate_since <= RATE_UPDATES * size and "rate" not in notes.findings:
                self._note("rate", self._rate(run))
            # The first episodes to end are the short ones, so each copy must have had two.
            is_due = not notes.first_return and run.steps <= run.total_steps / 4
            if is_due and notes.episodes >= max(2 * run.envs.num_envs, LEAST_EPISODES):
                notes.first_return = Mean.of(_latest_returns(run))[:]
                # Rewards of 0 or -1 may be sparse, but none is to be found beyond a steady pay.
                self._note("flat", self._flat(run) if run.history.lowest_reward > 0 else None)
            if run.is_due(PATIENCE):
                self._note("flat", self._flat(run))
        self._tell(run)

    def on_stop(self, run: Run, error: BaseException | None) -> None:
        if not isinstance(error, InputError):  # which names its own cause
            self._tell(run)
        if error is None:
            with _never_failing():
                run.advice = self._closing(run)

    def state_dict(self) -> State:
        return {"diagnosis": vars(self._notes) | {"findings": dict(self._notes.findings)}}

    def load_state_dict(self, state: State) -> None:
        """A finding is forgotten when its cause may have been mended, and then looked for anew."""
        run, changed = self._run, self._spec.changed
        self._notes = notes = Notes(**state.get("diagnosis", {}))
        stale = {"gamma"} & changed
        if is_new_task(self._spec, state):
            stale |= notes.findings.keys() - OF_THE_POLICY - {"rate"}
            notes.has_seen_task = notes.began_at_random = False
        if changed & OF_THE_RATE:
            stale.add("rate")
            notes.rate_since = run.steps
        if notes.findings.keys() & OF_THE_POLICY:  # nothing tells whether its code was edited
            notes.has_seen_policy = False
        notes.findings = {name: text for name, text in notes.findings.items() if name not in stale}
        run.advice = list(notes.findings.values())

    def _note(self, name: str, text: str | None) -> None:
        if text:
            self._notes.findings.setdefault(name, text)
        else:
            self._notes.findings.pop(name, None)

    def _tell(self, run: Run) -> None:
        for text in self._notes.findings.values():
            if text not in run.advice and not run.ranks.rank:
                notice_once(f"warning: {text}")
        run.advice = list(self._notes.findings.values())

    def _examine_task(self, run: Run, rollout: Rollout) -> None:
        self._samples.append(sample_steps(rollout))
        self._lengths += rollout.episode_lengths
        is_last = run.steps + run.steps_per_update >= run.total_steps
        rows = sum(len(sample.age) for sample in self._samples)
        if rows < (FEWEST_SAMPLED if is_last else SAMPLED_STEPS):
            return
        steps, notes = Steps(*map(np.concatenate, zip(*self._samples, strict=True))), self._notes
        notes.has_seen_task, self._samples = True, []
        time_limit = run.envs.stepper.env_info.time_limit
        trial = Experiment(steps, self._lengths, numbers_in(rollout.states), time_limit)
        notes.findings |= (found := env_advice.environment_finding(trial, notes.began_at_random))
        if notes.began_at_random and not found:
            self._note("gamma", env_advice.short_gamma(trial, rollout.gamma))

    def _examine_policy(self, run: Run) -> None:
        notes, history = self._notes, run.history
        if math.isnan(run.metrics[-1].get("grad_norm", math.nan)):  # it had no row to learn from
            return
        self._note("normalizers", advice.idle_normalizers(never_updated(run.policy)))
        trained = {k: p for k, p in run.policy.named_parameters() if p.requires_grad and p.numel()}
        self._gradients.update(sizes({k: p.grad for k, p in trained.items() if p.grad is not None}))
        is_due = notes.has_seen_policy or run.steps >= run.total_steps
        if is_due and self._gradients and ppo_of(run).value_coef:  # numba's engine leaves none
            moved = {name: size != self._weights.get(name) for name, size in sizes(trained).items()}
            has_reward = (history.lowest_reward, history.highest_reward) != (0, 0)
            has_signal = has_reward and notes.has_seen_policy and "blind" not in notes.findings
            self._note("no gradient", advice.no_gradient(moved, self._gradients, has_signal))

    def _rate(self, run: Run, least_kl: float = advice.TINY_KL) -> str | None:
        notes, config = self._notes, run.config
        if notes.findings.keys() & {"act", "huge"} or getattr(run.policy, "scores_vary", False):
            return None  # these spoil the KL at any rate
        if config.teacher is not None:
            return None  # a student is meant to jump
        kl, lr = (column(run.metrics, name, notes.rate_since) for name in ("kl", "lr"))
        if len(kl) < FIRST_UPDATES:
            return advice.high_rate(kl[kl > advice.RUINOUS_KL], config)
        # An update's first gradient step has no KL.
        has_kl = config.epochs > 1 or config.minibatch_size < run.steps_per_update / run.ranks.size
        is_held = not (lr.any() or self._is_fresh(run))  # a trained policy, by a rate of 0
        if has_kl and not is_held and kl.max() < least_kl:
            return advice.low_rate(kl, lr, config)
        return advice.high_rate(kl, config)

    def _flat(self, run: Run) -> str | None:
        history, causes = run.history, {"rounding", "one step", "blind", "no effect"}
        if not self._is_fresh(run) or self._notes.findings.keys() & causes:
            return None
        rewards, lengths = (history.lowest_reward, history.highest_reward), history.recent
        return advice.flat_reward(run.metrics, rewards, [e.length for e in lengths], run.config)

    def _closing(self, run: Run) -> list[str]:
        """What is said of the whole run isn't kept, since a run that goes on may yet belie it."""
        found, metrics, first = dict(self._notes.findings), run.metrics, self._notes.first_return
        is_short = len(metrics) < LEAST_UPDATES or run.steps < max(LEAST_STEPS, run.total_steps / 2)
        if is_short or run.status == "reached" or run.config.offline:
            return list(found.values())
        late = {
            "flat": self._flat(run),
            "no episode": advice.no_episode(metrics, run.envs.stepper.env_info.time_limit),
        }
        if first and self._is_fresh(run) and _measures_progress(run) and not late["flat"]:
            outcome = metrics, Mean(*first), _latest_returns(run)
            if no_gain := advice.no_gain(*outcome):
                late["rate"] = found.get("rate") or self._rate(run, advice.SMALL_KL)
                late["no gain"] = no_gain
            elif advice.gain(*outcome) > 2:  # so the actions do matter
                late["no effect"] = None
        return list(filter(None, (found | late).values()))

    def _is_fresh(self, run: Run) -> bool:
        """Whether the policy had all to learn. A ready-made module may be trained already."""
        return self._notes.began_at_random and not isinstance(run.config.policy, nn.Module)


def _measures_progress(run: Run) -> bool:
    """The return doesn't where the opponent, the level or the scale of the rewards moves too."""
    tracker = run.envs.tracker
    has_moving_goal = tracker.attributes or run.envs.stepper.env_info.wrappers_learn
    return not (has_moving_goal or run.config.self_play or is_zero_sum(run))


def _latest_returns(run: Run) -> list[float]:
    return [episode.earned for episode in run.history.recent]


@contextlib.contextmanager
def _never_failing() -> Iterator[None]:
    """Advice is not worth a run, and it meets networks and numbers of every kind."""
    try:
        with np.errstate(all="ignore"):
            yield
    except Exception as error:
        notice_once(f"note: a check of this run was skipped: {describe(error)}")
