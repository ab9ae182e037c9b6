"""Name what plainly went wrong in a run. A doubtful sign gets no word: it would soon be ignored."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ppo.config.settings import Config
from ppo.report.metrics import Metrics
from ppo.report.progress import score
from ppo.vector.env_info import EnvInfo

# Entropy has collapsed below this share of a uniform policy's, or a std of this share of the range.
COLLAPSED_SHARE, COLLAPSED_STD = 0.05, 0.02
# Healthy updates have a KL near 0.01. It is too large if a quarter pass the first, or one the last.
LARGE_KL, RUINOUS_KL = 0.15, 2.0
MIN_EXPLAINED, MIN_UPDATES = 0.05, 8
# Relative errors of rounding: in a reward as the learner has it, and in a mean return.
FLOAT32_ERROR, FLOAT64_ERROR = 1e-6, 1e-14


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
    checks += [_large_kl, _collapsed_entropy, _useless_values]
    return [advice for check in checks if (advice := check(run))]


def _known(run: Facts, name: str) -> np.ndarray:
    values = np.array(run.metrics[name] if name in run.metrics.columns else [])
    return values[np.isfinite(values)]


def _progress(run: Facts) -> np.ndarray:
    """The returns that rise as a policy learns. Those of self-play stay level."""
    return _known(run, "eval_return" if run.config.self_play else "episode_return")


def _no_episode(run: Facts) -> str | None:
    if len(_known(run, "episode_return")):
        return None
    if limit := run.env_info.time_limit:
        return (
            f"No episode ever finished, and one may last {limit:,} steps. "
            "Try more --steps, or fewer --num-envs."
        )
    return "No episode ever finished. Try a time limit, such as --max-episode-steps 1000."


def _is_constant(values: np.ndarray) -> bool:
    return np.allclose(values, values[:1], rtol=FLOAT64_ERROR, atol=0)


def _may_have_begun_well(run: Facts) -> bool:
    """A policy that came ready-made may be perfect at once, as may one whose start is lost."""
    config, steps = run.config, run.metrics["steps"]
    is_made = hasattr(config.policy, "state_dict") and not isinstance(config.policy, type)
    lacks_start = len(steps) > 1 and steps[0] > steps[1] - steps[0]
    return bool(config.init_from or config.pretrain or is_made or lacks_start)


def _flat_reward(run: Facts) -> str | None:
    reward = float(np.float32(run.lowest_reward))
    if reward != np.float32(run.highest_reward) or _may_have_begun_well(run):
        return None
    returns, lengths = _known(run, "episode_return"), _known(run, "episode_length")
    # The returns count rewards that the range never saw: before rounding, or a callback's changes.
    if len(returns) != len(lengths) or not np.allclose(returns, reward * lengths, FLOAT32_ERROR, 0):
        return None
    # A constant reward does teach where it decides an episode's length, which one mean can't show.
    if reward and (len(lengths) == 1 or not _is_constant(lengths) or (lengths % 1).any()):
        return None
    if run.lowest_reward != run.highest_reward or not _is_constant(returns):
        return (
            f"The rewards differ too little for their size: in float32 all are {score(reward)}, "
            "so there was nothing to learn from. Subtract that from each."
        )
    has_noise = run.config.policy is None and run.config.distribution == "normal"
    can_explore = has_noise and (run.config.noise_correlation or 0) < 0.9
    return (
        f"The reward never varied: it was {score(reward)} at every step, so there was nothing to "
        f"learn from. Check it{', or explore further with --noise-correlation 0.9' * can_explore}."
    )


def _large_kl(run: Facts) -> str | None:
    kl, lr = _known(run, "kl"), run.config.lr
    if not len(kl) or (np.quantile(kl, 0.75) <= LARGE_KL and kl.max() <= RUINOUS_KL):
        return None
    lower = "an lr function that gives a fifth as much" if callable(lr) else f"--lr {lr / 5:.1g}"
    return (
        f"The KL was too large: up to {kl.max():.2g} in an update, where 0.01 is usual. "
        f"Try {lower}{', or --target-kl 0.03' * (run.config.target_kl is None)}."
    )


def _collapsed_entropy(run: Facts) -> str | None:
    """A policy that has solved its task is rightly sure, so the return must not have risen."""
    entropy, layout, config = _known(run, "entropy"), run.env_info.actions, run.config
    if not entropy.any() or _has_improved(_progress(run)):
        return None
    # Only the stock Gaussian's entropy tells how wide it is.
    if layout.num_gaussian and (config.policy is not None or config.distribution != "normal"):
        return None
    uniform = np.log(layout.choices[layout.choices > 0]).sum()
    if run.needs_mask and not layout.num_gaussian:  # fewer choices are ever open
        uniform = min(uniform, entropy[0])
    stds = COLLAPSED_STD * layout.scale[layout.choices == 0]
    floor = COLLAPSED_SHARE * uniform + np.log(stds * math.sqrt(2 * math.pi * math.e)).sum()
    if entropy[-1] >= floor or _may_have_begun_well(run):
        return None
    if callable(config.entropy_coef):
        higher = "an entropy_coef function that stays higher"
    else:
        higher = f"--entropy-coef {max(0.01, 5 * config.entropy_coef):.2g}"
    return (
        f"The entropy collapsed to {entropy[-1]:.2g} with no gain in return: the policy stopped "
        f"exploring. Try {higher}, or a lower {'lr' if callable(config.lr) else '--lr'}."
    )


def _last_quarter(values: np.ndarray) -> np.ndarray:
    return values[-max(1, len(values) // 4) :]


def _has_improved(returns: np.ndarray) -> bool:
    """Whether the last quarter is clearly above the start, and not fallen far from the best."""
    if not len(returns):
        return False
    late = _last_quarter(returns)
    rise = late.mean() - returns[0]
    return bool(rise > max(2 * late.std(), (returns.max() - returns[0]) / 2))


def _useless_values(run: Facts) -> str | None:
    explained, returns = _known(run, "explained_variance"), _progress(run)
    if len(explained) < MIN_UPDATES or np.quantile(explained, 0.8) >= MIN_EXPLAINED:
        return None
    # Once a task is solved, all that is left to explain is noise.
    if _has_improved(returns) or _may_have_begun_well(run):
        return None
    outcomes = _last_quarter(returns) if len(returns) else [run.lowest_reward, run.highest_reward]
    if _is_constant(np.array(outcomes)):
        return None
    return (
        "The value function explains nothing: its explained variance stayed near "
        f"{np.median(explained):.2f}. {_cure_for_values(run.config, bool(run.env_info.agents))}"
    )


def _cure_for_values(config: Config, has_many_agents: bool) -> str:
    if not config.value_coef:
        return "Try --value-coef 0.5."
    if config.policy is not None:
        return "Check the value that your policy's act() returns."
    is_apart = config.separate_critic or config.critic_hidden or config.critic_only
    memory = ", or --recurrent if the observation hides part of the state"
    memory *= not (config.recurrent or has_many_agents)
    return f"Try {'a wider --critic-hidden' if is_apart else '--separate-critic'}{memory}."
