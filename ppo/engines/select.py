"""Choose an engine for a policy. numba is imported only if the compiled one is chosen."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import numpy as np
from torch import nn
from torch.optim import Optimizer

from ppo.config.settings import parse_argument
from ppo.engines.autograd import AutogradEngine
from ppo.engines.base import Batch
from ppo.engines.compiled.flat import FlatNetwork
from ppo.engines.compiled.support import unsupported_reason
from ppo.engines.torch_actor import TorchActor
from ppo.errors import InputError, notice
from ppo.interfaces import Engine, Policy
from ppo.networks.actor_critic import ActorCritic
from ppo.networks.threads import torch_threads
from ppo.vector.stepper import EnvInfo

if TYPE_CHECKING:
    from ppo.engines.compiled.actor import CompiledActor

FEW_ROWS = 16


def choose_engine(policy: object, wanted: str) -> tuple[str, str | None]:
    """The engine's name, and why it isn't the compiled one."""
    if (wanted := parse_argument("engine", wanted)) == "torch":
        return "torch", None
    reason = unsupported_reason(policy)
    if reason and wanted == "compiled":
        raise InputError(f"the compiled engine can't run this policy: {reason}. Use --engine auto.")
    return "torch" if reason else "compiled", reason


class EngineChoice:
    """A learner's engine. It follows the policy, whose layers may be frozen or replaced later."""

    engine: Engine[Batch]

    def __init__(self, wanted: str) -> None:
        self.wanted, self.name = wanted, ""
        self.reason: str | None = None
        self._trained: dict[str, nn.Parameter] = {}

    def current(
        self, policy: Policy, make_optimizer: Callable[[list[nn.Parameter]], Optimizer]
    ) -> Engine[Batch]:
        named = policy.named_parameters() if isinstance(policy, nn.Module) else ()
        trained = {name: p for name, p in named if p.requires_grad and p.numel()}
        if not isinstance(policy, nn.Module) or not trained:
            raise InputError("PPO needs a torch.nn.Module with parameters and an act() method.")
        name, self.reason = choose_engine(policy, self.wanted)
        kept = [key for key, p in trained.items() if p is self._trained.get(key)]
        if name == self.name and len(kept) == len(trained) == len(self._trained):
            return self.engine
        if self.name == "compiled" and self.reason:
            notice(f"note: going on with the torch engine, since {self.reason}.")
        state = self.engine.state_dict() if self.name else {}
        if name == "torch":
            self.engine = AutogradEngine(policy, make_optimizer(list(trained.values())))
        else:
            from ppo.engines.compiled.engine import CompiledEngine

            self.engine = CompiledEngine(cast(ActorCritic, policy))
        self.engine.load_state_dict({key: state[key] for key in kept if key in state})
        self.name, self._trained = name, trained
        return self.engine


def acting_threads(policy: object, rows: int) -> contextlib.AbstractContextManager[None]:
    """One thread for a small job. Torch's others spin afterwards, on cores that workers need."""
    is_small = isinstance(policy, ActorCritic) and not policy.provenance.architecture["encoder"]
    return torch_threads(1) if is_small and rows <= FEW_ROWS else contextlib.nullcontext()


def make_actor(
    policy: Policy, engine: str, envs: EnvInfo, memory: np.ndarray | None
) -> "TorchActor | CompiledActor":
    if engine == "torch":
        return TorchActor(policy, envs, memory)
    from ppo.engines.compiled.actor import CompiledActor

    network = FlatNetwork(cast(ActorCritic, policy))
    arrays = network.read(), network.layers, network.columns, network.norms()
    actor = CompiledActor(*arrays, network.policy.observation_layout)
    actor.load()
    return actor
