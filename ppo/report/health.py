"""The metrics that tell a healthy run from a sick one."""

from collections.abc import Iterable

from ppo.report.names import one_line

# In the order in which they are shown, with their names in a line of progress.
VITAL = {
    "eval_return": "evaluation",
    "episode_length": "length",
    "info_is_success": "success",
    "info_success": "success",
    "win_rate_random": "wins vs random",
    "loss_rate_random": "losses vs random",
    "win_rate_pool": "wins vs pool",
    "loss_rate_pool": "losses vs pool",
    "kl": "KL",
    "entropy": "entropy",
    "explained_variance": "explained variance",
    "model_loss": "model loss",
}
UNSHOWN = {"steps", "seconds", "episode_return", "policy_loss", "value_loss", "clip_fraction"}
UNSHOWN |= {"grad_norm", "lr", "model_steps"}
MOST_OWN = 6  # metrics.csv has the rest


def vital_columns(columns: Iterable[str]) -> list[str]:
    """Those to watch beside the return: the stock ones, and then the first of the user's own."""
    columns = [name for name in columns if name not in UNSHOWN]
    own = [name for name in columns if name not in VITAL and not name.startswith("info_")]
    return [name for name in VITAL if name in columns] + own[:MOST_OWN]


def short_label(column: str) -> str:
    return VITAL.get(column) or one_line(column)
