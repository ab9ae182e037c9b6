"""Write reference.md from the docstrings and the settings: python -m docs.make_reference"""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

from ppo.config.settings import SETTINGS

PAGE = Path(__file__).with_name("reference.md")
PACKAGES = "ppo", "ppo.nn", "ppo.episodes", "ppo.world"
OPENING = """\
# Reference

Written from the docstrings by `make docs`. [The API page](api.md) says what is
public. Parts: [settings](#settings), [`ppo`](#ppo), [`ppo.nn`](#pponn),
[`ppo.episodes`](#ppoepisodes) and [`ppo.world`](#ppoworld)."""
# The methods and properties that are for users. A class's others serve the trainer.
MEMBERS = {
    "ActionHead": "forward",
    "ActorCritic": "predict reset act value_loss update_normalizers",
    "Callback": "on_start on_rollout on_evaluation on_update on_end",
    "Comparison": "markdown latex csv",
    "Encoder": "forward",
    "Ensemble": "predict uncertainty save load",
    "EnvSampler": "sample close",
    "Evaluation": "mean std interval infos",
    "MBAgent": "update predict reset",
    "ModelEnv": "reset step",
    "MPCPolicy": "predict get_action act reset calculate_sum_of_rewards",
    "Normalizer": "forward update",
    "ObservationNormalizer": "forward update",
    "parallelEnv": "reset step step_async step_wait action_masks call get_attr set_attr close",
    "PPO": "update advantages loss make_optimizer",
    "ProcessVectorEnv": "reset step step_async step_wait call get_attr set_attr render",
    "ReplayBuffer": "push push_batch push_rollout push_episodes sample all",
    "Rollout": "sequences",
    "Run": "total_steps log stop plot",
    "RunSet": "returns iqm interval plot",
    "SinglePathSimulator": "sample_trajectories close",
    "TrajectoryAccumulator": "add_step finish_trajectory add_rollout",
    "ValueHead": "forward loss update",
}
NOT_CONSTRUCTED = "Batch Callback Comparison Evaluation InputError Rollout Run RunError RunSet"


def reference() -> str:
    parts = [OPENING, "## Settings", *_settings()]
    for package in PACKAGES:
        module = importlib.import_module(package)
        parts.append(f"## {package}")
        for name in sorted(module.__all__, key=str.lower):
            parts += _entry(name, getattr(module, name))
    return "\n\n".join(filter(None, parts)) + "\n"


def _settings() -> Iterator[str]:
    yield "Each is a keyword of `train`, a flag and a key in a settings file. A preset may replace a default."  # noqa: E501
    for group in dict.fromkeys(about["group"] for about in SETTINGS.values()):
        rows = [
            f"| `{name}` | `{about['default']!r}` | {about['help']} |"
            for name, about in SETTINGS.items()
            if about["group"] == group
        ]
        yield "\n".join([f"| {group.capitalize()} | Default | Meaning |", "|---|---|---|", *rows])


def _entry(name: str, thing: type) -> Iterator[str]:
    yield f"### {name}"
    if name not in NOT_CONSTRUCTED.split():
        yield f"`{_call(name, thing)}`"
    yield _text(thing)
    items = []
    for member in MEMBERS.get(name, "").split():
        found = getattr(thing, member)
        call = member if isinstance(found, property) else _call(member, found)
        items.append(f"- `{call}` {' '.join(_text(found).split())}".rstrip())
    yield "\n".join(items)


def _call(name: str, function: type) -> str:
    """Without annotations, whose text differs between versions of Python and NumPy."""
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return name + re.sub(r"<[^<>]*>", "...", str(inspect.Signature(bare)))


def _text(thing: object) -> str:
    """Its own docstring: an inherited one would be a library's."""
    return inspect.cleandoc(thing.__doc__ or "")


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
