"""Save and load policies. `docs/files.md` describes the format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from gymnasium import Space

from ppo.errors import InputError, RunError, notice
from ppo.interfaces import PathLike, State, UserCode
from ppo.networks.actor_critic import ActorCritic
from ppo.networks.batches import to_numpy
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.spaces.serial import decode_space, encode_space
from ppo.storage.archive import read_archive, write_archive
from ppo.storage.loaders import LOADERS
from ppo.storage.locations import CHECKPOINT, find_checkpoint
from ppo.storage.trust import require_trust
from ppo.utils.importing import name_of


def save(policy: object, path: PathLike) -> None:
    """Write a policy, with its normalizers and spaces, to one safetensors file.

    A planner or an ensemble from `ppo.world` is written the same way.
    """
    if not (isinstance(policy, ActorCritic) or hasattr(policy, "checkpoint_content")):
        raise InputError(
            f"save() takes an ActorCritic, not {type(policy).__name__}. "
            "For a module of your own, use torch.save(policy.state_dict(), path)."
        )
    path = Path(path).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a folder: name a file, such as policy.safetensors.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_archive(path, CHECKPOINT, describe_policy(policy))
    except OSError as error:
        raise RunError(f"can't write {path}: {error.strerror}.") from error


def load(
    path: PathLike, *, best: bool = False, encoder: UserCode = None, trust: bool = False
) -> Any:
    """The policy in a file, or a run folder's last (or `best`) one, on the CPU.

    No code is run. A policy with its own encoder needs `encoder` again, or `trust=True` to import
    the one that the file names.
    """
    path = find_checkpoint(path, best)
    content = read_archive(path, CHECKPOINT)
    try:
        for key in LOADERS.keys() & content.keys():
            return LOADERS[key](content, trust)
        return _build_policy(content, encoder, trust)
    except (InputError, RunError):
        raise
    except Exception as error:
        raise InputError(f"{path} is corrupt: it doesn't describe a policy ({error}).") from None


def describe_policy(policy: Any, tensors: Mapping[str, torch.Tensor] | None = None) -> State:
    """A checkpoint's content, which later training leaves alone.

    A caller that comes often can keep the policy's `state_dict` and pass it as `tensors`.
    """
    if not isinstance(policy, ActorCritic):
        return policy.checkpoint_content()
    return {
        "config": policy.provenance.run_settings,
        "observation_space": encode_space(policy.observation_space),
        "action_space": encode_space(policy.action_space),
        "architecture": policy.provenance.architecture,
        "policy": None if type(policy) is ActorCritic else name_of(type(policy)),
        "trained_steps": policy.trained_steps,
        "needs_mask": policy.provenance.needs_mask,
        "weights": describe_weights(tensors or policy.state_dict()),
    }


def describe_weights(tensors: Mapping[str, torch.Tensor]) -> State:
    return {name: to_numpy(value).copy() for name, value in tensors.items()}


def load_weights(policy: ActorCritic, content: State) -> None:
    _check_shapes(policy, content["weights"])
    policy.load_state_dict({k: torch.tensor(v) for k, v in content["weights"].items()})
    policy.trained_steps = int(content["trained_steps"])
    policy.provenance.needs_mask = bool(content["needs_mask"])


def _build_policy(content: State, encoder: UserCode, trust: bool) -> ActorCritic:
    spaces = [decode_space(content[name]) for name in ("observation_space", "action_space")]
    architecture = dict(content["architecture"])
    named = architecture.pop("encoder")
    if encoder is None and named is not None:
        require_trust("encoder", str(named), trust)
        encoder = str(named)
    if encoder is None:
        _check_sizes(spaces, architecture, content["weights"])
    if content.get("policy"):
        notice(f"warning: this policy was a {content['policy']}, and loads as a plain ActorCritic.")
    policy = ActorCritic(*spaces, **architecture, encoder=encoder, seed=0)
    load_weights(policy, content)
    policy.provenance.run_settings, policy.provenance.from_file = content["config"], True
    policy.predictor.reseed(None)
    return policy


def _check_sizes(spaces: list[Space], architecture: State, weights: State) -> None:
    """Refuse sizes that the file's own weights don't bear out, before anything is allocated."""
    numbers = sum(array.size for array in weights.values())
    actions = ActionLayout(spaces[1])
    padded_choices = int((actions.choices > 0).sum()) * int(actions.choices.max())
    if (
        max(ObservationLayout(spaces[0]).num_features, actions.num_outputs) > numbers
        or padded_choices > max(numbers, 10**6)
        or len(architecture["hidden"]) > len(weights)
    ):
        raise ValueError("its sizes are larger than its weights")
    with torch.device("meta"):  # shapes, with no memory behind them
        _check_shapes(ActorCritic(*spaces, **architecture, seed=0), weights)


def _check_shapes(policy: ActorCritic, weights: State) -> None:
    ours = {name: tuple(value.shape) for name, value in policy.state_dict().items()}
    theirs = {name: value.shape for name, value in weights.items()}
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            raise InputError(
                f"the saved weights don't fit the network: {name} is "
                f"{theirs.get(name, 'missing')} in the file and {ours.get(name, 'missing')} here."
            )
