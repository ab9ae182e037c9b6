"""What a checkpoint and its folder tell of a run, without loading its policy."""

import hashlib
from pathlib import Path

from ppo.config.files import idle_settings, record, shown
from ppo.config.settings import Config, parse_argument, parse_settings
from ppo.errors import InputError
from ppo.interfaces import Settings
from ppo.storage.checkpoint_file import read_checkpoint
from ppo.storage.launches import Launch, read_launches
from ppo.storage.locations import CONFIG, LAST, find_checkpoint, seed_folder
from ppo.storage.settings_file import read_seed_count, read_settings

CUT_SHORT = "failed", "interrupted", "running"


class SavedRun:
    """`settings` are those in the checkpoint, since config.toml may have been edited since."""

    def __init__(self, path: Path) -> None:
        self.file = find_checkpoint(path)
        content = read_checkpoint(self.file)
        training, stored = content.get("training", {}), content.get("config")
        self.config = Config(**parse_settings(stored or {}))
        self.steps: int = training.get("steps", content.get("trained_steps", 0))
        self.launches = read_launches(self.file.parent)
        self.is_own: bool = content["is_own"]
        self.settings: Settings = {}
        if stored:  # a policy that was made by hand has none
            changes = "; ".join(training.get("changes", ())) or None
            self.settings = _bearing(record(self.config)) | {"changes on resuming": changes}
            self.settings["ranks"] = 1 + len(training.get("other_ranks", ()))

    @property
    def closing_returns(self) -> list[float]:
        """Empty unless they are of this very policy."""
        last = self.launches[-1] if self.launches and self.file.name == LAST else Launch()
        return last.eval_returns if last.steps == self.steps else []

    @property
    def status(self) -> str:
        """Where the folder doesn't say, as far as the settings can tell."""
        if self.launches:
            return self.launches[-1].status
        may_stop = self.config.stop_at_return is not None or self.config.patience
        ending = "stopped" if may_stop or self.config.callback else "interrupted"
        return "finished" if self.steps >= self.config.steps else ending

    def what_ran(self) -> list[Settings]:
        """For each launch that this policy learned in: versions, engine and files' digests."""
        ends = [*(one.first_step for one in self.launches[1:]), self.steps]
        pairs = zip(self.launches, ends, strict=False)
        learned = [one for one, end in pairs if one.first_step < min(end, self.steps)]
        return [self._facts(launch) for launch in learned or self.launches[:1]]

    def _facts(self, launch: Launch) -> Settings:
        facts: Settings = {f"version of {name}": number for name, number in launch.versions.items()}
        facts["commit"] = launch.commit and launch.commit[:10] + " (dirty)" * bool(launch.dirty)
        facts |= {f"{name} used": getattr(launch, name) for name in ("engine", "device", "machine")}
        for file, copy in sorted(launch.sources.items()):
            name = f"file {Path(file).name}"
            facts[f"file {file}" if name in facts else name] = _digest(self.file.parent / copy)
        return facts | {"parameters": launch.parameters}


def read_set(folder: Path) -> tuple[list[SavedRun], list[str]]:
    """The seeds that can stand for a set, and a sentence on each of the others."""
    first, runs, left_out = read_settings(folder / CONFIG).get("seed") or 0, {}, {}
    for seed in range(first, first + read_seed_count(folder)):
        try:
            runs[seed] = SavedRun(seed_folder(folder, seed))
        except InputError as error:
            is_saved = (seed_folder(folder, seed) / LAST).exists()
            left_out[seed] = str(error).splitlines()[0] if is_saved else "it has no checkpoint."
    if not runs:
        raise InputError(f"no seed of {folder} has a policy. Seed {first}: {left_out[first]}")
    furthest = max(run.steps for run in runs.values())
    for seed, run in runs.items():
        if run.status in CUT_SHORT and run.steps < furthest:
            left_out[seed] = f"it got to only {run.steps:,} of {furthest:,} steps."
    kept = [run for seed, run in runs.items() if seed not in left_out]
    return kept, [f"seed {seed} is left out: {left_out[seed]}" for seed in sorted(left_out)]


def _bearing(settings: Settings) -> Settings:
    """Those that bear on the run, with each argument by itself, as `env_kwargs.size`."""
    flat: Settings = {}
    idle = idle_settings(settings, None)
    for name, value in shown({k: v for k, v in settings.items() if k not in idle}).items():
        if name.endswith("kwargs"):
            flat |= {f"{name}.{key}": _cell(x) for key, x in parse_argument(name, value).items()}
        else:
            flat[name] = _cell(value)
    return flat


def _cell(value: object) -> object:
    return value if type(value) in (str, int, float) else repr(value)


def _digest(file: Path) -> str:
    try:
        return f"sha256 {hashlib.sha256(file.read_bytes()).hexdigest()[:8]}"
    except OSError:
        return "its copy is gone"
