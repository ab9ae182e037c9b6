"""Runs and sets of seeds side by side: their scores, and all that differs between them."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ppo.config.parsing import count, optional
from ppo.config.settings import DEFAULTS, parse_argument, parse_value
from ppo.errors import InputError, RunError
from ppo.interfaces import EnvSource, PathLike, Settings
from ppo.redaction import SECRET
from ppo.report import tables
from ppo.report.estimates import chance_of_beating, iqm_estimate, mean_estimate
from ppo.report.metrics import mean
from ppo.report.progress import say, with_margin
from ppo.report.series import flattened, labels_for, paths_of
from ppo.storage.locations import LAST, METRICS, is_set
from ppo.storage.saved_run import SavedRun, read_set
from ppo.storage.trust import named_code, require_trust
from ppo.utils.files import output_file, write_atomically
from ppo.utils.importing import PLACEHOLDER, short_name
from ppo.utils.seeds import derive_seed

ALL_PAIRS = 5  # of more entries, a table shows only the pairs with the first
MEANINGS = {
    "seeds": "Over seeds, a score is the interquartile mean of their mean returns.",
    "episodes": "Over episodes, a score is one policy's mean return, and says nothing of how "
    "another seed would do. To compare settings, train with --seeds 5.",
}
# Where one of these differs, so does what a return means.
OF_THE_TASK = "env", "env_kwargs", "eval_env", "eval_env_kwargs", "wrapper", "max_episode_steps"


class Entry(NamedTuple):
    """A run or a set. `returns` has one for each of what it is `over`: seeds or episodes."""

    name: str
    score: float
    interval: tuple[float, float]
    over: str
    returns: list[float]
    steps: list[int]  # of each seed


class Pair(NamedTuple):
    """The probability that a seed, or an episode, of `first` beats one of `second`."""

    first: str
    second: str
    probability: float
    interval: tuple[float, float]
    over: str


@dataclass(repr=False)
class Comparison:
    """What `compare` returns. `differences` has, by name, a value for each of the `entries`."""

    entries: list[Entry]
    pairs: list[Pair]
    differences: dict[str, list[object]]
    notes: list[str]

    def __repr__(self) -> str:
        return f"Comparison({', '.join(repr(entry.name) for entry in self.entries)})"

    def __str__(self) -> str:
        return tables.as_text(self._tables(), self.notes)

    def markdown(self) -> str:
        """The tables and notes, as GitHub's Markdown."""
        return tables.as_markdown(self._tables(), self.notes)

    def latex(self) -> str:
        """The same as `tabular`s, which need no package."""
        return tables.as_latex(self._tables(), self.notes)

    def csv(self) -> str:
        """One row for each entry, with unrounded numbers."""
        return tables.as_csv([self._row(k) for k in range(len(self.entries))])

    def _tables(self) -> list[tables.Table]:
        names = [entry.name for entry in self.entries]
        scores = [["Run", "Score (95% interval)", "Over", "Steps"], *map(_cells, self.entries)]
        pairs = [["Pair", "Probability (95% interval)", "Over"]] + [
            [f"{first} beats {second}", f"{chance:.0%} ({low:.0%} to {high:.0%})", over]
            for first, second, chance, (low, high), over in self.pairs
            if len(names) <= ALL_PAIRS or first == names[0]
        ]
        differences = [["What differs", *names]] + [
            [name, *map(_shown, values)] for name, values in self.differences.items()
        ]
        return [table for table in (scores, pairs, differences) if len(table) > 1]

    def _row(self, k: int) -> dict[str, object]:
        entry = self.entries[k]
        row: dict[str, object] = {"run": entry.name, "score": entry.score}
        row |= {"low": entry.interval[0], "high": entry.interval[1], "over": entry.over}
        row |= {"count": len(entry.returns), "trained_steps": min(entry.steps)}
        chances = {
            p.second: (p.probability, *p.interval) for p in self.pairs if p.first == entry.name
        }
        for other in self.entries[1:]:
            headings = (f"beats {other.name}{end}" for end in ("", ": low", ": high"))
            row |= zip(headings, chances.get(other.name, [None] * 3), strict=True)
        return row | {name: values[k] for name, values in self.differences.items()}


FORMATS: dict[str, Callable[[Comparison], str]] = {
    ".md": Comparison.markdown,
    ".tex": Comparison.latex,
    ".csv": Comparison.csv,
    ".txt": str,
}


def compare(
    *runs: Any,
    labels: Sequence[str] | None = None,
    episodes: int | None = None,
    env: EnvSource = None,
    env_kwargs: Mapping[str, object] | None = None,
    trust: bool = False,
    out: PathLike | None = None,
    quiet: bool = False,
) -> Comparison:
    """Print the scores of runs or sets of seeds, which beats which, and all that differs.

    Each is a `Run`, a `RunSet`, a folder or a checkpoint. Scores are the closing ones. With
    `episodes`, `env` or `env_kwargs`, each policy plays anew, as does one that has no such score.
    `out` names a .md, .tex, .csv or .txt file to write.
    """
    episodes = parse_value("episodes", episodes, optional(count(1)))
    kwargs = parse_argument("env_kwargs", env_kwargs) or None
    playing = {"episodes": episodes, "env": env, "env_kwargs": kwargs}
    playing = {name: value for name, value in playing.items() if value is not None}
    path = None if out is None else _checked_path(out)
    groups = [group for source in paths_of(runs, "compare") for group in _groups(source)]
    names = labels_for([group.path for group in groups], labels)
    if len(set(names)) < len(names):
        raise InputError(f"{max(names, key=names.count)} is named twice. Give each its own label.")
    live = {run.dir / LAST: run for run in flattened(runs) if hasattr(run, "policy")}

    def returns_of(run: SavedRun) -> list[float]:
        closing = [] if playing else run.closing_returns
        return closing or _play(run, playing, trust, live.get(run.file))

    entries = [_entry(*pair, returns_of, bool(playing)) for pair in zip(names, groups, strict=True)]
    scored = [entry for entry in entries if entry.returns]
    pairs = list(itertools.starmap(_pair, itertools.combinations(scored, 2)))
    values = _values(groups)
    differences = {name: list(map(_one, each)) for name, each in values.items() if _differs(each)}
    notes = [text for over, text in MEANINGS.items() if any(e.over == over for e in scored)]
    notes += [
        f"Of {name}: {note}" for name, g in zip(names, groups, strict=True) for note in g.notes
    ]
    if older := [n for n, g in zip(names, groups, strict=True) if not g.runs[0].launches]:
        notes.append(f"There is no record of versions and files for {', '.join(older)}.")
    notes += _doubts(values, differences, playing) if len(groups) > 1 else []
    result = Comparison(entries, pairs, differences, notes)
    if not quiet:
        say(str(result).rstrip())
    if path:
        write_atomically(path, FORMATS[path.suffix.lower()](result).encode())
    return result


def _checked_path(out: PathLike) -> Path:
    path = output_file(out, FORMATS)
    if path.name == METRICS and path.exists():
        raise InputError(f"{path} is a run's own, and is never overwritten. Choose another --out.")
    return path


class Group(NamedTuple):
    """The runs behind an entry. Its `notes` grow as it is scored."""

    path: Path
    runs: list[SavedRun]
    notes: list[str]


def _groups(path: Path) -> list[Group]:
    """Runs in one folder count as a set if they differ in their seeds alone."""
    found = []
    for inner in _runs_and_sets(path) or [path]:
        found.append(Group(inner, *read_set(inner) if is_set(inner) else ([SavedRun(inner)], [])))
    runs = [
        group.runs[0] for group in found if group.path.parent == path and not is_set(group.path)
    ]
    are_alike = len({str(run.settings | {"seed": 0}) for run in runs}) == 1
    if are_alike and len({run.config.seed for run in runs}) == len(found) > 1:
        return [Group(path, runs, [])]
    return found


def _runs_and_sets(path: Path, depth: int = 3) -> list[Path]:
    if is_set(path) or (path / LAST).is_file():
        return [path]
    inside = sorted(path.glob("[!.]*/")) if depth else []
    return [found for inner in inside for found in _runs_and_sets(inner, depth - 1)]


def _entry(
    name: str, group: Group, returns_of: Callable[[SavedRun], list[float]], strict: bool
) -> Entry:
    each, steps = [], []
    for run in group.runs:
        who = f"seed {run.config.seed}" if len(group.runs) > 1 else "it"
        try:
            each.append(returns_of(run))
            steps.append(run.steps)
        except (InputError, RunError) as error:
            if strict:
                raise
            reason = " ".join(str(error).splitlines()[-2:])
            group.notes.append(f"{who} has no closing score, and can't play for one: {reason}")
    if early := [
        run for run in group.runs if run.file.name == LAST and run.steps < run.config.steps
    ]:
        who = f"{len(early)} of its seeds" if len(group.runs) > 1 else "it"
        group.notes.append(f"{who} stopped short of {early[0].config.steps:,} steps.")
    over = "seeds" if len(each) > 1 else "episodes"
    returns = list(map(mean, each)) if over == "seeds" else [x for one in each for x in one]
    found = iqm_estimate(returns) if over == "seeds" else mean_estimate(returns)
    return Entry(name, found.value, found.interval, over, returns, steps or [group.runs[0].steps])


def _play(run: SavedRun, playing: Settings, trust: bool, live: Any) -> list[float]:
    """The episodes of its closing evaluation, or more or fewer of that series.

    A `live` run has the objects, such as a notebook's classes, which no file can name.
    """
    from ppo.evaluation.matches import RANDOM_HALF  # which loads torch
    from ppo.evaluation.scores import evaluate

    config = live.config if live else run.config
    options: Settings = {"episodes": config.eval_episodes or DEFAULTS.eval_episodes} | playing
    if config.env is not None and "env" not in playing:
        env = config.env if config.eval_env is None else config.eval_env
        kwargs = config.env_kwargs if short_name(env) == short_name(config.env) else {}
        options["env_kwargs"] = kwargs | config.eval_env_kwargs | playing.get("env_kwargs", {})
        options |= {"env": env, "wrapper": config.wrapper}
        options["max_episode_steps"] = config.max_episode_steps
        for name, code in () if live else named_code(options).items():
            require_trust(name, code, trust or run.is_own)
    if config.self_play:
        options["episodes"] += options["episodes"] % 2
        options["opponent"] = RANDOM_HALF
    seed = derive_seed(config.seed or 0, "evaluation")
    return evaluate(live.policy if live else run.file, seed=seed, trust=trust, **options).returns


def _pair(first: Entry, second: Entry) -> Pair:
    """Against a set, a run counts as one seed."""
    over = "seeds" if "seeds" in (first.over, second.over) else "episodes"
    ours, theirs = (e.returns if e.over == over else [e.score] for e in (first, second))
    return Pair(first.name, second.name, *chance_of_beating(ours, theirs), over)


def _values(groups: list[Group]) -> dict[str, list[list[object]]]:
    """By name, the values that each group has had. None stands for one that it had not set."""
    settings = [[run.settings for run in group.runs] for group in groups]
    launches = [[facts for run in group.runs for facts in run.what_ran()] for group in groups]
    values = {}
    for records in (settings, launches):
        for name in dict.fromkeys(name for each in records for one in each for name in one):
            # By their text, in which NaN equals itself.
            distinct = ({repr(one.get(name)): one.get(name) for one in each} for each in records)
            values[name] = [list(found.values()) for found in distinct]
    if "seed" in values:
        values["seed"] = [[_seeds(found)] for found in values["seed"]]
    places = {name: k for k, name in enumerate(DEFAULTS)}
    return dict(
        sorted(values.items(), key=lambda item: places.get(item[0].split(".")[0], len(places)))
    )


def _seeds(seeds: list[Any]) -> object:
    if len(seeds) == 1:
        return seeds[0]
    is_range = max(seeds) - min(seeds) + 1 == len(seeds)
    return f"{min(seeds)} to {max(seeds)}" if is_range else ", ".join(map(str, sorted(seeds)))


def _differs(each: list[list[object]]) -> bool:
    return len({repr(value) for values in each for value in values}) > 1


def _one(values: list[object]) -> object:
    """They vary among a set's seeds, or from one launch of a run to the next."""
    return values[0] if len(values) == 1 else " / ".join(map(_shown, values)) or "unknown"


def _doubts(
    values: Mapping[str, object], differences: Mapping[str, object], playing: Settings
) -> Iterator[str]:
    """What could make the tables mislead."""
    given = {f"env_kwargs.{key}" for key in playing.get("env_kwargs", ())}
    tasks = [n for n in differences if n.split(".")[0] in OF_THE_TASK and n not in given]
    if tasks and "env" not in playing:
        yield (
            f"The scores may be of different tasks: see {', '.join(tasks)}. With --env or "
            "--env-kwargs, all play in the same."
        )
    if any(name.startswith("file ") for name in differences):
        yield "Each run's folder has copies of the files that differ."
    alike = {name: str(each) for name, each in values.items() if name not in differences}
    signs = PLACEHOLDER, SECRET, "(dirty)"
    if unsure := [name for name, text in alike.items() if any(sign in text for sign in signs)]:
        yield f"Objects, secrets and uncommitted edits may differ unseen: see {', '.join(unsure)}."
    elif not differences:
        yield "Nothing that is recorded differs."


def _cells(entry: Entry) -> list[str]:
    size, ends = len(entry.returns), sorted({min(entry.steps), max(entry.steps)})
    over = f"{size:,} {entry.over[:-1] if size == 1 else entry.over}"
    estimate = with_margin(entry.score, entry.interval[1] - entry.score)
    return [entry.name, estimate, over, " to ".join(f"{steps:,}" for steps in ends)]


def _shown(value: object) -> str:
    return "-" if value is None else str(value)
