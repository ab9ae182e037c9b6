"""mjlab's tasks are simulators as they are, and only need making.

python train.py --env envs/from_mjlab.py:make --critic-only critic
"""

from typing import Any


def make(
    num_envs: int = 1024,
    task: str = "Mjlab-Cartpole-Balance",
    device: str = "cpu",
    seed: int | None = None,
) -> Any:
    import mjlab.tasks  # noqa: F401 (which registers them)
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks.registry import load_env_cfg

    settings = load_env_cfg(task)
    settings.scene.num_envs, settings.seed = num_envs, seed
    return ManagerBasedRlEnv(settings, device)
