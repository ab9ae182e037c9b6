"""A folder for the Hugging Face Hub: a policy, its replay and its model card."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from ppo.config.files import record
from ppo.config.settings import Config
from ppo.errors import InputError, RunError, notice
from ppo.inference.evaluation import Evaluation, evaluate
from ppo.inference.playing import first_seed
from ppo.inference.saved_env import env_settings, loaded
from ppo.inference.screen import NothingToShowError
from ppo.interfaces import Settings, State, UserCode
from ppo.interop.card_text import REPLAY, Trial, card_text
from ppo.networks.provenance import provenance_of
from ppo.storage.checkpoint import describe_policy, write_checkpoint
from ppo.storage.locations import POLICY
from ppo.storage.own_runs import RECIPE
from ppo.utils.files import check_writable
from ppo.utils.importing import split_name

CARD = "README.md"
FILES = CARD, POLICY, REPLAY
PATH_SETTINGS = "init_from", "pretrain", "offline"


def write_card(
    policy: UserCode, out: Path, *, seed: int | None = None, trust: bool = False, **options: Any
) -> tuple[Evaluation, list[str]]:
    """`options` are those of `evaluate`. Returns the score, and the names of the files."""
    if taken := [name for name in FILES if os.path.lexists(out / name)]:
        raise InputError(
            f"{out / taken[0]} exists, and is never overwritten. Choose another --out."
        )
    policy, seed = loaded(policy, trust), first_seed(seed)
    making = {name: options.get(name) for name in ("env", "env_kwargs", "max_episode_steps")}
    played = env_settings(policy, trust, **making)._asdict()
    del played["with_state"]  # which follows from the policy, and is no setting
    if (provenance_of(policy).run_settings or {}).get("self_play"):
        options["opponent"] = "random"  # against itself, its mean return would say nothing
    check_writable(out / CARD)
    result = evaluate(policy, seed=seed, trust=trust, **options)
    content = _for_others(describe_policy(policy), played)
    # The folder gets all of its files or none.
    with tempfile.TemporaryDirectory(prefix=".card-", dir=out) as name:
        draft = Path(name)
        is_filmed = _film(policy, draft / REPLAY, options | {"seed": seed, "trust": trust})
        trial = Trial(result, seed, options.get("deterministic", True), is_filmed)
        write_checkpoint(draft / POLICY, content)
        (draft / CARD).write_text(card_text(content, trial), encoding="utf-8")
        files = [file for file in FILES if (draft / file).exists()]
        for file in files:
            shutil.move(draft / file, out / file)
    return result, files


def _film(policy: UserCode, path: Path, options: Settings) -> bool:
    once: Settings = options | {"episodes": 1}
    try:
        evaluate(policy, video=path, **once)
    except (NothingToShowError, RunError) as error:
        notice(f"warning: the card has no replay: {str(error).splitlines()[-1]}")
    return path.exists()


def _for_others(content: State, played: Settings) -> State:
    """With the environment that it was scored in, and with no folder of this machine's."""
    settings = record(Config(**played))
    settings = (content.get("config") or {}) | {name: settings[name] for name in played}
    settings |= {name: Path(settings[name]).name for name in PATH_SETTINGS if settings.get(name)}
    content = content | {"config": settings}
    return content | {key: _without_folders(content[key]) for key in RECIPE if key in content}


def _without_folders(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_folders(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_without_folders, value))
    place, name = split_name(value) if isinstance(value, str) else ("", "")
    return f"{Path(place).name}:{name}" if place.endswith(".py") else value
