"""Settings of the stock network that go with each other."""

from functools import partial

import numpy as np
import pytest
import torch
import toys
from conftest import box
from gymnasium import spaces

import ppo

pytestmark = pytest.mark.usefixtures("no_curve")
SMALL = {"num_envs": 2, "rollout_length": 8, "minibatch_size": 16, "epochs": 1, "steps": 32}
SMALL |= {"hidden": [8], "seed": 0, "eval_episodes": 0, "quiet": True, "workers": 0}


@pytest.mark.parametrize("engine", ["torch", "compiled"])
def test_the_critic_alone_may_see_an_item_of_a_tuple(engine):
    space = spaces.Tuple([box(-1, 1, (2,)), box(-1, 1, (3,))])
    env = partial(toys.Spaced, space, box(-9, 9, (1,)))
    policy = ppo.load(ppo.train(env, **SMALL, critic_only="0", engine=engine).dir)
    seen = np.float32([[0.1, 0.2, 0.3]])
    outs = [policy.act((np.float32([[x, x]]), seen), torch.zeros(1, 1)) for x in (-1, 1)]
    assert outs[0]["log_pi_a"] == outs[1]["log_pi_a"] and outs[0]["v"] != outs[1]["v"]
    assert policy.predict((None, seen[0])) == pytest.approx(outs[0]["mean"].item())


def test_an_encoder_of_the_users_trains_in_bfloat16():
    types = []

    class Wide(torch.nn.Linear):
        def forward(self, x):
            types.append((features := super().forward(x)).dtype)
            return features

    run = ppo.train("CartPole-v1", **SMALL, encoder=lambda _: Wide(4, 8), bfloat16=True)
    assert types[-1] == torch.bfloat16 and max(np.abs(run.metrics["kl"])) < 1e-4
    run.policy.predict(np.zeros(4))
    assert types[-1] == torch.float32
