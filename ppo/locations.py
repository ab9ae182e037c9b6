"""Where runs and their checkpoints are."""

import os
from pathlib import Path

from ppo.errors import InputError, suggest

CHECKPOINT = "checkpoint"  # the kind of archive
RUNS = Path("checkpoints")
LAST, BEST = "last.safetensors", "best.safetensors"
CONFIG, METRICS, CURVE = "config.toml", "metrics.csv", "curve.png"


def find_checkpoint(path: str | os.PathLike[str], best: bool = False) -> Path:
    """The file that `path` means. A folder means its last checkpoint, or its best."""
    path = Path(path).expanduser()
    if path.is_dir():
        file = path / (BEST if best else LAST)
        if file.is_file():
            return file
        inside = newest_run(path)
        hint = f" Did you mean {inside}?" if inside and inside != path else ""
        raise InputError(f"{path} holds no {file.name}.{hint}")
    if not path.is_file():
        raise no_such_run(path)
    if best and path.name != BEST:
        raise InputError(f"--best needs a run folder, and {path} is a file.")
    return path


def no_such_run(path: Path) -> InputError:
    nearby = [str(other) for other in path.parent.glob("*")]
    return InputError(f"there is no run or file {path}.{suggest(str(path), nearby)}")


def newest_run(root: Path = RUNS) -> Path | None:
    """The run under `root` that was saved last."""
    files = [file for depth in range(3) for file in root.glob("*/" * depth + LAST)]
    return max(files, key=lambda file: file.stat().st_mtime).parent if files else None
