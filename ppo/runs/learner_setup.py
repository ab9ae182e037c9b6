"""Build a run's policy and learner from its settings."""

import inspect

from gymnasium import Space
from torch import nn

from ppo.algorithm.ppo import PPO
from ppo.config.files import record
from ppo.config.settings import ARCHITECTURE, DEFAULTS, Config, flag
from ppo.engines.compiler import repays_compiling, repays_exporting
from ppo.engines.select import make_actor
from ppo.errors import InputError, notice, user_code
from ppo.interfaces import Settings, State, UserCode
from ppo.nn.actor_critic import ActorCritic
from ppo.nn.custom import check_call, make_policy
from ppo.nn.distributions import own_std
from ppo.nn.provenance import check_fit, check_spaces, provenance_of
from ppo.nn.state import freeze, thaw
from ppo.runs.run import Run
from ppo.runs.spec import RunSpec
from ppo.runs.teachers import teacher_of
from ppo.spaces.observations import ObservationLayout
from ppo.storage.checkpoint import saved_spaces
from ppo.storage.weights import load_weights
from ppo.utils.importing import accepts, import_object, name_of
from ppo.utils.process_group import ProcessGroup
from ppo.vector.parallel import parallelEnv

# A run tells its learner the progress, so that needs no total.
PPO_SETTINGS = [
    name for name in inspect.signature(PPO).parameters if name not in ("policy", "steps")
]


def make_learner(spec: RunSpec, envs: parallelEnv, ranks: ProcessGroup) -> PPO:
    config, spaces = spec.config, (envs.observation_space, envs.action_space)
    if saved := spec.resumed or spec.initial:
        check_spaces(saved_spaces(saved), spaces)
    policy = _policy(config, spaces, saved)
    check_fit(policy, *spaces)
    provenance = provenance_of(policy)
    if spec.initial:
        ignores_masks = provenance.ignores_masks
        load_weights(policy, spec.initial)
        provenance.attached, provenance.ignores_masks = {}, ignores_masks
    if config.initial_std != DEFAULTS.initial_std and not spec.resumed:
        if spec.initial:
            notice("warning: initial_std has no effect: the policy of --init-from keeps its noise.")
        elif not envs.stepper.env_info.actions.num_gaussian:
            notice("warning: initial_std has no effect, since no action is continuous.")
    config = spec.settle_noise(own_std(policy, envs.stepper.env_info.actions))
    provenance.run_settings = record(config)
    provenance.agents = envs.stepper.env_info.agents
    move(policy, device := ranks.device(config.device))
    learner = _learner(config, policy, teacher := teacher_of(spec, device))
    # A policy sees what it learned on only through its own wrappers' statistics.
    if not spec.resumed and (
        wrappers := provenance_of(policy if spec.initial else teacher).wrappers
    ):
        envs.tracker.load_wrapper_state(wrappers)
        envs.tracker.freeze_wrappers(False)
    learner.ranks = ranks
    has_sets = bool(envs.stepper.env_info.observations.sets)
    # A checkpoint's choices replace these.
    learner.compiler.is_worth_it = repays_compiling(config, policy, has_sets)
    learner.compiler.is_worth_exporting = repays_exporting(config)
    if config.compile == "on" and learner.engine != "torch":
        notice("warning: compile has no effect, since it is for --engine torch.")
    make_actor(policy, learner.engine, envs.stepper.env_info, None)  # compiles, if need be
    return learner


def share_weights(run: Run) -> None:
    """Give every rank those of the first."""
    if run.ranks.size > 1:
        run.policy.load_state_dict(thaw(run.ranks.share(freeze(run.policy.state_dict()))))


def move(policy: nn.Module, device: str) -> None:
    try:
        policy.to(device)
    except (AssertionError, RuntimeError, TypeError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(
            f"--device {device} is not available: {reason}.\nUse --device cpu."
        ) from None


def _policy(config: Config, spaces: tuple[Space, Space], saved: State | None) -> UserCode:
    maker = _imported(config.policy) if config.policy is not None else ActorCritic
    values = {name: getattr(config, name) for name in (*ARCHITECTURE, "initial_std")}
    shape = {name: value for name, value in values.items() if value != getattr(DEFAULTS, name)}
    if config.policy is None:
        shape = values | {"seed": config.seed}
    elif isinstance(maker, type) and issubclass(maker, ActorCritic):
        shape |= {"seed": config.seed} if accepts(maker, "seed") else {}
    elif shape := {name: value for name, value in shape.items() if name != "critic_only"}:
        raise InputError(
            f"{flag(next(iter(shape)))} shapes the stock network and its subclasses. "
            "Give your own policy its arguments in --policy-kwargs."
        )
    if isinstance(maker, nn.Module) and config.policy_kwargs:
        raise InputError("policy_kwargs can't be applied to a module that is already made.")
    kwargs = _joined(shape, config.policy_kwargs, "policy_kwargs", may_replace="seed")
    unread = ObservationLayout(spaces[0]).named_paths("critic_only", config.critic_only)
    return make_policy(maker, spaces, kwargs, name_of(config.policy or maker), saved, unread)


def _learner(config: Config, policy: UserCode, teacher: UserCode) -> PPO:
    settings = {name: config[name] for name in PPO_SETTINGS} | {"teacher": teacher}
    if teacher is None and config.teacher_coef == DEFAULTS.teacher_coef:
        del (
            settings["teacher"],
            settings["teacher_coef"],
        )  # a subclass may have such keywords itself
    if config.learner is None:
        return PPO(policy, **settings)
    kind = _imported(config.learner)
    if not (isinstance(kind, type) and issubclass(kind, PPO)):
        raise InputError(f"the learner must be a subclass of ppo.PPO, not {kind!r:.60}.")
    if not all(accepts(kind, name) for name in settings):
        raise InputError(
            f"{kind.__name__} must take the run's settings and pass them on:\n"
            "def __init__(self, policy, **settings): super().__init__(policy, **settings)"
        )
    kwargs = _joined(settings, config.learner_kwargs, "learner_kwargs")
    check_call(kind, "learner", policy, **kwargs)
    with user_code(f"making {kind.__name__}"):
        return kind(policy, **kwargs)


def _joined(settings: Settings, kwargs: Settings, name: str, may_replace: str = "") -> Settings:
    if twice := sorted(settings.keys() & kwargs.keys() - {may_replace}):
        raise InputError(f"{twice[0]} is a setting of the run: give it as such, and not in {name}.")
    return settings | kwargs


def _imported(code: UserCode) -> UserCode:
    return import_object(code) if isinstance(code, str) else code
