"""Case F's network and its discrete twin, as a user would write them: in plain torch alone."""

from gymnasium.spaces import Box, Discrete
from torch import Tensor, distributions, nn, zeros

WIDTH = 64


def trunk(inputs: int) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Linear(inputs, WIDTH), nn.LayerNorm(WIDTH), nn.SiLU()),
        *(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.SiLU()),
    )


class OwnPolicy(nn.Module):
    def __init__(self, observation_space: Box, action_space: Box) -> None:
        super().__init__()
        inputs, outputs = observation_space.shape[0], action_space.shape[0]
        self.actor = trunk(inputs).append(nn.Linear(WIDTH, outputs))
        self.critic = trunk(inputs).append(nn.Linear(WIDTH, 1))
        self.log_std = nn.Parameter(zeros(outputs))

    def act(self, states: Tensor, actions: Tensor | None = None) -> dict[str, Tensor]:
        normal = distributions.Normal(self.actor(states), self.log_std.exp())
        actions = normal.sample() if actions is None else actions
        return {
            "a": actions,
            "log_pi_a": normal.log_prob(actions).sum(1),
            "ent": normal.entropy().sum(1),
            "v": self.critic(states)[:, 0],
        }


class OwnDiscretePolicy(nn.Module):
    def __init__(self, observation_space: Box, action_space: Discrete) -> None:
        super().__init__()
        inputs = observation_space.shape[0]
        self.actor = trunk(inputs).append(nn.Linear(WIDTH, int(action_space.n)))
        self.critic = trunk(inputs).append(nn.Linear(WIDTH, 1))

    def act(self, states: Tensor, actions: Tensor | None = None) -> dict[str, Tensor]:
        choice = distributions.Categorical(logits=self.actor(states))
        actions = choice.sample() if actions is None else actions
        return {
            "a": actions,
            "log_pi_a": choice.log_prob(actions),
            "ent": choice.entropy(),
            "v": self.critic(states)[:, 0],
        }
