"""The settings that a run resumes with."""

from pathlib import Path

from ppo.config.files import record
from ppo.config.literals import for_files, loosely
from ppo.config.settings import ARCHITECTURE, Config, flag, parse_argument, parse_settings
from ppo.config.stored import over
from ppo.errors import InputError
from ppo.interfaces import Settings, State
from ppo.runs.spec import RunSpec, check_settings, new_run_spec, require_named_again
from ppo.storage.checkpoint_file import intact_policy, read_checkpoint
from ppo.storage.locations import CONFIG, CURVE, FIRST_SAVE, LAST, kept_policies
from ppo.storage.settings_file import read_settings
from ppo.storage.trust import named_code
from ppo.utils.importing import PLACEHOLDER, short_name

# What a run is. Any other setting may change when it resumes.
MODEL_SHAPE = "model_based", "offline", "members", "model_hidden"
BEGINNING = "seed", "auto_defaults", "initial_std", "init_from", "pretrain"
FIXED = (
    *ARCHITECTURE,
    *MODEL_SHAPE,
    *BEGINNING,
    "env",
    "backend",
    "policy",
    "policy_kwargs",
    "learner",
    "self_play",
)


class RefusedChangeError(InputError):
    """A run can't resume with the settings given."""


def resumed_run_spec(folder: Path, given: Settings) -> RunSpec:
    """The folder's config.toml, which its owner may have edited, and then `given`."""
    written = read_settings(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    if (saved := _read_last(folder)) is None:
        return new_run_spec(over(written, given), use_preset=False)
    stored = parse_settings(saved["config"])
    before = for_files(record(Config(**stored)))
    settings = over(written, given)
    require_named_again(before, settings, named_code(before, for_training=True))
    if callable(settings.get("lr")) and "lr_schedule" not in given:
        settings["lr_schedule"] = "constant"
    if settings.get("device") == "auto":  # which was decided when the run began
        settings["device"] = before["device"]
    config = Config(**stored | settings if written else over(stored, settings))
    after, steps = for_files(record(config)), saved["training"]["steps"]
    changed = [name for name in before if not _is_same(name, before[name], after[name])]
    for name in changed:
        if name in FIXED and not _may_be_same(name, before[name], after[name]):
            raise RefusedChangeError(
                f"{flag(name)} can't change when a run resumes: it is {before[name]}, not "
                f"{after[name]}.\nLeave it out, or start a new run with --init-from {folder}."
            )
    had, has = (list(map(short_name, s["callback"])) for s in (before, after))
    if missing := [name for name in had if had.count(name) > has.count(name)]:
        raise RefusedChangeError(
            f"this run had the callback {missing[0]}: pass it again as `callback`.\n"
            f"To go on without it, start a new run with --init-from {folder}."
        )
    if bool(before["planner"]) != bool(after["planner"]):
        raise RefusedChangeError("a run can't change between planning and PPO when it resumes.")
    if "steps" in changed and config.steps < steps:
        raise RefusedChangeError(f"--steps is the total, and this run has already taken {steps:,}.")
    try:
        check_settings(config)
    except InputError as error:
        raise RefusedChangeError(error) from None
    changes = [f"at step {steps}: {name} {before[name]} -> {after[name]}" for name in changed]
    return RunSpec(dict(config), saved, None, changes, frozenset(changed))


def _read_last(folder: Path) -> State | None:
    """None for a run that was stopped before its first save was whole."""
    was_saved = kept_policies(folder) or (folder / CURVE).exists()
    was_saved = was_saved and not (folder / FIRST_SAVE).exists()
    if not ((folder / LAST).exists() or was_saved):
        return None
    try:
        if not (folder / LAST).exists():
            raise InputError(f"{folder / LAST} is missing, though this run had been saved.")
        saved = read_checkpoint(folder / LAST)
    except InputError as error:
        other, cause = intact_policy(folder), str(error).splitlines()[0]
        start = f"--init-from {other}" if other else f"--config {folder / CONFIG}"
        raise InputError(
            f"{cause}\nNothing was changed. Put a copy of it back, or start a new run with {start}."
        ) from None
    if "training" not in saved:
        raise InputError(f"{folder / LAST} holds a policy alone. Start from it with --init-from.")
    return saved


def _is_same(name: str, before: object, after: object) -> bool:
    if name.endswith("kwargs"):  # which older checkpoints hold with lists for their tuples
        before, after = (loosely(parse_argument(name, one)) for one in (before, after))
    return repr(before) == repr(after)


def _may_be_same(name: str, before: str | None, after: str | None) -> bool:
    """Code may have moved to another file, or be an object that has no name to compare."""
    if name not in ("env", "encoder", "policy", "learner") or before is None or after is None:
        return False
    is_object = before.startswith(PLACEHOLDER) or after.startswith(PLACEHOLDER)
    return (is_object and name in ("env", "encoder")) or short_name(before) == short_name(after)
