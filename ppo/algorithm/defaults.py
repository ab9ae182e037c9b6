"""The defaults that `train` has, for a learner that was made by hand."""

from dataclasses import dataclass

from torch import nn

from ppo.algorithm.rollout import Rollout
from ppo.config.resolve import Task, learned_for, resolve
from ppo.config.settings import LEARNING, Config, settings_in
from ppo.interfaces import Settings, UserCode
from ppo.nn.distributions import own_std
from ppo.nn.provenance import provenance_of, spaces_of
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout


@dataclass
class OpenDefaults:
    """A user's module doesn't tell its spaces, so the defaults that follow them await a rollout."""

    chosen: Settings | None = None

    def settle(self, learner: UserCode, rollout: Rollout) -> None:
        if self.chosen is None or rollout.source is None:
            return
        info, plain = rollout.source.env_info, Config(**self.chosen)
        names = vars(learner).keys() & settings_in(LEARNING) - self.chosen.keys()
        changed = {k: vars(learner)[k] for k in names if vars(learner)[k] != plain[k]}
        config = _resolved(self.chosen | changed, learner.policy, info.observations, info.actions)
        for name in names:
            setattr(learner, name, config[name])
        self.chosen = None


def learner_config(chosen: Settings, policy: nn.Module) -> tuple[Config, OpenDefaults]:
    """As for a run with this policy, or for one that starts from it."""
    provenance = provenance_of(policy)
    chosen = learned_for(provenance.run_settings or {}) | chosen
    made = provenance.network_settings or {"policy": type(policy)}
    made = made | {"init_from": "the policy" if getattr(policy, "trained_steps", 0) else None}
    if not (spaces := provenance.spaces or spaces_of(chosen["teacher"])):
        return Config(**chosen), OpenDefaults(made | chosen)
    layouts = ObservationLayout(spaces[0]), ActionLayout(spaces[1])
    return _resolved(made | chosen, policy, *layouts), OpenDefaults()


def _resolved(
    chosen: Settings, policy: nn.Module, observations: ObservationLayout, actions: ActionLayout
) -> Config:
    return resolve(chosen, Task(observations, actions, own_std=own_std(policy, actions)))
