"""Every setting once: its default, its limits and its help text."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from ppo.config import parsing
from ppo.config.parsing import Parser, T, choice, count, name_or_object, or_function, real, truth
from ppo.errors import InputError, suggest
from ppo.interfaces import EnvSource, Schedule, Settings, UserCode
from ppo.redaction import redacted
from ppo.spaces.padded import DEFAULT_LIMITS

RUN, ENVIRONMENT, LEARNING, NETWORK = "run", "environment", "learning", "network"
MODEL, PLANNER, SELF_PLAY = "learned model", "planner", "self-play"


def setting(default: object, parse: Parser[object], group: str, text: str) -> Any:
    """A field of `Config`. One that is None by default can be set to "none" as well."""
    parse = parsing.optional(parse) if default is None else parse
    metadata = {"default": default, "parse": parse, "group": group, "help": text}
    return field(default_factory=lambda: parse(default), metadata=metadata)


@dataclass(frozen=True, repr=False)
class Config(Mapping[str, Any]):
    """The settings of a run. Each is a flag, a key in a TOML file, and a keyword of `train`."""

    env: EnvSource = setting(
        None, parsing.environment, RUN, "an id, module:Id or path/file.py:Class"
    )
    steps: int = setting(100_000, count(0), RUN, "total over all copies: 5000, 50k, 1e6")
    seed: int | None = setting(None, count(0, 2**63 - 1), RUN, "drawn and recorded if not given")
    stop_at_return: float | None = setting(None, real(), RUN, "stop at this mean training return")
    eval_episodes: int = setting(10, count(0), RUN, "fresh episodes that score the final policy")
    eval_every: int | None = setting(None, count(1), RUN, "also score it every so many steps")
    eval_env: EnvSource = setting(
        None, parsing.environment, RUN, "a held-out environment to score in"
    )
    eval_env_kwargs: dict[str, Any] = setting({}, parsing.mapping, RUN, "its arguments, as JSON")
    patience: int | None = setting(None, count(1), RUN, "stop after so many scores with no gain")
    keep_every: int | None = setting(None, count(1), RUN, "keep the policy every so many steps")
    callback: tuple[UserCode, ...] = setting(
        (), parsing.names_or_objects, RUN, "a Callback or a function: file.py:Name; repeatable"
    )
    init_from: str | None = setting(
        None, parsing.path, RUN, "start from this run's or file's policy"
    )
    pretrain: str | None = setting(None, parsing.path, RUN, "first clone the episodes in this file")
    tensorboard: bool = setting(False, truth, RUN, "also write the metrics for TensorBoard")
    track: str | None = setting(None, choice("wandb", "mlflow"), RUN, "report to wandb or mlflow")
    auto_defaults: bool = setting(
        True, truth, RUN, "false keeps the plain defaults of this table; it has no flag"
    )

    num_envs: int = setting(8, count(1, 10**6), ENVIRONMENT, "copies of the environment")
    workers: int | None = setting(
        None, count(0), ENVIRONMENT, "processes, or 0; by default one a core, or more if they wait"
    )
    backend: str = setting(
        "subprocess", choice("subprocess", "native", "envpool"), ENVIRONMENT,
        "subprocess, native (the suite's own vector class) or envpool",
    )  # fmt: skip
    env_kwargs: dict[str, Any] = setting(
        {}, parsing.mapping, ENVIRONMENT, "the environment's arguments, as JSON"
    )
    wrapper: tuple[UserCode, ...] = setting(
        (), parsing.names_or_objects, ENVIRONMENT,
        "file.py:Class, or Gymnasium's, as in 'FrameStackObservation(4)'; repeatable",
    )  # fmt: skip
    max_episode_steps: int | None = setting(
        None, count(1), ENVIRONMENT, "a time limit, in place of the environment's"
    )
    step_timeout: float | None = setting(
        None, real(0, above=True), ENVIRONMENT, "seconds before a step counts as hung"
    )
    max_restarts: int = setting(0, count(0), ENVIRONMENT, "times to rebuild failed environments")
    ignore_unsupported_keys: bool = setting(
        False, truth, ENVIRONMENT, "leave out a Dict observation's Text or OneOf"
    )
    max_elements: int = setting(
        DEFAULT_LIMITS.max_elements, count(0, 10**6), ENVIRONMENT,
        "most elements of a Sequence observation, or nodes of a Graph",
    )  # fmt: skip
    max_edges: int = setting(
        DEFAULT_LIMITS.max_edges, count(1, 10**7), ENVIRONMENT, "most edges of a Graph observation"
    )
    info_keys: tuple[str, ...] = setting(
        (), parsing.keys, ENVIRONMENT, "numbers in the infos to keep for each step, as extras"
    )

    learner: UserCode = setting(None, name_or_object, LEARNING, "a subclass of PPO: file.py:Class")
    learner_kwargs: dict[str, Any] = setting(
        {}, parsing.mapping, LEARNING, "its arguments, as JSON"
    )
    rollout_length: int = setting(256, count(1), LEARNING, "steps of each copy between updates")
    stagger: bool = setting(
        False, truth, LEARNING, "cut long episodes once if they all end together, to spread them"
    )
    minibatch_size: int = setting(128, count(1), LEARNING, "rows in a gradient step")
    epochs: int = setting(10, count(1), LEARNING, "passes over each rollout")
    muon: bool = setting(False, truth, LEARNING, "train weight matrices with Muon, and not Adam")
    lr: Schedule = setting(7e-4, or_function(real(0)), LEARNING, "the learning rate")
    lr_schedule: str = setting(
        "linear", choice("linear", "cosine", "constant", "adaptive"), LEARNING,
 "linear or cosine (to zero), constant, or adaptive (steered by the KL)",
    )  # fmt: skip
    gamma: float = setting(0.995, real(0, 1), LEARNING, "discount")
    gae_lambda: float = setting(0.95, real(0, 1), LEARNING, "GAE's lambda")
    recompute_advantages: bool = setting(
        False, truth, LEARNING, "compute them again for each epoch, with the critic as it is then"
    )
    clip: Schedule = setting(
        0.2, or_function(real(0, above=True)), LEARNING, "clip range of the probability ratio"
    )
    entropy_coef: Schedule = setting(
        0.0, or_function(real(0)), LEARNING, "weight of the entropy bonus"
    )
    novelty_until_reward: float = setting(
        0.0, real(0), LEARNING, "weight of a bonus for rare observations, while rewards are rare"
    )
    noise_correlation: float = setting(
        0.0, parsing.zero_if_unset(real(0, 1)), LEARNING,
        "how much exploration noise lasts to the next step; the update is then biased",
    )  # fmt: skip
    min_std: float | None = setting(
        None, real(1e-4, 100), LEARNING, "least noise, for actions in [-1, 1]"
    )
    free_std: float = setting(
        0.0, real(0, 100), LEARNING,
        "a higher floor that falls to it, until a negative reward or a termination is seen",
    )  # fmt: skip
    free_novelty: float = setting(
        0.0, real(0), LEARNING,
        "weight of the bonus for rare observations while rewards are low; ends as free_std does",
    )  # fmt: skip
    teacher: UserCode = setting(
        None, name_or_object, LEARNING, "a run or file whose policy the student is drawn toward"
    )
    teacher_coef: Schedule = setting(1.0, or_function(real(0)), LEARNING, "weight of that term")
    value_coef: float = setting(0.5, real(0), LEARNING, "weight of the value loss")
    max_grad_norm: float = setting(0.5, real(0, above=True), LEARNING, "gradient clipping")
    target_kl: float | None = setting(
        None, real(0, above=True), LEARNING, "end an update once an epoch's KL passes this"
    )

    policy: UserCode = setting(None, name_or_object, NETWORK, "your own network: file.py:Class")
    policy_kwargs: dict[str, Any] = setting({}, parsing.mapping, NETWORK, "its arguments, as JSON")
    hidden: tuple[int, ...] = setting((64, 64), parsing.sizes, NETWORK, "widths of the layers")
    activation: str = setting(
        "tanh", choice("tanh", "relu", "elu", "silu"), NETWORK, "tanh, relu, elu or silu"
    )
    layer_norm: bool = setting(False, truth, NETWORK, "put a LayerNorm before each activation")
    separate_critic: bool = setting(False, truth, NETWORK, "give the value its own trunk")
    critic_hidden: tuple[int, ...] | None = setting(
        None, parsing.sizes, NETWORK, "give the value its own trunk, of these widths"
    )
    critic_only: tuple[str, ...] = setting(
        (),
        parsing.keys,
        NETWORK,
        "keys of the observation that only the critic sees, or PettingZoo's state",
    )
    raw_observations: bool | tuple[str, ...] = setting(
        (), parsing.truth_or_keys, NETWORK, "don't standardize the observation, or these keys of it"
    )
    distribution: str = setting(
        "normal", choice("normal", "beta", "squashed"), NETWORK,
        "of continuous actions: normal, or for bounded ones beta or squashed",
    )  # fmt: skip
    choose_from: bool | tuple[str, ...] = setting(
        (), parsing.truth_or_ordered_keys, NETWORK,
        "the action is the index of an element of the Sequence or Graph, or of the one at this key",
    )  # fmt: skip
    recurrent: bool = setting(False, truth, NETWORK, "add memory (an LSTM)")
    memory_last: bool = setting(
        False, truth, NETWORK, "put the LSTM after the last hidden layer, and not before it"
    )
    initial_std: float = setting(
        0.6, real(1e-4, 100), NETWORK, "first noise, for actions in [-1, 1]"
    )
    encoder: UserCode = setting(
        None, name_or_object, NETWORK, "your own first layers: file.py:Class"
    )
    encoder_kwargs: dict[str, Any] = setting({}, parsing.mapping, NETWORK, "its arguments, as JSON")
    engine: str = setting(
        "auto", choice("auto", "compiled", "torch"), NETWORK, "auto, compiled or torch"
    )
    compile: str = setting(
        "auto", parsing.auto_on_or_off, NETWORK,
        "on or off: ONNX and torch.compile, or CUDA graphs on a GPU; auto where it repays",
    )  # fmt: skip
    bfloat16: bool = setting(
        False, truth, NETWORK, "train the stock convolutions, or an --encoder, in bfloat16"
    )
    device: str = setting(
        "cpu", parsing.device, NETWORK, "cpu, cuda, or auto for a GPU where it pays"
    )

    self_play: bool = setting(False, truth, SELF_PLAY, "play two sides against past policies too")
    pool_size: int = setting(10, count(1, 1000), SELF_PLAY, "past policies that are kept")
    pool_every: int = setting(50_000, count(1), SELF_PLAY, "steps between two of them")
    eval_games: int = setting(100, count(2), SELF_PLAY, "games behind each win rate")

    model_based: bool = setting(False, truth, MODEL, "learn from rollouts in a learned model")
    offline: str | None = setting(
        None, parsing.path, MODEL, "learn from the episodes in this file alone"
    )
    penalty: float = setting(0.0, real(0), MODEL, "reward taken off for the model's uncertainty")
    horizon: int = setting(20, count(1, 10_000), MODEL, "steps imagined from a real state")
    members: int = setting(5, count(1, 100), MODEL, "networks in the ensemble")
    model_hidden: tuple[int, ...] = setting((64, 64), parsing.sizes, MODEL, "widths of its layers")
    model_updates: int = setting(8, count(1), MODEL, "PPO updates after each real rollout")
    reward: UserCode = setting(
        None, name_or_object, MODEL,
        "file.py:function of (obs, actions), or env for its get_reward; learned if not given",
    )  # fmt: skip

    planner: str | None = setting(
        None, choice("cem", "random"), PLANNER, "cem or random (shooting)"
    )
    candidates: int = setting(64, count(1, 10**6), PLANNER, "action sequences tried in a round")
    iterations: int = setting(2, count(1, 1000), PLANNER, "rounds of the cross-entropy method")
    elites: int = setting(8, count(1), PLANNER, "best sequences that shape the next round")
    smoothing: float = setting(0.1, real(0, 1), PLANNER, "weight kept from the round before")
    warm_start: bool = setting(True, truth, PLANNER, "begin from the last step's plan")

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{k}={v!r}' for k, v in redacted(dict(self)).items())})"

    @property
    def subject(self) -> EnvSource:
        """What a run is named after."""
        return Path(self.offline).stem if self.env is None and self.offline else self.env

    @property
    def runs_own_code(self) -> bool:
        """Whether it has a user's classes, for which it seeds and saves the global generators."""
        return bool(self.policy or self.learner or any(map(is_recorded, self.callback)))

    @property
    def is_scored(self) -> bool:
        """Whether the policy is evaluated while it trains."""
        return bool(self.eval_every or self.self_play)

    @property
    def method(self) -> str | None:
        """How the run uses a learned model: "plan", "model-based", "offline" or not at all."""
        if self.planner and (self.model_based or self.offline):
            raise InputError(
                "--model-based and --offline train a network, and a planner has none: choose one.\n"
                "To plan from recorded episodes, use --pretrain FILE, and --steps 0 for no others."
            )
        uses = {"plan": self.planner, "offline": self.offline, "model-based": self.model_based}
        return next((name for name, is_used in uses.items() if is_used), None)


def is_recorded(callback: UserCode) -> bool:
    """A plain function is no part of a run's settings, unless it is given by name."""
    return isinstance(callback, str) or hasattr(callback, "on_rollout")


def settings_in(*groups: str) -> list[str]:
    return [name for name, about in SETTINGS.items() if about["group"] in groups]


SETTINGS = {item.name: item.metadata for item in fields(Config)}
DEFAULTS = Config()
WORLD_SETTINGS = settings_in(MODEL, PLANNER)
POOL_SETTINGS = settings_in(SELF_PLAY)
# The keywords of `ActorCritic` that a checkpoint needs to make it again.
ARCHITECTURE = (
    *("hidden", "activation", "layer_norm", "separate_critic", "critic_hidden", "critic_only"),
    *("raw_observations", "distribution", "recurrent", "memory_last"),
    *("encoder", "encoder_kwargs", "choose_from"),
)

# Flags of `train` that say what to do with a run, and that no settings file holds.
CALL_OPTIONS = "seeds", "out", "config", "resume", "pause_at", "no_preset", "quiet", "json"
# What other trainers call the same things, for error messages only.
OTHER_NAMES = {
    "learning_rate": "lr",
    "total_timesteps": "steps",
    "timesteps": "steps",
    "n_steps": "rollout_length",
    "batch_size": "minibatch_size",
    "ent_coef": "entropy_coef",
    "vf_coef": "value_coef",
    "clip_range": "clip",
    "net_arch": "hidden",
    "activation_fn": "activation",
    "eval_freq": "eval_every",
    "callbacks": "callback",
    "auto_horizon": "gamma",
    "log_std_init": "initial_std",
    "use_sde": "noise_correlation",
    "environment": "env",
    "env_id": "env",
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_value(name: str, value: object, parse: Parser[T]) -> T:
    try:
        return parse(value)
    except ValueError as error:
        expected, *hint = error.args
        raise InputError(f"{name} must be {expected}, not {value!r:.60}.{''.join(hint)}") from None


def parse_argument(name: str, value: object) -> Any:
    """`value`, checked and converted as the setting `name` is."""
    return parse_value(name, value, SETTINGS[name]["parse"])


def setting_name(key: str) -> str:
    """Keys may have `-` or `_`, in any letter case."""
    return key.strip().lstrip("-").lower().replace("-", "_").replace(" ", "_")


def parse_settings(given: Mapping[str, object]) -> Settings:
    """Check and convert settings."""
    settings: Settings = {}
    for key, value in given.items():
        name = setting_name(key)
        if name in CALL_OPTIONS:
            raise InputError(f"there is no setting {key!r}, only a flag of `train`: {flag(name)}.")
        if name not in SETTINGS:
            raise InputError(
                f"there is no setting {key!r}.{suggest(OTHER_NAMES.get(name, name), SETTINGS)}"
            )
        if name in settings:
            raise InputError(f"{name} is set twice.")
        settings[name] = parse_argument(name, value)
    return settings
