"""The parts of `ActorCritic`, for a policy of your own.

    class Mine(nn.Module):
        def __init__(self, observation_space, action_space):
            super().__init__()
            self.normalizer = ppo.nn.ObservationNormalizer(observation_space)
            self.encoder = ppo.nn.Encoder(observation_space)
            self.trunk = nn.Sequential(nn.Linear(self.encoder.size, 64), nn.SiLU())
            self.actor, self.critic = ppo.nn.ActionHead(64, action_space), ppo.nn.ValueHead(64)

        def act(self, states, actions=None, mask=None, noise=None):
            x = self.trunk(self.encoder(self.normalizer(states)))
            return self.actor(x, actions, mask=mask, noise=noise) | {"v": self.critic(x)}

        def update_normalizers(self, states, returns):
            self.normalizer.update(states)
            self.critic.update(returns)

Statistics change only in a part's `update`, and are in its `state_dict`. PPO calls a policy's
`update_normalizers` after each update, so that the epochs see the policy that collected the data.
"""

from ppo.nn.distributions import ActionDistribution
from ppo.nn.encoders import ElementEncoder, Encoder
from ppo.nn.heads import ActionHead, ElementHead, PairHead, ValueHead
from ppo.nn.inputs import ObservationNormalizer
from ppo.nn.normalizers import Normalizer, ValueNormalizer

__all__ = [
    "ActionDistribution",
    "ActionHead",
    "ElementEncoder",
    "ElementHead",
    "Encoder",
    "Normalizer",
    "ObservationNormalizer",
    "PairHead",
    "ValueHead",
    "ValueNormalizer",
]
