"""Save and load policies. `docs/files.md` describes the format."""

from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import Space
from torch import nn

from ppo.config.literals import for_files
from ppo.config.settings import parse_argument
from ppo.errors import InputError, RunError, notice
from ppo.interfaces import PathLike, Settings, State, UserCode
from ppo.nn.actor_critic import ActorCritic
from ppo.nn.custom import make_policy
from ppo.nn.predictor import Predictor
from ppo.nn.provenance import defaults_within, provenance_of, spaces_of
from ppo.nn.threads import seeded
from ppo.redaction import missing_secrets, with_secrets
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.spaces.serial import decode_space, encode_space
from ppo.storage.checkpoint_file import read_checkpoint, write_checkpoint
from ppo.storage.loaders import LOADERS, OWN_CODE
from ppo.storage.locations import find_checkpoint
from ppo.storage.trust import require_trust
from ppo.storage.weights import NOTES, check_shapes, describe_state, load_weights
from ppo.utils.files import expand_path
from ppo.utils.importing import PLACEHOLDER, accepts, import_object, name_of

SPACES = "observation_space", "action_space"


def save(policy: object, path: PathLike) -> None:
    """Write a policy, with its normalizers and spaces, to one safetensors file.

    A module of your own comes from `train` or `load`, or else has `observation_space` and
    `action_space`. A planner or an ensemble from `ppo.world` is written the same way.
    """
    has_spaces = spaces_of(policy) or all(hasattr(policy, name) for name in SPACES)
    if not (
        (isinstance(policy, nn.Module) and has_spaces) or hasattr(policy, "checkpoint_content")
    ):
        raise InputError(
            f"save() takes an ActorCritic, or a module with {' and '.join(SPACES)}, "
            f"and this {type(policy).__name__} is neither."
        )
    path = expand_path(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder: name a file, such as policy.safetensors.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_checkpoint(path, describe_policy(policy))
    except OSError as error:
        raise RunError(f"can't write {path}: {error.strerror}.") from error


def load(
    path: PathLike,
    *,
    best: bool = False,
    encoder: UserCode = None,
    policy: UserCode = None,
    policy_kwargs: Mapping[str, object] | None = None,
    trust: bool = False,
    agent: str | None = None,
) -> Any:
    """The policy in a file, or a run folder's last (or `best`) one, on the CPU.

    A `.zip` is a model of Stable-Baselines3: see `from_sb3`.

    A custom class or encoder is imported only for a run that you trained in that folder. For any
    other file, pass `policy` or `encoder` again, or `trust=True` to import what the file names.
    `policy_kwargs` go over those that it had.
    Of a policy for many agents, `agent` gives that one's alone, in its own spaces.
    """
    path = find_checkpoint(path, best)
    return from_content(read_checkpoint(path), path, encoder, policy, policy_kwargs, trust, agent)


def from_content(
    content: State,
    path: PathLike,
    encoder: UserCode = None,
    policy: UserCode = None,
    policy_kwargs: Mapping[str, object] | None = None,
    trust: bool = False,
    agent: str | None = None,
) -> Any:
    """As `load`, from what was read in `path`."""
    is_own = content["is_own"]
    trust = trust or is_own
    given = {"encoder": encoder, "policy": policy, "policy_kwargs": policy_kwargs, "agent": agent}
    try:
        for key in LOADERS.keys() & content.keys():
            if any(given.values()):
                raise InputError(
                    f"{path} holds a learned model, which takes no policy, encoder or agent."
                )
            model = LOADERS[key](content, trust)
            provenance_of(model).from_file = not is_own
            return model
        kwargs = parse_argument("policy_kwargs", policy_kwargs)
        built = _build(content, encoder, policy, kwargs, trust)
        load_weights(built, content, given=kwargs)
        built.provenance.run_settings, built.provenance.from_file = content["config"], not is_own
    except (InputError, RunError):
        raise
    except Exception as error:
        raise InputError(f"{path} is corrupt: it doesn't describe a policy ({error}).") from None
    if isinstance(predictor := getattr(built, "predictor", None), Predictor):
        predictor.reseed(None)  # it was made under a fixed seed
    if agent is not None:
        from ppo.nn.agents import OneAgent

        one = OneAgent(built, agent)
        return make_policy(one, one.spaces, {})
    return built


def describe_policy(policy: UserCode, tensors: State | None = None) -> State:
    """A checkpoint's content, which later training leaves alone.

    A caller that comes often can keep the policy's `state_dict` and pass it as `tensors`.
    """
    if hasattr(policy, "checkpoint_content"):
        content = policy.checkpoint_content()
        return content | {"config": for_files(content.get("config"))}
    provenance, maker = provenance_of(policy), None
    if type(policy) is not ActorCritic or provenance.maker:
        name = provenance.maker or name_of(type(policy))
        maker = {"name": name, "kwargs": for_files(provenance.maker_kwargs)}
        if provenance.critic_only and not provenance.architecture:
            maker["critic_only"] = sorted(provenance.critic_only, key=repr)
    spaces = spaces_of(policy) or (
        ObservationLayout(policy.observation_space).space,
        ActionLayout(policy.action_space).space,
    )
    return {
        "config": for_files(provenance.run_settings),
        **dict(zip(SPACES, map(encode_space, spaces), strict=True)),
        "architecture": for_files(provenance.architecture),
        "defaults": defaults_within(policy) if maker else {},
        "policy": maker,
        "trained_steps": getattr(policy, "trained_steps", 0),
        "needs_mask": provenance.needs_mask,
        "notes": {name: getattr(provenance, name) for name in NOTES},
        **describe_state(policy, tensors),
    }


def saved_spaces(content: State) -> tuple[Space, Space]:
    return decode_space(content["observation_space"]), decode_space(content["action_space"])


def _build(
    content: State, encoder: UserCode, maker: UserCode, kwargs: Settings, trust: bool
) -> UserCode:
    spaces, architecture = saved_spaces(content), dict(content["architecture"])
    named = content.get("policy") or {"name": None, "kwargs": None}
    # A subclass that was made by hand may well have no other weights than its base class.
    is_subclass = architecture and named["kwargs"] is None
    name = named["name"] and str(named["name"])
    if maker is None and name and is_subclass and (not trust or name.startswith(PLACEHOLDER)):
        notice(f"warning: {name} loads as a plain ActorCritic. For itself, pass policy= or trust.")
    elif maker is None and name:
        require_trust("policy", name, trust)
        maker = name
    if encoder is not None:
        architecture["encoder"] = encoder
    elif architecture.get("encoder") and (maker is None or is_subclass):
        require_trust("encoder", str(architecture["encoder"]), trust)
    if maker is None:
        if not architecture["encoder"] or str(architecture["encoder"]) in OWN_CODE:
            _check_sizes(spaces, architecture, content["weights"])
        return make_policy(ActorCritic, spaces, _over(architecture, kwargs) | {"seed": 0})
    name, maker = name_of(maker), import_object(maker) if isinstance(maker, str) else maker
    if is_subclass:
        kwargs = _over({k: v for k, v in architecture.items() if accepts(maker, k)}, kwargs)
    else:
        kwargs = _saved_kwargs(named["kwargs"], encoder, kwargs, trust)
    with seeded(0):  # loading leaves the caller's random stream alone
        return make_policy(maker, spaces, kwargs, name, content, named.get("critic_only", ()))


def _saved_kwargs(saved: object, encoder: UserCode, given: Settings, trust: bool) -> Settings:
    kwargs = parse_argument("policy_kwargs", saved)
    if encoder is None and ":" in str(kwargs.get("encoder")) and "encoder" not in given:
        require_trust("encoder", str(kwargs["encoder"]), trust)
    kwargs = _over(kwargs, given) | ({} if encoder is None else {"encoder": encoder})
    if lost := [key for key, value in kwargs.items() if PLACEHOLDER in repr(value)]:
        raise InputError(f"the policy's {lost[0]} was an object: pass it again in `policy_kwargs`.")
    return kwargs


def _over(saved: Settings, given: Settings) -> Settings:
    """The policy's arguments, which must have their secrets back."""
    if "encoder_kwargs" in saved:
        saved = saved | {
            "encoder_kwargs": parse_argument("encoder_kwargs", saved["encoder_kwargs"])
        }
    kwargs = saved | with_secrets(saved, given)
    if missing := missing_secrets(kwargs, ""):
        raise InputError(
            f"the policy's {missing[0]} is a secret, and was not saved: give it again in "
            "--policy-kwargs, and there under `encoder_kwargs` if it is an encoder's."
        )
    return kwargs


def _check_sizes(spaces: tuple[Space, Space], architecture: State, weights: State) -> None:
    """Refuse sizes that the file's own weights don't bear out, before anything is allocated."""
    numbers = sum(array.size for array in weights.values())
    actions = ActionLayout(spaces[1])
    padded_choices = int((actions.choices > 0).sum()) * int(actions.choices.max())
    if (
        max(ObservationLayout(spaces[0]).num_features, actions.num_outputs) > numbers
        or padded_choices > max(numbers, 10**6)
        or len(architecture["hidden"]) + len(architecture.get("critic_hidden") or ()) > len(weights)
    ):
        raise ValueError("its sizes are larger than its weights")
    with torch.device("meta"):  # shapes, with no memory behind them
        ours = ActorCritic(*spaces, **architecture, seed=0).state_dict()
    check_shapes(ours, {key: array for key, array in weights.items() if key in ours})
