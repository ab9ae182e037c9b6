"""RL Zoo's YAML: an entry for each environment, in Stable-Baselines3's words."""

import ast
import math
import re
from collections.abc import Mapping
from typing import Any

from ppo.config.parsing import Linear, count, mapping, real, truth
from ppo.config.settings import SETTINGS, parse_argument, parse_value
from ppo.errors import InputError, missing_package, notice, suggest
from ppo.interfaces import Settings

RENAMED = {
    "n_timesteps": "steps",
    "n_envs": "num_envs",
    "n_steps": "rollout_length",
    "batch_size": "minibatch_size",
    "n_epochs": "epochs",
    "learning_rate": "lr",
    "clip_range": "clip",
    "ent_coef": "entropy_coef",
    "vf_coef": "value_coef",
    **{name: name for name in ("gamma", "gae_lambda", "max_grad_norm", "target_kl", "env_kwargs")},
}
# What an entry means by leaving a key out. They stand in for a preset's values.
THEIR_DEFAULTS: Settings = {
    **{"num_envs": 1, "rollout_length": 2048, "minibatch_size": 64, "epochs": 10, "lr": 3e-4},
    **{"lr_schedule": "constant", "gamma": 0.99, "gae_lambda": 0.95, "clip": 0.2},
    **{"entropy_coef": 0.0, "value_coef": 0.5, "max_grad_norm": 0.5, "target_kl": None},
    **{"noise_correlation": 0.0, "recompute_advantages": False, "min_std": None},
    **{"novelty_until_reward": 0.0, "free_novelty": 0.0, "free_std": 0.0},
    **{"muon": False, "stagger": False},
}
THEIR_RECURRENT_DEFAULTS: Settings = {"rollout_length": 128, "minibatch_size": 128}
# Keys that ask for nothing when they have these values.
AS_HERE = {"use_sde": False, "sde_sample_freq": -1, "clip_range_vf": None, "ortho_init": True}
AS_HERE |= {"normalize_advantage": True, "normalize_images": True, "squash_output": False}
AS_HERE |= {"share_features_extractor": True, "norm_reward": True, "clip_obs": 10}
AS_HERE |= {"enable_critic_lstm": True, "shared_lstm": False, "n_lstm_layers": 1}
RECURRENT_POLICIES = "MlpLstmPolicy", "CnnLstmPolicy", "MultiInputLstmPolicy"
POLICIES = "MlpPolicy", "CnnPolicy", "MultiInputPolicy", *RECURRENT_POLICIES
LSTM_WIDTH = 256
ACTIVATIONS = "tanh", "relu", "elu", "silu"
ORDERED_DICT = "tag:yaml.org,2002:python/object/apply:collections.OrderedDict"
ATARI_WRAPPER = "stable_baselines3.common.atari_wrappers.AtariWrapper"
# Its arguments, as `ALE/` games have them here. Gymnasium's wrapper takes the first group too.
ATARI_FRAMES = {"noop_max": 30, "frame_skip": 4, "screen_size": 84}
ATARI_RULES = {"terminal_on_life_loss": False, "clip_reward": False, "action_repeat_probability": 0}


def read_yaml(text: str, given: Settings) -> Settings:
    """The settings for `given`'s environment. A file with none of the Zoo's words has our own."""
    table, env = _parse(text), given.get("env")
    if all(isinstance(entry, dict) for entry in table.values()) and not table.keys() & SETTINGS:
        name = _chosen(table, env)
        named = {"env": name} if env is None else {}
        return named | _translate(dict(table[name]), given | named)
    is_zoos = table.keys() & RENAMED.keys() - SETTINGS.keys() or table.get("policy") in POLICIES
    return _translate(table, given) if is_zoos else table


def _parse(text: str) -> Settings:
    try:
        import yaml
    except ImportError:
        raise missing_package("a YAML file", "pyyaml") from None

    class Loader(yaml.SafeLoader):
        """Also reads the config.yml that the Zoo leaves beside a trained model."""

        def ordered_dict(self, node: Any) -> Settings:
            return dict(*self.construct_sequence(node, deep=True))

    Loader.add_constructor(ORDERED_DICT, Loader.ordered_dict)
    try:
        table = yaml.load(text, Loader)
    except (yaml.YAMLError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"this is not plain YAML: {' '.join(str(error).split()):.300}") from None
    if not isinstance(table, dict) or not table:
        raise InputError("it should have `name: value` lines, or an entry for each environment.")
    return {str(key): value for key, value in table.items()}


def _chosen(table: Settings, env: object) -> str:
    # A colon would have an environment's name import something.
    if env is None and len(table) == 1 and re.fullmatch(r"[^:]+-v\d+", only := next(iter(table))):
        return only
    if not isinstance(env, str):
        raise InputError("it has an entry for each environment: name one with --env.")
    name = env.rpartition(":")[2]
    if name in table:
        return name
    if "atari" in table and (name.startswith("ALE/") or "NoFrameskip" in name):
        return "atari"
    versions = [key for key in table if _unversioned(key) == _unversioned(name)]
    if others := [*sorted(versions, reverse=True), *table.keys() & {"default"}]:
        notice(f"note: the file has no entry {name}, so its entry {others[0]} is used.")
        return others[0]
    raise InputError(f"it has no entry for {name}.{suggest(name, table)}")


def _unversioned(name: str) -> str:
    return re.sub(r"-v\d+$", "", name)


def _translate(entry: Settings, given: Settings) -> Settings:
    """Each step takes the keys that it honors out of `entry`."""
    is_recurrent = entry.get("policy") in RECURRENT_POLICIES
    settings = THEIR_DEFAULTS | (THEIR_RECURRENT_DEFAULTS if is_recurrent else {})
    for theirs in RENAMED.keys() & entry.keys():
        settings |= _renamed(theirs, entry.pop(theirs))
    settings |= _wrappers(entry, settings | given)
    if not (given.get("policy") or given.get("init_from")):  # which bring their own network
        settings |= _network(entry)
    unmet = [str(key) for key, value in entry.items() if AS_HERE.get(key, entry) != value]
    if unmet:
        notice(f"warning: these keys of the file are not honored: {', '.join(unmet)}.")
    return settings


def _renamed(theirs: str, value: object) -> Settings:
    name, is_linear = RENAMED[theirs], isinstance(value, str) and value.startswith("lin_")
    if not is_linear or name not in ("lr", "clip", "entropy_coef"):
        return {name: parse_value(theirs, value, SETTINGS[name]["parse"])}
    first = parse_value(theirs, str(value).removeprefix("lin_"), real(0))
    return {"lr": first, "lr_schedule": "linear"} if name == "lr" else {name: Linear(first)}


def _wrappers(entry: Settings, settings: Settings) -> Settings:
    name = str(settings.get("env")).rpartition(":")[2]
    if name.startswith("ALE/"):  # preprocessed and stacked already
        if entry.get("frame_stack") == 4:
            del entry["frame_stack"]
        _leave_unmet(entry, "env_wrapper", _take_atari_wrapper(entry) or {}, ATARI_FRAMES)
        return {}
    if settings.get("wrapper"):
        return {}
    wrappers = []
    if (arguments := _take_atari_wrapper(entry)) is not None:
        # Only these ids show every frame. Any other game would skip frames twice over.
        skip = settings.get("env_kwargs", {}).get("frameskip", 1 if "NoFrameskip" in name else 4)
        usual = ATARI_FRAMES | ({} if skip == 1 else {"frame_skip": 1})
        chosen = {k: parse_value(k, arguments.pop(k, v), count(0)) for k, v in usual.items()}
        wrappers.append(f"AtariPreprocessing({', '.join(f'{k}={v}' for k, v in chosen.items())})")
        _leave_unmet(entry, "env_wrapper", arguments, {})
    if "frame_stack" in entry:
        frames = parse_value("frame_stack", entry.pop("frame_stack"), count(1))
        wrappers.append(f"FrameStackObservation({frames}, padding_type='zero')")
    return {"wrapper": wrappers} if wrappers else {}


def _take_atari_wrapper(entry: Settings) -> Settings | None:
    """The arguments of `AtariWrapper` that need a thought, or None if the entry lacks it."""
    listed = entry.get("env_wrapper")
    wrappers = list(listed) if isinstance(listed, list) else [listed]
    for wrapper in wrappers:
        named = wrapper if isinstance(wrapper, dict) else {str(wrapper): None}
        if ATARI_WRAPPER in named:
            wrappers.remove(wrapper)
            del entry["env_wrapper"]
            entry |= {"env_wrapper": wrappers} if wrappers else {}
            notice(
                "note: unlike in AtariWrapper, rewards aren't clipped and episodes are whole games."
            )
            arguments = parse_value("AtariWrapper", named[ATARI_WRAPPER] or {}, mapping)
            return {k: v for k, v in arguments.items() if ATARI_RULES.get(k, entry) != v}
    return None


def _leave_unmet(entry: Settings, group: str, options: Settings, as_here: Settings) -> None:
    """Put back those that ask for something else, for the warning to name."""
    entry |= {f"{group}.{k}": v for k, v in options.items() if as_here.get(k, entry) != v}


def _network(entry: Settings) -> Settings:
    kind = entry.pop("policy") if entry.get("policy") in POLICIES else None
    normalize = _literal("normalize", entry.pop("normalize", False))
    options = _literal("policy_kwargs", entry.pop("policy_kwargs", None)) or {}
    if not isinstance(options, dict):
        raise InputError(f"policy_kwargs must be a dict, not {options!r:.60}.")
    normalize = dict(normalize) if isinstance(normalize, dict) else {"norm_obs": normalize}
    is_raw = not parse_value("normalize", normalize.pop("norm_obs", True), truth)
    options = dict(options)
    has_convolutions = str(kind).startswith("Cnn")
    network = _layers(options.pop("net_arch", [] if has_convolutions else [64, 64]))
    if kind in RECURRENT_POLICIES:
        network |= _memory(network, options, has_convolutions)
    activation = str(options.get("activation_fn")).rpartition(".")[2].lower()
    if activation in ACTIVATIONS:
        del options["activation_fn"]
        network["activation"] = activation if network["separate_critic"] else "tanh"
    if "log_std_init" in options and not entry.get("use_sde"):  # there it scales other noise
        log_std = parse_value("log_std_init", options.pop("log_std_init"), real(-9, 4))
        network["initial_std"] = math.exp(log_std)
    _leave_unmet(entry, "normalize", normalize, AS_HERE)
    _leave_unmet(entry, "policy_kwargs", options, AS_HERE)
    plain = {"activation": "tanh", "layer_norm": False, "critic_hidden": None, "initial_std": 0.6}
    return plain | network | {"raw_observations": is_raw}


def _memory(network: Settings, options: Settings, has_convolutions: bool) -> Settings:
    """Here the LSTM is as wide as the layer that it follows: the last but one, or the only one."""
    width = parse_value("lstm_hidden_size", options.get("lstm_hidden_size", LSTM_WIDTH), count(1))
    memory: Settings = {"recurrent": True}
    if not (network["hidden"] or has_convolutions):  # it would be as narrow as the observation
        memory |= {"hidden": (width,), "separate_critic": True}
    if (network | memory)["hidden"][-2:][:1] == (width,):
        options.pop("lstm_hidden_size", None)
    return memory


def _layers(net_arch: object) -> Settings:
    if isinstance(net_arch, list) and len(net_arch) == 1 and isinstance(net_arch[0], dict):
        net_arch = net_arch[0]  # as it was written before version 1.8
    sides = net_arch if isinstance(net_arch, Mapping) else {"pi": net_arch, "vf": net_arch}
    try:
        actor, critic = (parse_argument("hidden", sides.get(side, [])) for side in ("pi", "vf"))
    except InputError:
        raise InputError(
            f"net_arch must be widths, or dict(pi=widths, vf=widths), not {net_arch!r:.60}."
        ) from None
    layers = {"hidden": actor, "separate_critic": bool(actor or critic)}
    return layers if actor == critic else layers | {"critic_hidden": critic}


def _literal(key: str, value: object) -> Any:
    """The Zoo evaluates such text as Python. Here a name or a call in it stays text."""
    if not isinstance(value, str):
        return value
    try:
        return _plain(ast.parse(value.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError):
        raise InputError(f"{key} can't be read: {value!r:.80}.") from None


def _plain(node: ast.expr | None) -> object:
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
            return {str(keyword.arg): _plain(keyword.value) for keyword in keywords}
        case ast.Dict(keys=keys, values=values):
            return {str(_plain(k)): _plain(v) for k, v in zip(keys, values, strict=True)}
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return list(map(_plain, items))
        case ast.Constant() | ast.UnaryOp(op=ast.USub(), operand=ast.Constant()):
            return ast.literal_eval(node)
    return node and ast.unparse(node)
