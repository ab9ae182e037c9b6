"""Whatever a user's code changes in the policy or the optimizer holds, also through a resume."""

import pytest
import torch
import toys
from conftest import SMALL, same_weights
from owncode import Plain
from torch import nn

import ppo
from ppo import Callback, train

pytestmark = pytest.mark.usefixtures("no_curve")
RUN = SMALL | {"steps": 256, "engine": "torch"}


class Holding(ppo.PPO):
    """Trains a module of its own, and has no state_dict for it."""

    def __init__(self, policy, **settings):
        super().__init__(policy, **settings)
        self.head = nn.Linear(1, 1)

    def make_optimizer(self, parameters):
        return torch.optim.SGD([*parameters, *self.head.parameters()], lr=0.1)

    def loss(self, batch, out):
        return super().loss(batch, out) | {"aux": self.head(out["v"][:, None]).square().mean()}


class Annealing(ppo.PPO):
    def make_optimizer(self, parameters):
        self.optimizer = torch.optim.AdamW(parameters, lr=self.lr)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        return self.optimizer

    def update(self, rollout, progress=0.0):
        metrics = super().update(rollout, progress)
        self.scheduler.step()
        self.optimizer.param_groups[0]["weight_decay"] *= 4
        return metrics


class Freezing(Callback):
    def on_update(self, run):
        if run.steps == 64:
            run.policy.trunks[0].layers[0].requires_grad_(False)


class WarmingUp(Callback):
    """Puts back what the run was made with."""

    def on_start(self, run):
        self.clip, run.learner.clip = run.learner.clip, 1e-5
        run.policy.trunks.requires_grad_(False)

    def on_update(self, run):
        if run.steps == 64:
            run.learner.clip = self.clip
            run.policy.trunks.requires_grad_(True)


class Lazy(Plain):
    def __init__(self, observation_space, action_space):
        super().__init__(observation_space, action_space)
        self.body[0] = nn.LazyLinear(16)


class Dropping(Plain):
    def __init__(self, observation_space, action_space):
        super().__init__(observation_space, action_space)
        self.body.append(nn.Dropout(0.5))

    def predict(self, obs):
        self.eval()
        return int(self.actor(self.body(torch.as_tensor(obs))).argmax())


OWN = [("learner", Holding), ("learner", Annealing), ("policy", Lazy)]
OWN += [("callback", Freezing), ("callback", WarmingUp)]


@pytest.mark.parametrize(("setting", "code"), OWN)
def test_it_resumes_bit_for_bit(setting, code):
    whole = train(toys.Match, **RUN, **{setting: code})
    half = train(toys.Match, **RUN, **{setting: code}, pause_at=128)
    resumed = train(toys.Match, resume=half.dir, quiet=True, **{setting: code})
    assert same_weights(whole.policy, resumed.policy)


@pytest.mark.parametrize(
    ("schedule", "shares"), [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25])]
)
def test_a_torch_scheduler_takes_effect_beside_the_runs_schedule(schedule, shares):
    run = train(toys.Match, learner=Annealing, lr=0.008, lr_schedule=schedule, **RUN)
    assert run.metrics["lr"] == pytest.approx([0.008 * 0.5**k * s for k, s in enumerate(shares)])


def test_a_predict_that_switches_to_eval_mode_changes_no_training():
    settings = RUN | {"policy": Dropping, "eval_episodes": 1}
    scored = train(toys.Match, eval_every=64, **settings)
    assert same_weights(scored.policy, train(toys.Match, **settings).policy)
