"""What a run's first steps show to be wrong with its environment, or with its gamma.

A new policy's actions are random, so its steps are a randomized experiment: whatever goes with that
randomness is its effect. docs/diagnosis.md has each rule, and the healthy tasks that it must spare.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ppo.report.progress import score

Findings = dict[str, str]  # the text, by the name of the fault

MOST_LAGS, MOST_CAUSES = 8, 1024  # beyond these, an action's effect is not looked for
LEAST_NOISE = 0.1  # of an action in [-1, 1], for its effect to show
DUMMY_NUMBERS = 4  # at most, in the observation of a bandit that has nothing to show
HUGE = 100  # times a number's usual size
LEAST_WEIGHT = 0.01  # under which gamma has discounted a reward away
LEAST_DELAY, LEAST_EVENTS = 5, 4
SLOW_RESPONSE = 16  # the steps taken to be needed where a reward follows an action slowly


class Steps(NamedTuple):
    """One row a step. Each episode, or its part in a rollout, is in order and in one piece."""

    states: np.ndarray  # (rows, features): an observation's numbers, or some of them
    next_states: np.ndarray  # NaN where unknown
    actions: np.ndarray  # (rows, columns): choices one-hot, numbers in [-1, 1] and their squares
    rewards: np.ndarray
    terminated: np.ndarray
    ended: np.ndarray
    age: np.ndarray  # the rows before it in its piece
    changed: np.ndarray  # whether the next observation is known to differ, in any of its numbers
    nonzero: np.ndarray  # whether any of them is


@dataclass
class Experiment:
    steps: Steps
    lengths: list[int]  # of the episodes that ended
    numbers: int  # in a whole observation
    time_limit: int | None

    @cached_property
    def known(self) -> np.ndarray:
        return ~np.isnan(self.steps.next_states).any(1)

    @cached_property
    def changes(self) -> np.ndarray:
        return np.nan_to_num(self.steps.next_states - self.steps.states)

    @cached_property
    def noise(self) -> np.ndarray:
        """The part of each action that follows from neither the state nor the action before."""
        actions = self.steps.actions
        return _residual(actions, self.steps.states, self.earlier(actions, 1))

    @cached_property
    def surprises(self) -> np.ndarray:
        """What the state and the change before don't tell of a change. Zero where it is unknown."""
        result, known = np.zeros_like(self.changes), self.known
        before = self.steps.states[known], self.earlier(self.changes, 1)[known]
        result[known] = _residual(self.changes[known], *before)
        return result

    @cached_property
    def pays_at_once(self) -> bool:
        return self.affects(_residual(self.steps.rewards[:, None], self.steps.states))

    @cached_property
    def lag(self) -> int | None:
        """The steps after which an action first shows in the observation."""
        return next((k for k in range(MOST_LAGS + 1) if self.affects(self.surprises, k)), None)

    @cached_property
    def lasting(self) -> np.ndarray:
        """The numbers of an observation that change but stay near what they were, as a state's."""
        sizes = self.changes[self.known].std(0) if self.known.any() else np.zeros(1)
        return np.flatnonzero((sizes > 0) & (sizes < self.steps.states.std(0)))

    def affects(self, outcomes: np.ndarray, lag: int = 0, by: np.ndarray | None = None) -> bool:
        """Whether an action does `lag` steps later: by itself, or if soon, `by` the state too."""
        noise = self.earlier(self.noise, lag)
        if (is_found := _found(noise, outcomes)) or lag > 2:
            return is_found
        states = _standardized(self.steps.states if by is None else by)
        states = states[:, : MOST_CAUSES // max(noise.shape[1], 1)]
        return _found((noise[:, :, None] * states[:, None]).reshape(len(states), -1), outcomes)

    def earlier(self, values: np.ndarray, lag: int) -> np.ndarray:
        """Those of `lag` steps before, or zero where the piece doesn't reach back so far."""
        return np.roll(values, lag, axis=0) * (self.steps.age >= lag)[:, None]

    def persistence(self, values: np.ndarray, start: int = 1) -> float:
        """The correlation of each with the one before, from each piece's row `start` on."""
        rows = np.flatnonzero(self.steps.age >= start)
        now, before = _standardized(np.stack([values[rows], values[rows - 1]], axis=1)).T
        return float(now @ before / max(len(rows), 1))


def environment_finding(trial: Experiment, is_random: bool) -> Findings:
    """The first fault alone, since others would follow from it."""
    checks = {"rounding": _rounded_rewards, "one step": _one_step, "blind": _blind}
    has_pairs = trial.known.mean() >= 0.5 and not trial.steps.ended.all()
    if is_random and has_pairs and trial.noise.std(0).max(initial=0) >= LEAST_NOISE:
        checks |= {"stale": _stale, "no effect": _no_effect}
    return next(({name: text} for name, check in checks.items() if (text := check(trial))), {})


def _rounded_rewards(trial: Experiment) -> str | None:
    rewards = trial.steps.rewards
    if np.ptp(rewards.astype(np.float32)) or np.allclose(rewards, rewards[0], 1e-14, 1e-30):
        return None
    return (
        f"The rewards differ too little for their size: in float32 all of the first "
        f"{len(rewards):,} are {score(rewards[0])}, so there is nothing to learn from. Subtract "
        "that from each."
    )


def _one_step(trial: Experiment) -> str | None:
    """A bandit's episodes are as short, but it pays for the action and has no state to move."""
    if not trial.steps.ended.all():
        return None
    moves = trial.affects(trial.surprises)
    if moves and (not trial.pays_at_once or len(trial.lasting) or (trial.time_limit or 1) > 1):
        sign = "the action moves the observation, as in a task that should go on"
    elif not np.ptp(trial.steps.rewards) and (trial.time_limit or 1) > 1:
        sign = f"the time limit is {trial.time_limit:,}"
    else:
        return None
    flag = "`terminated`" if trial.steps.terminated.any() else "`truncated`, and the time limit"
    return (
        f"All of the first {len(trial.steps.ended):,} episodes ended after one step, though "
        f"{sign}. Check what step() returns as {flag}."
    )


def _blind(trial: Experiment) -> str | None:
    steps = trial.steps
    if steps.ended.all() or steps.changed.any() or not trial.known.any() or _is_bandit(trial):
        return None
    rows = f"{len(steps.age):,} steps"
    if not steps.nonzero.any():
        return (
            f"The observations were all zero in the first {rows}, so the policy sees nothing. "
            "Look for an array that is never filled, or a cast to integers."
        )
    within = " within an episode" * bool(np.ptp(steps.states, axis=0).any())
    return (
        f"The observations never changed{within} in the first {rows}. Look for a step() that "
        "returns an old observation, or that doesn't apply the action."
    )


def _is_bandit(trial: Experiment) -> bool:
    """Its rewards vary with the action, and hint at no state that the observation leaves out."""
    rewards, piece = trial.steps.rewards, np.cumsum(trial.steps.age == 0) - 1
    has_context = np.ptp(trial.steps.states, axis=0).any()
    if not np.ptp(rewards) or not (has_context or trial.numbers <= DUMMY_NUMBERS):
        return False
    if not trial.steps.actions.size:  # too many to tell
        return True
    unexplained = _residual(rewards[:, None], trial.steps.actions)[:, 0]
    unexplained -= (np.bincount(piece, unexplained) / np.bincount(piece))[piece]
    is_blank = trial.numbers == 1 and len(set(trial.lengths)) < 2
    return trial.persistence(unexplained) < 0.2 and (is_blank or trial.pays_at_once)


def _stale(trial: Experiment) -> str | None:
    if trial.lag and _is_one_jump(trial, trial.lag):
        late = "one step" if trial.lag == 1 else f"{trial.lag} steps"
        sign = f"an action never showed in what its step returned, but clearly did {late} later"
    elif trial.lag is None and _shows_cues_late(trial):
        late = "one step"
        sign = "each episode's first came twice, and a reward went with the one after its action"
    else:
        return None
    return (
        f"The observations are {late} stale: in the first {len(trial.known):,} steps, {sign}. Look "
        "for a step() that observes before it acts, or applies an earlier action. If the delay is "
        "meant, put the pending actions into the observation."
    )


def _is_one_jump(trial: Experiment, lag: int) -> bool:
    """A force too shows late in a position, but it goes on moving that, through the velocity."""
    rows = trial.known & (trial.steps.age > lag)
    changes = _residual(trial.changes[rows], trial.earlier(trial.steps.states, lag + 1)[rows])
    first, second = (trial.earlier(trial.noise, k)[rows] for k in (lag, lag + 1))
    effect, falling_off = _evidence(first, changes), _evidence(0.6 * first - second, changes)
    return bool(((abs(effect) > 1.5) & (falling_off * np.sign(effect) > 1)).any())


def _shows_cues_late(trial: Experiment) -> bool:
    """Where the actions move nothing, and are paid for suiting the observation."""
    steps = trial.steps
    first, later = np.roll(steps.ended, 1) & trial.known, (steps.age > 0) & trial.known
    if first.sum() < 20 or steps.changed[first].mean() > 0.1 or steps.changed[later].sum() < 100:
        return False
    return trial.affects(_residual(steps.rewards[:, None], steps.states), by=trial.surprises)


def _no_effect(trial: Experiment) -> str | None:
    """An effect may be too subtle to find, so all that happened must be explained without one."""
    steps = trial.steps
    sees_all = trial.numbers == steps.states.shape[1] <= MOST_CAUSES // steps.actions.shape[1]
    if trial.lag is not None or not sees_all or _has_noisy_sensors(trial):
        return None
    if (abs(_evidence(trial.noise, trial.surprises)) > 0.8).any():  # a hint of a weak effect
        return None
    outcomes = _residual(np.stack([steps.rewards, steps.ended], axis=1), steps.states)
    if any(trial.affects(outcomes, lag) for lag in range(MOST_LAGS + 1)):
        return None
    if np.ptp(steps.rewards):
        both = np.hstack([steps.states, trial.changes])
        left = _residual(steps.rewards[:, None], both, both**2, steps.ended[:, None])
        last, others = steps.rewards[steps.ended], steps.rewards[~steps.ended]
        pays_late = len(last) and 2 * others.std() < last.std() < 2 * left[steps.ended].std()
        if left.var() > 0.2 * steps.rewards.var() or pays_late or _found(trial.noise, left):
            return None
    elif not len(trial.lasting) or _is_clock(trial):
        return None  # it may be that a rare reward is yet to be found
    return (
        f"The actions change nothing: in the first {len(steps.age):,} steps, random ones had no "
        f"measurable effect on the observations or rewards of the next {MOST_LAGS} steps. Look for "
        "a step() or a wrapper that ignores its action, or scales it to nothing."
    )


def _has_noisy_sensors(trial: Experiment) -> bool:
    """Their second differences correlate by -2/3, and those of a state that is jostled by -1/2."""
    bends = trial.earlier(trial.changes, 1) - trial.earlier(trial.changes, 2)
    correlations = [trial.persistence(bends[:, k], start=3) for k in trial.lasting]
    return bool(np.median(correlations or 0) < -0.57)


def _is_clock(trial: Experiment) -> bool:
    """Whether the same few observations come again and again, and in the same order."""
    states, after = trial.steps.states[trial.known], trial.steps.next_states[trial.known]
    distinct, pairs = (len(np.unique(x, axis=0)) for x in (states, np.hstack([states, after])))
    return distinct == pairs < len(states) / 2


def short_gamma(trial: Experiment, gamma: float) -> str | None:
    steps, rewards = trial.steps, trial.steps.rewards
    if gamma ** (len(rewards) / LEAST_EVENTS) > LEAST_WEIGHT or not steps.actions.size:
        return None
    sizes = abs(rewards - np.median(rewards))
    is_large = sizes > sizes.max() / 4
    wait = len(rewards) / max((is_large | steps.ended).sum(), 1)
    life = len(rewards) / max(steps.ended.sum(), 1)
    events = (is_large & ~np.roll(is_large, 1)).sum()  # several steps in a row are one
    is_rare = events >= LEAST_EVENTS and sizes[is_large].sum() > sizes.sum() / 2
    can_fall = steps.terminated.sum() >= LEAST_EVENTS and len(set(trial.lengths)) > 1
    pays_to_last = rewards.mean() > rewards.std() and len(trial.lasting)
    if can_fall and pays_to_last and life >= LEAST_DELAY:
        delay, fact = life / 2, f"it pays to last, and a fall takes {life:.0f} steps"
    elif is_rare and wait >= LEAST_DELAY and (len(trial.lasting) or steps.ended[is_large].all()):
        delay, fact = 0 if trial.pays_at_once else wait, f"one comes only every {wait:.0f} steps"
    elif life >= 2 * SLOW_RESPONSE and _responds_slowly(trial):
        delay, fact = SLOW_RESPONSE, "the reward hardly responds to an action within a step"
    else:
        return None
    if (weight := gamma**delay) > LEAST_WEIGHT:
        return None
    return (
        f"The gamma of {gamma:g} is far too short for the delay of rewards: {fact}, and what comes "
        f"{delay:.0f} steps later is discounted to {weight:.1g} of its worth. "
        f"Try --gamma {0.99 if delay < 100 else 0.999}."
    )


def _responds_slowly(trial: Experiment) -> bool:
    """Actions that jitter would make the reward jitter too, if it followed them quickly."""
    jitters = abs(trial.persistence(trial.steps.actions[:, 0])) < 0.3
    return jitters and trial.persistence(np.diff(trial.steps.rewards, prepend=0), start=3) > 0.7


def huge_value(
    name: str, shape: tuple[int, ...], peaks: np.ndarray, rows: np.ndarray
) -> str | None:
    """Of one leaf of an observation: each number's largest size, and a sample of its rows."""
    median, usual = np.quantile(abs(rows), [0.5, 0.9], axis=0)
    # One that is mostly zero, as a contact force is, has no usual size.
    limits = HUGE * np.where(median > 1e-6, usual.clip(1), HUGE * usual.max(initial=1))
    if peaks[k := (peaks / limits).argmax()] < limits[k]:
        return None
    place = f"[{', '.join(map(str, np.unravel_index(k, shape)))}]" * bool(shape)
    return (
        f"The observations have rare huge values: {name}{place} reached a size of "
        f"{peaks[k]:.3g}, where nine in ten are within {score(usual[k], 2)}. Such outliers swamp "
        "its standardization. Look for a division by nearly zero or a sentinel, or clip it."
    )


def _standardized(columns: np.ndarray) -> np.ndarray:
    """A column that doesn't vary becomes zero."""
    if not len(columns):
        return columns
    centered = (columns - columns.mean(0)) * (np.ptp(columns, axis=0) > 0)
    return centered / centered.std(0).clip(1e-300)


def _residual(outcomes: np.ndarray, *given: np.ndarray) -> np.ndarray:
    """What least squares can't explain. Where that is only rounding, it is zero."""
    if not len(outcomes):
        return outcomes
    x, y = _standardized(np.hstack(given)), outcomes - outcomes.mean(0)
    left = y - x @ (np.linalg.pinv(x.T @ x, 1e-10, hermitian=True) @ (x.T @ y))
    return left * (left.std(0) > 1e-6 * y.std(0))


def _evidence(causes: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """For each pair of centered columns, a robust z-score over the most that chance would give."""
    errors = np.sqrt((causes**2).T @ outcomes**2).clip(1e-300)
    by_chance = math.sqrt(2 * math.log(2 * errors.size + 1)) + 1.2
    return causes.T @ outcomes / errors / by_chance


def _found(causes: np.ndarray, outcomes: np.ndarray) -> bool:
    return bool((abs(_evidence(causes, outcomes)) > 1).any())
