"""Runs and sets of seeds side by side: their scores, and all that differs between them."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ppo.config.parsing import count, optional
from ppo.config.settings import DEFAULTS, parse_argument, parse_value
from ppo.errors import InputError, RunError
from ppo.interfaces import EnvSource, PathLike, Settings, UserCode
from ppo.redaction import SECRET
from ppo.report.comparison import Comparison, Entry, Pair, shown
from ppo.report.estimates import chance_of_beating, iqm_estimate, mean_estimate
from ppo.report.metrics import mean
from ppo.report.progress import say
from ppo.report.series import flattened, labels_for, paths_of, run_groups
from ppo.storage.locations import LAST, METRICS, is_set
from ppo.storage.saved_run import SavedRun, read_set
from ppo.storage.trust import named_code, require_trust
from ppo.utils.files import output_file, write_atomically
from ppo.utils.importing import PLACEHOLDER, short_name
from ppo.utils.seeds import derive_seed

FORMATS = {".md": "markdown", ".tex": "latex", ".csv": "csv", ".txt": "__str__"}
MEANINGS = {
    "seeds": "Over seeds, a score is the interquartile mean of their mean returns.",
    "episodes": "Over episodes, a score is one policy's mean return, and says nothing of how "
    "another seed would do. To compare settings, train with --seeds 5.",
}
# Where one of these differs, so does what a return means.
OF_THE_TASK = {"env", "env_kwargs", "eval_env", "eval_env_kwargs", "wrapper", "max_episode_steps"}
OF_THE_TASK |= {"self_play"}  # whose score is against random play


def compare(
    *runs: Any,
    labels: Sequence[str] | None = None,
    episodes: int | None = None,
    env: EnvSource = None,
    env_kwargs: Mapping[str, object] | None = None,
    opponent: UserCode = None,
    trust: bool = False,
    out: PathLike | None = None,
    quiet: bool = False,
) -> Comparison:
    """Print the scores of runs or sets of seeds, which beats which, and all that differs.

    Each is a `Run`, a `RunSet`, a folder or a checkpoint. Scores are the closing ones. With
    `episodes`, `env`, `env_kwargs` or `opponent`, each policy plays anew, as does one that has no
    such score. `out` names a .md, .tex, .csv or .txt file to write.
    """
    episodes = parse_value("episodes", episodes, optional(count(1)))
    kwargs = parse_argument("env_kwargs", env_kwargs) or None
    playing = {"episodes": episodes, "env": env, "env_kwargs": kwargs, "opponent": opponent}
    playing = {name: value for name, value in playing.items() if value is not None}
    path = None if out is None else output_file(out, FORMATS)
    if path and path.name == METRICS and path.exists():
        raise InputError(f"{path} is a run's own, and is never overwritten. Choose another --out.")
    groups, notes = _read(runs, labels)
    live = {run.dir / LAST: run for run in flattened(runs) if hasattr(run, "policy")}

    def returns_of(name: str, run: SavedRun) -> list[float]:
        try:
            closing = [] if playing else run.closing_returns
            return closing or _play(run, playing, trust, live.get(run.file))
        except (InputError, RunError) as error:
            if playing:
                raise
            who = f"seed {run.config.seed}" if len(groups[name]) > 1 else "it"
            reason = " ".join(str(error).splitlines()[-2:])
            notes.append(f"Of {name}: {who} has no closing score, and can't play for one: {reason}")
            return []

    entries = [
        _entry(name, {run: returns_of(name, run) for run in groups[name]}) for name in groups
    ]
    scored = [entry for entry in entries if entry.returns]
    pairs = list(itertools.starmap(_pair, itertools.combinations(scored, 2)))
    values = _values(list(groups.values()))
    differences = {name: list(map(_one, each)) for name, each in values.items() if _differs(each)}
    meanings = [text for over, text in MEANINGS.items() if any(e.over == over for e in scored)]
    notes += _doubts(values, differences, playing) if len(groups) > 1 else []
    result = Comparison(entries, pairs, differences, meanings + notes)
    if not quiet:
        say(str(result).rstrip())
    if path:
        write_atomically(path, getattr(result, FORMATS[path.suffix.lower()])().encode())
    return result


def _read(
    sources: Sequence[Any], labels: Sequence[str] | None
) -> tuple[dict[str, list[SavedRun]], list[str]]:
    """The runs behind each entry, and notes on what they lack."""
    found = [group for path in paths_of(sources, "compare") for group in _groups(path)]
    groups, notes = {}, []
    names = labels_for([path for path, _, _ in found], labels)
    for name, (_, runs, left_out) in zip(names, found, strict=True):
        if name in groups:
            raise InputError(f"{name} is named twice. Give each its own label.")
        groups[name] = runs
        notes += [f"Of {name}: {note}" for note in left_out]
        if early := [r for r in runs if r.file.name == LAST and r.steps < r.config.steps]:
            who = f"{len(early)} of its seeds" if len(runs) > 1 else "it"
            notes.append(f"Of {name}: {who} stopped short of {early[0].config.steps:,} steps.")
    if older := [name for name in groups if not groups[name][0].launches]:
        notes.append(f"There is no record of versions and files for {', '.join(older)}.")
    return groups, notes


def _groups(top: Path) -> Iterator[tuple[Path, list[SavedRun], list[str]]]:
    """Runs that are merely in one folder count as a set if they differ in their seeds alone."""
    for path, inside in (run_groups(top, LAST) or {top: [top]}).items():
        if is_set(path):
            yield path, *read_set(path)
            continue
        runs = list(map(SavedRun, inside))
        are_alike = len({str(run.settings | {"seed": 0}) for run in runs}) == 1
        if are_alike and len({run.config.seed for run in runs}) == len(runs):
            yield path, runs, []
        else:
            yield from ((folder, [run], []) for folder, run in zip(inside, runs, strict=True))


def _entry(name: str, episodes: dict[SavedRun, list[float]]) -> Entry:
    scored = {run: returns for run, returns in episodes.items() if returns}
    if len(scored) > 1:
        over, returns, estimate = "seeds", list(map(mean, scored.values())), iqm_estimate
    else:
        over, returns, estimate = "episodes", next(iter(scored.values()), []), mean_estimate
    found, steps = estimate(returns), [run.steps for run in scored or episodes]
    return Entry(name, found.value, found.interval, over, returns, steps)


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
    if config.self_play and "opponent" not in playing:
        options["episodes"] += options["episodes"] % 2
        options["opponent"] = RANDOM_HALF
    seed = derive_seed(config.seed or 0, "evaluation")
    return evaluate(live.policy if live else run.file, seed=seed, trust=trust, **options).returns


def _pair(first: Entry, second: Entry) -> Pair:
    """Against a set, a run counts as one seed."""
    over = "seeds" if "seeds" in (first.over, second.over) else "episodes"
    ours, theirs = (e.returns if e.over == over else [e.score] for e in (first, second))
    return Pair(first.name, second.name, *chance_of_beating(ours, theirs), over)


def _values(groups: list[list[SavedRun]]) -> dict[str, list[list[object]]]:
    """By name, the values that each group has had. None stands for one that it had not set."""
    settings = [[run.settings for run in group if run.settings] for group in groups]
    launches = [[facts for run in group for facts in run.what_ran()] for group in groups]
    values = {}
    for records in (settings, launches):
        for name in dict.fromkeys(name for each in records for one in each for name in one):
            # By their text, in which NaN equals itself.
            distinct = ({repr(one.get(name)): one.get(name) for one in each} for each in records)
            values[name] = [list(found.values()) for found in distinct]
    if "seed" in values:
        values["seed"] = [found and [_seeds(found)] for found in values["seed"]]
    return values


def _seeds(seeds: list[Any]) -> object:
    if len(seeds) == 1:
        return seeds[0]
    is_range = max(seeds) - min(seeds) + 1 == len(seeds)
    return f"{min(seeds)} to {max(seeds)}" if is_range else ", ".join(map(str, sorted(seeds)))


def _differs(each: list[list[object]]) -> bool:
    return len({repr(value) for values in each for value in values}) > 1


def _one(values: list[object]) -> object:
    """They vary among a set's seeds, or from one launch of a run to the next."""
    return values[0] if len(values) == 1 else " / ".join(map(shown, values)) or "unknown"


def _doubts(
    values: Mapping[str, object], differences: Mapping[str, object], playing: Settings
) -> Iterator[str]:
    """What could make the tables mislead."""
    given = {f"env_kwargs.{key}" for key in playing.get("env_kwargs", ())}
    given |= {"env", "eval_env"} if "env" in playing else set()
    given |= {"self_play"} if "opponent" in playing else set()
    if tasks := [n for n in differences if n.split(".")[0] in OF_THE_TASK and n not in given]:
        yield (
            f"The scores may be of different tasks: see {', '.join(tasks)}. To have all play the "
            "same, give --env or --env-kwargs."
        )
    if any(name.startswith("file ") for name in differences):
        yield "Each run's folder has copies of its files. An edit to one may have changed the task."
    alike = {name: str(each) for name, each in values.items() if name not in differences}
    signs = PLACEHOLDER, SECRET, "(dirty)"
    if unsure := [name for name, text in alike.items() if any(sign in text for sign in signs)]:
        yield f"Objects, secrets and uncommitted edits may differ unseen: see {', '.join(unsure)}."
    elif not differences:
        yield "Nothing that is recorded differs."
