"""Choose an engine for a policy. numba is imported only if the compiled one is chosen."""

import contextlib
from typing import Any

import numpy as np

from ppo.config.settings import parse_argument
from ppo.engines.autograd import AutogradEngine
from ppo.engines.base import Engine
from ppo.engines.compiled.flat import FlatNetwork, unsupported_reason
from ppo.engines.torch_actor import TorchActor
from ppo.errors import InputError
from ppo.networks.actor_critic import ActorCritic
from ppo.networks.threads import torch_threads
from ppo.vector.stepper import EnvInfo

FEW_ROWS = 16


def choose_engine(policy: Any, wanted: str) -> str:
    """Returns "compiled" or "torch"."""
    wanted = parse_argument("engine", wanted)
    if wanted == "torch":
        return wanted
    reason = unsupported_reason(policy)
    if reason and wanted == "compiled":
        raise InputError(f"the compiled engine can't run this policy: {reason}. Use --engine auto.")
    return "torch" if reason else "compiled"


def make_engine(policy: Any, engine: str) -> Engine:
    if engine == "torch":
        return AutogradEngine(policy)
    from ppo.engines.compiled.engine import CompiledEngine

    return CompiledEngine(policy)


def acting_threads(policy: Any, rows: int) -> contextlib.AbstractContextManager[None]:
    """One thread for a small job. Torch's others spin afterwards, on cores that workers need."""
    is_small = isinstance(policy, ActorCritic) and not policy.provenance.architecture["encoder"]
    return torch_threads(1) if is_small and rows <= FEW_ROWS else contextlib.nullcontext()


def make_actor(policy: Any, engine: str, envs: EnvInfo, memory: np.ndarray | None) -> Any:
    if engine == "torch":
        return TorchActor(policy, envs, memory)
    from ppo.engines.compiled.actor import CompiledActor

    network = FlatNetwork(policy)
    arrays = network.read(), network.layers, network.columns, network.norms()
    actor = CompiledActor(*arrays, policy.observation_layout)
    actor.load()
    return actor
