"""The settings that tuning tries."""

from optuna import Trial

from ppo.config.settings import Config
from ppo.interfaces import Numbers

CHOICES: dict[str, tuple[float, ...]] = {
    "rollout_length": (64, 128, 256, 512, 1024),
    "minibatch_size": (64, 128, 256, 512),
    "epochs": (4, 10, 20),
    "entropy_coef": (0.0, 0.001, 0.01, 0.03),
}
# Discounts matter by their distance from 1, so that distance is searched on a log scale.
LOG_RANGES = {"lr": (5e-5, 3e-3), "1 - gamma": (1e-4, 0.05), "1 - gae_lambda": (0.01, 0.2)}
SEARCHED = {label.removeprefix("1 - ") for label in (*CHOICES, *LOG_RANGES)}
MIN_UPDATES = 8  # or a trial would show nothing


def propose(trial: Trial, base: Config, fixed: set[str]) -> Numbers:
    """Values for the searched settings, but for those that the user has fixed."""
    values = {
        name: trial.suggest_categorical(name, options)
        for name, options in CHOICES.items()
        if name not in fixed
    }
    if "rollout_length" in values:
        longest = max(1, base.steps // (MIN_UPDATES * base.num_envs))
        values["rollout_length"] = min(values["rollout_length"], longest)
    for label, (low, high) in LOG_RANGES.items():
        name = label.removeprefix("1 - ")
        if name not in fixed:
            value = float(f"{trial.suggest_float(label, low, high, log=True):.2g}")
            values[name] = value if name == label else round(1 - value, 6)
    return values
