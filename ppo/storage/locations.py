"""Where runs and their checkpoints are."""

import itertools
import os
import re
from pathlib import Path

from ppo.errors import InputError, suggest
from ppo.interfaces import EnvSource, PathLike
from ppo.utils.files import expand_path
from ppo.utils.importing import PLACEHOLDER, game_name, name_of, split_name

CHECKPOINT = "checkpoint"  # the kind of archive
RUNS = Path("checkpoints")
LAST, BEST = "last.safetensors", "best.safetensors"
CONFIG, METRICS, CURVE = "config.toml", "metrics.csv", "curve.png"
LAUNCHES, LOG = "launches.json", "output.log"  # what ran
FIRST_SAVE = ".first-save"  # there until a run's first save is whole
POLICY = "policy.safetensors"  # a policy alone, as it is handed to others
TRACKED = "tracker.json"  # which run of a tracker's this one is
SEEDS = "seeds.json"  # marks a set of seeds
STUDY, TUNED = "study.db", "tuned.toml"  # a tuning study, and what it found


def find_checkpoint(path: PathLike, best: bool = False) -> Path:
    """The file that `path` means. A folder means its last checkpoint, or its best."""
    path = expand_path(path)
    if path.is_dir():
        file = path / (BEST if best else LAST)
        if (path / POLICY).is_file() and not (best or file.exists() or (path / CONFIG).exists()):
            return path / POLICY  # as `ppo card` leaves it
        if not file.is_file():
            raise holds_no(path, file.name)
        return file
    if not path.is_file():
        raise no_such_run(path)
    if best and path.name != BEST:
        raise InputError(f"--best needs a run folder, and {path} is a file.")
    return path


def holds_no(folder: Path, name: str) -> InputError:
    inside = newest_run(folder)
    other = inside if inside != folder else None
    other = other or next(iter(kept_policies(folder) if name == LAST else ()), None)
    return InputError(f"{folder} holds no {name}.{f' Did you mean {other}?' if other else ''}")


def kept_policies(folder: Path) -> list[Path]:
    """The files of a run's policies beside its last: the best, and then the latest first."""
    steps = sorted(folder.glob("step-*.safetensors"), key=lambda f: (len(f.name), f.name))
    return [file for file in (folder / BEST, *reversed(steps)) if file.is_file()]


def no_such_run(path: Path) -> InputError:
    nearby = [str(other) for other in path.parent.glob("*")]
    return InputError(f"there is no run or file {path}.{suggest(str(path), nearby)}")


def newest_run(root: Path = RUNS) -> Path | None:
    """The run under `root` that was saved last."""
    files = [file for depth in range(4) for file in root.glob("*/" * depth + LAST)]
    return max(files, key=lambda file: file.stat().st_mtime).parent if files else None


def set_aside(file: Path) -> Path:
    """Move a file to a name that nothing has, such as metrics.old.csv, and return that."""
    endings = itertools.chain([".old"], (f".old-{k}" for k in itertools.count(2)))
    names = (file.with_suffix(ending + file.suffix) for ending in endings)
    return file.rename(next(name for name in names if not os.path.lexists(name)))


def is_set(folder: Path) -> bool:
    return (folder / SEEDS).is_file()


def with_its_set(run: Path) -> Path:
    """The set of seeds that a run is part of, or else the run."""
    return run.parent if is_set(run.parent) else run


def seed_folder(folder: Path, seed: int) -> Path:
    return folder / f"seed-{seed}"


def seed_folders(folder: Path) -> list[Path]:
    return sorted(folder.glob("seed-*"))


def env_label(env: EnvSource) -> str:
    """A short name for an environment that is also safe as a folder's."""
    name = split_name(name_of(env).removeprefix(PLACEHOLDER).split("<locals>.")[-1])[1]
    name = game_name(env) or name
    return re.sub(r"[^\w.-]+", "-", name).strip("-.")[:80] or "env"
