"""Name what plainly went wrong in a run. A doubtful sign gets no word: it would soon be ignored."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ppo.config.settings import Config
from ppo.report.metrics import Metrics
from ppo.report.progress import score
from ppo.vector.stepper import EnvInfo

# Entropy has collapsed below this share of an even choice's, or a std of this share of the range.
COLLAPSED_SHARE, COLLAPSED_STD = 0.05, 0.02
# Healthy updates have a KL near 0.01. It is too large if a quarter pass the first, or one the last.
LARGE_KL, RUINOUS_KL = 0.15, 2.0
LEAST_EXPLAINED, LEAST_UPDATES = 0.05, 8


class Facts(NamedTuple):
    """What is known of a run."""

    metrics: Metrics
    config: Config
    env_info: EnvInfo
    lowest_reward: float
    highest_reward: float
    needs_mask: bool


def advise(run: Facts) -> list[str]:
    if not len(run.metrics):
        return []
    checks: list[Callable[[Facts], str | None]] = [_no_episode, _flat_reward]
    if "kl" in run.metrics.columns:
        checks += [_large_kl, _collapsed_entropy]
        if _outcome_varied(run):  # or there is nothing to explain
            checks.append(_useless_values)
    return [advice for check in checks if (advice := check(run))]


def _known(run: Facts, name: str) -> np.ndarray:
    values = np.array(run.metrics[name])
    return values[np.isfinite(values)]


def _no_episode(run: Facts) -> str | None:
    if len(_known(run, "episode_return")):
        return None
    if limit := run.env_info.time_limit:
        return (
            f"No episode ever finished, and one may last {limit:,} steps. "
            "Try more --steps, or fewer --num-envs."
        )
    return "No episode ever finished. Try a time limit, such as --max-episode-steps 1000."


def _outcome_varied(run: Facts) -> bool:
    """A constant reward does teach where it decides an episode's length."""
    returns = _known(run, "episode_return")
    return run.lowest_reward != run.highest_reward or not np.allclose(
        returns, returns[:1], rtol=1e-9, atol=0
    )


def _flat_reward(run: Facts) -> str | None:
    # A policy that came ready-made may be perfect from the start.
    if _outcome_varied(run) or run.config.init_from or run.config.pretrain:
        return None
    lowest = run.lowest_reward
    return (
        f"The reward never varied: it was {score(lowest)} at every step, so there was nothing to "
        "learn from. Check it, or explore further with --noise-correlation 0.9."
    )


def _large_kl(run: Facts) -> str | None:
    kl = _known(run, "kl")
    if not len(kl) or (np.quantile(kl, 0.75) <= LARGE_KL and kl.max() <= RUINOUS_KL):
        return None
    return (
        f"The KL was too large: up to {kl.max():.2g} in an update, where 0.01 is usual. "
        f"Try --lr {run.config.lr / 5:.1g}, or --target-kl 0.03."
    )


def _collapsed_entropy(run: Facts) -> str | None:
    """A policy that has solved its task is rightly sure, so the return must not have risen."""
    entropy, layout = _known(run, "entropy"), run.env_info.actions
    if not len(entropy) or _has_improved(_known(run, "episode_return")):
        return None
    even = np.log(layout.choices[layout.choices > 0]).sum()
    if run.needs_mask and not layout.num_gaussian:  # fewer choices are ever open
        even = min(even, entropy[0])
    stds = COLLAPSED_STD * layout.scale[layout.choices == 0]
    floor = COLLAPSED_SHARE * even + np.log(stds * math.sqrt(2 * math.pi * math.e)).sum()
    if entropy[-1] >= floor or run.config.init_from or run.config.pretrain:
        return None
    return (
        f"The entropy collapsed to {entropy[-1]:.2g} with no gain in return: the policy stopped "
        f"exploring. Try --entropy-coef {max(0.01, 5 * run.config.entropy_coef):.2g}, or a lower "
        "--lr."
    )


def _has_improved(returns: np.ndarray) -> bool:
    """Whether the last quarter is clearly above the start, and not fallen far from the best."""
    if not len(returns):
        return False
    late = returns[-max(1, len(returns) // 4) :]
    gain = late.mean() - returns[0]
    return bool(gain > max(2 * late.std(), (returns.max() - returns[0]) / 2))


def _useless_values(run: Facts) -> str | None:
    explained = _known(run, "explained_variance")
    if len(explained) < LEAST_UPDATES or np.quantile(explained, 0.8) >= LEAST_EXPLAINED:
        return None
    cure = "--separate-critic, or --recurrent if the observation hides part of the state"
    return (
        "The value function explains nothing: its explained variance stayed near "
        f"{np.median(explained):.2f}. Try {cure if run.config.value_coef else '--value-coef 0.5'}."
    )
