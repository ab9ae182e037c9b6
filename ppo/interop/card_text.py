"""A model card in Markdown. A user's text stands only in code blocks and quoted strings."""

import json
import re
from typing import NamedTuple

import tomli_w

from ppo.config.files import bearing_on_run
from ppo.inference.evaluation import Evaluation
from ppo.interfaces import State
from ppo.report.progress import score
from ppo.storage.locations import POLICY, env_label
from ppo.storage.trust import named_code

REPLAY = "replay.mp4"  # the name under which the Hub shows it as a preview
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


def card_text(content: State, trial: Trial) -> str:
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
        _block("toml", tomli_w.dumps(bearing_on_run(settings))),
    ]
    return "\n\n".join(parts) + "\n"


def _result(content: State, trial: Trial) -> str:
    result, steps = trial.result, content.get("trained_steps")
    count, actions = len(result.returns), "deterministic" if trial.deterministic else "sampled"
    games = " Against random play it won {0.wins}, drew {0.draws} and lost {0.losses}."
    return (
        f"**Mean return {score(result.mean)}**, with a standard deviation of {score(result.std)}, "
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
