"""mjlab's tasks are simulators as they are, and only need making.

ppo train --env ppo.envs.mjlab:make
"""

from typing import Any

import torch

from ppo.errors import missing_package


def make(
    num_envs: int = 1024,
    task: str = "Mjlab-Cartpole-Balance",
    device: str | None = None,
    seed: int | None = None,
) -> Any:
    try:
        import mjlab.tasks  # noqa: F401 (which registers them)
        from mjlab.envs import ManagerBasedRlEnv
        from mjlab.tasks.registry import load_env_cfg
    except ModuleNotFoundError as error:
        raise missing_package(__name__, "mjlab") from error

    settings = load_env_cfg(task)
    settings.scene.num_envs, settings.seed = num_envs, seed
    return ManagerBasedRlEnv(settings, device or ("cuda" if torch.cuda.is_available() else "cpu"))
