"""launches.json: what ran in a run's folder, each time that it was started or resumed."""

import json
from dataclasses import dataclass, field, fields
from pathlib import Path

from ppo.errors import InputError
from ppo.storage.locations import LAUNCHES
from ppo.utils.files import write_atomically

FORMAT_VERSION = 1


@dataclass
class Launch:
    """One that was killed keeps the `status` "running", and the `steps` of its first update."""

    started: str = ""  # in ISO 8601
    command: str = ""
    directory: str = ""
    versions: dict[str, str] = field(default_factory=dict)  # of Python, and by distribution
    commit: str | None = None  # None outside a git repository
    dirty: bool | None = None
    sources: dict[str, str] = field(default_factory=dict)  # a user's file -> its copy in the folder
    engine: str = ""
    device: str = ""
    machine: str = ""
    workers: int = 0
    parameters: int = 0
    first_step: int = 0
    steps: int = 0
    status: str = "running"
    eval_return: float | None = None  # the closing score, which is the mean of `eval_returns`
    eval_returns: list[float] = field(default_factory=list)


def read_launches(folder: Path) -> list[Launch]:
    """The earliest first. A folder from before there was such a file has none."""
    path, known = folder / LAUNCHES, {item.name for item in fields(Launch)}
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise ValueError("it is from a newer release")
        return [Launch(**{k: one[k] for k in known & one.keys()}) for one in content["launches"]]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"can't read {path}: {error}.") from None


def write_launches(folder: Path, launches: list[Launch]) -> None:
    content = {"format_version": FORMAT_VERSION, "launches": list(map(vars, launches))}
    write_atomically(folder / LAUNCHES, f"{json.dumps(content, indent=1)}\n".encode())
