"""A folder for the Hugging Face Hub: a policy, its replay and its model card."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from ppo.config.files import record, shown
from ppo.config.literals import for_files
from ppo.config.settings import Config, parse_argument
from ppo.errors import InputError, RunError, notice
from ppo.evaluation.playing import first_seed
from ppo.evaluation.saved_env import env_settings, loaded
from ppo.evaluation.scores import Evaluation, evaluate
from ppo.evaluation.screen import NothingToShowError
from ppo.interfaces import Settings, State, UserCode
from ppo.nn.provenance import provenance_of
from ppo.redaction import missing_secrets
from ppo.report.progress import mean_with_margin, score
from ppo.spaces.actions import ActionLayout
from ppo.spaces.serial import decode_space
from ppo.storage.checkpoint import describe_policy
from ppo.storage.checkpoint_file import write_checkpoint
from ppo.storage.locations import POLICY, env_label
from ppo.storage.own_runs import RECIPE
from ppo.storage.trust import named_code
from ppo.utils.files import check_writable
from ppo.utils.importing import split_name

CARD = "README.md"
REPLAY = "replay.mp4"  # the name under which the Hub shows it as a preview
FILES = CARD, POLICY, REPLAY
PATH_SETTINGS = "init_from", "pretrain", "offline"
METADATA = """\
---
library_name: brisk-ppo
pipeline_tag: reinforcement-learning
tags:
- {env}
- deep-reinforcement-learning
- reinforcement-learning
- {tag}
model-index:
- name: {method}
  results:
  - task:
      type: reinforcement-learning
      name: reinforcement-learning
    dataset:
      name: {env}
      type: {env}
    metrics:
    - type: mean_reward
      name: mean_reward
      value: {value}
      verified: false
---"""


class Trial(NamedTuple):
    """How a policy did, and how it was played."""

    result: Evaluation
    seed: int
    deterministic: bool
    is_filmed: bool


def write_card(
    policy: UserCode, out: Path, *, seed: int | None = None, trust: bool = False, **options: Any
) -> tuple[Evaluation, list[str]]:
    """`options` are those of `evaluate`. Returns the score, and the names of the files."""
    if taken := [name for name in FILES if os.path.lexists(out / name)]:
        raise InputError(
            f"{out / taken[0]} exists, and is never overwritten. Choose another --out."
        )
    policy, seed = loaded(policy, trust), first_seed(seed)
    _drop_missing_secrets(policy, parse_argument("env_kwargs", options.get("env_kwargs")))
    making = {k: options.get(k) for k in ("env", "env_kwargs", "wrapper", "max_episode_steps")}
    played = env_settings(policy, trust, **making)._asdict()
    for name in ("with_state", "ignore_unsupported_keys", "max_elements", "max_edges"):
        del played[name]  # which follows from the policy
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
        (draft / CARD).write_text(_card_text(content, trial), encoding="utf-8")
        files = [file for file in FILES if (draft / file).exists()]
        for file in files:
            shutil.move(draft / file, out / file)
    return result, files


def _drop_missing_secrets(policy: UserCode, given: Settings) -> None:
    """Others won't have them either, so the card may be of the environment without them."""
    settings = provenance_of(policy).run_settings or {}
    stored = parse_argument("env_kwargs", settings.get("env_kwargs"))
    if missing := [k for k in stored if k not in given and missing_secrets(stored[k], k)]:
        notice(
            f"warning: the secret in {', '.join(missing)} was not saved, so the card's episodes "
            "are played without that argument. To use it, give it in --env-kwargs."
        )
        kept = {name: value for name, value in stored.items() if name not in missing}
        provenance_of(policy).run_settings = settings | {"env_kwargs": kept}


def _film(policy: UserCode, path: Path, options: Settings) -> bool:
    once: Settings = options | {"episodes": 1}
    try:
        evaluate(policy, video=path, **once)
    except (NothingToShowError, RunError) as error:
        notice(f"warning: the card has no replay: {str(error).splitlines()[-1]}")
    return path.exists()


def _for_others(content: State, played: Settings) -> State:
    """With the environment that it was scored in, and with no folder of this machine's."""
    settings = for_files(record(Config(**played)))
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


def _card_text(content: State, trial: Trial) -> str:
    """In Markdown. A user's text stands only in code blocks and quoted strings."""
    settings, result = content["config"], trial.result
    # An id is kept whole, since the Hub's leaderboards look for it.
    is_id = re.fullmatch(r"[\w./-]+", str(settings["env"]))
    env = settings["env"] if is_id else env_label(settings["env"])
    method = "MPC" if "planner" in content else "PPO"
    value = f"{result.mean:.2f} +/- {result.std:.2f}"
    quoted = {"env": env, "method": method, "tag": method.lower(), "value": value}
    parts = [
        METADATA.format_map({k: json.dumps(v, ensure_ascii=False) for k, v in quoted.items()}),
        f"# {method} on `{env}`",
        _result(content, trial),
        *[f"[Watch an episode]({REPLAY})."] * trial.is_filmed,
        "## Use",
        *_use(content, trial),
        "## Settings",
        _block("toml", tomli_w.dumps(shown(settings, _actions(content)))),
    ]
    return "\n\n".join(parts) + "\n"


def _actions(content: State) -> ActionLayout | None:
    space = content.get("action_space")  # a planner has it in its model
    return space and ActionLayout(decode_space(space))


def _result(content: State, trial: Trial) -> str:
    result, steps = trial.result, content.get("trained_steps")
    count, actions = len(result.returns), "deterministic" if trial.deterministic else "sampled"
    games = " Against random play it won {0.wins}, drew {0.draws} and lost {0.losses}."
    return (
        f"**Mean return {mean_with_margin(result.returns)}** (95% interval), with a standard "
        f"deviation of {score(result.std)}, "
        f"over {count:,} fresh episode{'s' * (count > 1)} with {actions} actions."
        + (games.format(result) if result.wins is not None else "")
        + (f" {result.capped:,} of them had not ended, and were cut." if result.capped else "")
        + (f" The policy has learned from {steps:,} steps." if steps else "")
    )


def _use(content: State, trial: Trial) -> list[str]:
    maker = (content.get("policy") or {}).get("name")
    code = named_code(content["config"] | ({"policy": maker} if maker else {}))
    words = [f"ppo evaluate {POLICY} --episodes {len(trial.result.returns)} --seed {trial.seed}"]
    words += ["--opponent random"] * (trial.result.wins is not None)
    words += ["--stochastic"] * (not trial.deterministic) + ["--trust"] * bool(code)
    agent = ", agent=name" * bool((content.get("notes") or {}).get("agents"))
    parts = [
        "With brisk-ppo, this plays the same episodes:",
        _block("sh", " ".join(words)),
        "In Python, for a raw observation:",
        _block(
            "python",
            f'import ppo\n\npolicy = ppo.load("{POLICY}"{", trust=True" * bool(code)})\n'
            f"action = policy.predict(observation{agent})",
        ),
    ]
    if code:
        parts += [
            "It needs this code, whose files are looked for in the working directory. Trusting the "
            "policy runs that code, so read it first.",
            _block("toml", tomli_w.dumps(code)),
        ]
    return parts


def _block(language: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"
