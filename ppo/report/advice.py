"""What a run's weights and metrics show to be wrong. A doubtful sign gets no word."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ppo.config.settings import Config
from ppo.report.metrics import Metrics
from ppo.report.progress import score, with_margin

# Healthy updates have a KL near 0.01. A policy jumps if a quarter are large, or one is ruinous.
TINY_KL, SMALL_KL, LARGE_KL, RUINOUS_KL = 1e-5, 1e-3, 0.15, 2.0
LOW_LR, LOW_GRAD_NORM = 3e-5, 1e-4
MOST_NAMES = 4
PROGRESS = {"eval_return", "info_success", "info_is_success"}


class Mean(NamedTuple):
    value: float
    margin: float  # two standard errors

    @classmethod
    def of(cls, values: Sequence[float]) -> "Mean":
        return cls(float(np.mean(values)), 2 * float(np.std(values, ddof=1)) / len(values) ** 0.5)

    def lead(self, other: "Mean") -> float:
        """In margins of the difference, which are never below rounding."""
        rounding = 1e-12 * abs(other.value) or 1e-300
        return (self.value - other.value) / math.hypot(self.margin, other.margin, rounding)


def column(metrics: Metrics, name: str, after: int = 0) -> np.ndarray:
    """Its finite values, from the rows after that step."""
    if name not in metrics.columns:
        return np.zeros(0)
    values = np.array(metrics[name])
    return values[np.isfinite(values) & (np.array(metrics["steps"]) > after)]


def no_gradient(
    moved: Mapping[str, bool], gradients: Mapping[str, float], has_signal: bool
) -> str | None:
    """Each trainable weight is in `moved`, and in `gradients` if the loss depends on it at all.

    Zeros count only in a whole layer and given a signal: an input or a reward may be zero so far.
    """
    idle = [name for name in moved if not (moved[name] or gradients.get(name))]
    busy = {name.rpartition(".")[0] for name in moved.keys() - idle}
    is_dead = {name: has_signal and name.rpartition(".")[0] not in busy for name in idle}
    if not (names := [name for name in idle if name not in gradients or is_dead[name]]):
        return None
    return (
        f"Some parameters get no gradient, and didn't move in the first updates: {_listed(names)}."
        " Look for a layer that act() doesn't use, detach(), no_grad(), or a step with no slope. "
        "If it is meant, call requires_grad_(False) on them."
    )


def idle_normalizers(names: Sequence[str]) -> str | None:
    if not names:
        return None
    return (
        f"Some normalizers are never updated, and so standardize nothing: {_listed(names)}. Give "
        "the policy an update_normalizers(states, returns) that calls the update() of each."
    )


def high_rate(kl: np.ndarray, config: Config) -> str | None:
    if not len(kl) or (np.quantile(kl, 0.75) <= LARGE_KL and kl.max() <= RUINOUS_KL):
        return None
    lr = config.lr
    lower = "an lr function that gives a fifth as much"
    lower = lower if callable(lr) else f"--lr {min(lr / 5, 1e-3):.1g}"
    return (
        f"The policy jumps: its KL was up to {kl.max():.2g} in an update, where 0.01 is usual. The "
        f"learning rate is likely too high. Try {lower}"
        f"{', or --target-kl 0.03' * (config.target_kl is None)}."
    )


def low_rate(kl: np.ndarray, lr: np.ndarray, config: Config) -> str | None:
    """A small KL alone may come from few gradient steps, and a small rate may be warming up."""
    if not len(lr) or lr[-1] > lr[0]:
        return None
    if lr.max() < LOW_LR:
        cause = f"The learning rate of {lr.max():.2g} is too low. Try --lr 3e-4."
    elif config.max_grad_norm < LOW_GRAD_NORM:
        cause = f"Gradients are clipped to {config.max_grad_norm:g}. Try --max-grad-norm 0.5."
    else:
        return None
    return (
        f"The policy doesn't move: its KL was at most {max(kl.max(), 0):.1g} in an update, where "
        f"0.01 is usual. {cause}"
    )


def no_episode(metrics: Metrics, time_limit: int | None) -> str | None:
    if len(column(metrics, "episode_return")):
        return None
    if time_limit:
        return (
            f"No episode ever finished, and one may last {time_limit:,} steps. "
            "Try more --steps, or fewer --num-envs."
        )
    return "No episode ever finished. Try a time limit, such as --max-episode-steps 1000."


def flat_reward(
    metrics: Metrics, rewards: tuple[float, float], latest_lengths: list[int], config: Config
) -> str | None:
    """`rewards` is their range. A constant one does teach where it decides an episode's length."""
    lowest, highest = rewards
    if lowest != highest:
        return None
    returns, lengths = column(metrics, "episode_return"), column(metrics, "episode_length")
    if not np.allclose(returns, lowest * lengths, 1e-6, 0):  # they count rewards before rounding
        return None
    if lowest and len({*lengths, *latest_lengths}) > 1:
        return None
    has_noise = config.policy is None and config.distribution == "normal"
    can_explore = has_noise and config.noise_correlation < 0.9
    return (
        f"The reward never varied: it was {score(lowest)} at each of {metrics[-1]['steps']:,} "
        "steps, so there was nothing to learn from. Either step() doesn't pay it, or the policy "
        f"never found it{': explore further with --noise-correlation 0.9' * can_explore}."
    )


def gain(metrics: Metrics, first: Mean, latest: Sequence[float]) -> float:
    """The clearest rise of the return over its start, in margins: from 1 up it is hardly chance.

    Single episodes may differ by far more than all that was learned, so longer spans count too.
    """
    returns, lengths = column(metrics, "episode_return"), column(metrics, "episode_length")
    episodes = np.cumsum(metrics[-1]["steps"] / len(metrics) / lengths)  # roughly, up to each row
    spread, half = 2 * np.std(latest), len(returns) // 2
    late = Mean(returns[half:].mean(), spread / math.sqrt(episodes[-1] - episodes[half - 1] or 1))
    spans = (math.ceil(share * len(returns)) for share in (0.1, 0.25))
    starts = [Mean(returns[:k].mean(), spread / math.sqrt(episodes[k - 1])) for k in spans]
    return max(Mean.of(latest).lead(first), *(late.lead(start) for start in (first, *starts)))


def no_gain(metrics: Metrics, first: Mean, latest: Sequence[float]) -> str | None:
    """A score or a rate of success that rose overrules the return. Any other info leaves doubt."""
    others = [name for name in metrics.columns if name.startswith(("info_", "eval_return"))]
    risen = {name for name in others if _has_risen(column(metrics, name))}
    if risen & PROGRESS or gain(metrics, first, latest) > (0.25 if risen else 1):
        return None
    last, best = Mean.of(latest), column(metrics, "episode_return").max()
    text = (
        f"The return is no better than at the start: {with_margin(*last)} in the latest episodes, "
        f"against {with_margin(*first)} in the first."
    )
    if best - first.value > 3 * math.hypot(first.margin, last.margin) > 0:
        text += f" It fell back from {score(best)}: see best.safetensors, and try a lower --lr."
    return text


def _has_risen(values: np.ndarray) -> bool:
    late = values[-max(2, len(values) // 4) :]
    return len(values) > 2 and bool(late.mean() - values[0] > 3 * late.std())


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_NAMES} more" * (len(names) > MOST_NAMES)
    return ", ".join(names[:MOST_NAMES]) + more
