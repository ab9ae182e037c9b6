"""Rebuild a model or a planner from a checkpoint's content."""

from ppo.interfaces import State
from ppo.storage.trust import named_code, require_trust
from ppo.world.ensemble import Ensemble, build_ensemble
from ppo.world.planner import MPCPolicy


def build_saved(content: State, trust: bool) -> Ensemble | MPCPolicy:
    model = build_ensemble(content["ensemble"])
    if "planner" not in content:
        return model
    for name, code in named_code({"reward": content["planner"]["reward"]}).items():
        require_trust(name, code, trust)
    policy = MPCPolicy(model, **content["planner"], seed=0)
    policy.provenance.run_settings = content["config"]
    return policy
