"""Choose an engine for a policy. This is all that the core knows of the compiled one."""

import contextlib
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
from torch import nn

from ppo.config.settings import parse_argument
from ppo.engines.base import Batch
from ppo.engines.compiler import Compiler
from ppo.engines.torch_actor import TorchActor
from ppo.errors import InputError, notice
from ppo.interfaces import Engine, Policy
from ppo.nn.acting import method_name
from ppo.nn.provenance import provenance_of
from ppo.nn.threads import torch_threads
from ppo.utils.overrides import overridden
from ppo.vector.env_info import EnvInfo

# By name, since accelerators lie above the core. Only the second loads numba.
RECOGNIZER, COMPILED = "ppo.accel.numba.recognize", "ppo.accel.numba.engine"
ON_A_GPU = "it is on a GPU"  # the last of the reasons, given only where no other holds
FEW_ROWS = 16
# Below this many weights, torch's threads cost more than they save.
THREADED_WEIGHTS = 200_000


def choose_engine(policy: object, wanted: str, learner: Any = None) -> tuple[str, str | None]:
    """The engine's name, and why it isn't the compiled one. With no `learner`, it only acts."""
    if (wanted := parse_argument("engine", wanted)) == "torch":
        return "torch", None
    if learner is not None and (seam := overridden(learner, ["loss", "make_optimizer"])):
        reason = f"{method_name(learner, seam)} is your own"
    elif getattr(learner, "teaching", None):
        reason = "it has a teacher"
    elif not provenance_of(policy).made_weights:
        reason = "it is a custom policy"
    else:
        reason = import_module(RECOGNIZER).unsupported_reason(policy, learner)
    if reason and wanted == "compiled":
        raise InputError(f"the compiled engine can't run this policy: {reason}. Use --engine auto.")
    return "torch" if reason else "compiled", reason


class EngineChoice:
    """A learner's engine. It follows the policy, whose layers may be frozen or replaced later."""

    def __init__(self, wanted: str) -> None:
        self.wanted, self.name = wanted, ""
        self.reason: str | None = None
        self.engine: Engine[Batch] | None = None
        self._made_for: tuple[object, ...] = ()
        self._trained: dict[str, nn.Parameter] = {}

    def choose(self, learner: Any) -> None:
        was_compiled = self.name == "compiled"
        self.name, self.reason = choose_engine(learner.policy, self.wanted, learner)
        if was_compiled and self.reason:
            notice(f"note: going on with the torch engine, since {self.reason}.")

    @property
    def is_recognized(self) -> bool:
        """Whether the policy is known to be the stock network, as it was made."""
        return self.name == "compiled" or self.reason == ON_A_GPU

    def renew(self) -> None:
        """Have `current` make the engine again, with the state that it has."""
        self._made_for = ()

    def current(
        self,
        policy: nn.Module,
        muon: bool,
        make_autograd: Callable[[list[nn.Parameter]], Engine[Batch]],
    ) -> Engine[Batch]:
        """The chosen engine, made anew if the optimizer or the weights to train have changed."""
        trained = {k: p for k, p in policy.named_parameters() if p.requires_grad and p.numel()}
        if not trained:
            raise InputError("the policy has no parameters to train.")
        replaced = {key for key, p in self._trained.items() if p is not trained.get(key)}
        is_same = (self.name, muon) == self._made_for and len(trained) == len(self._trained)
        if self.engine and is_same and not replaced:
            return self.engine
        state = self.engine.state_dict() if self.engine else {}
        if self.name == "torch":
            self.engine = make_autograd(list(trained.values()))
        else:
            self.engine = import_module(COMPILED).CompiledEngine(policy, muon)
        self.engine.load_state_dict({k: v for k, v in state.items() if k not in replaced})
        self._made_for, self._trained = (self.name, muon), trained
        return self.engine


def useful_threads(policy: object, cores: int) -> int:
    parameters = policy.parameters() if isinstance(policy, nn.Module) else ()
    return 1 if sum(p.numel() for p in parameters if p.is_cpu) < THREADED_WEIGHTS else cores


def acting_threads(policy: object, rows: int) -> contextlib.AbstractContextManager[None]:
    """One thread for a small job. Torch's others spin afterwards, on cores that workers need."""
    is_small = provenance_of(policy).architecture.get("encoder", "unknown") is None
    return torch_threads(1) if is_small and rows <= FEW_ROWS else contextlib.nullcontext()


def make_actor(
    policy: Policy,
    engine: str,
    envs: EnvInfo,
    memory: np.ndarray | None,
    compiler: Compiler | None = None,
) -> Any:
    if engine == "torch":
        return TorchActor(policy, envs, memory, compiler or Compiler("off"))
    return import_module(COMPILED).make_actor(policy)
