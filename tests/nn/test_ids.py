"""Integers that an encoder looks up reach it as they are."""

from functools import partial

import numpy as np
import pytest
import torch
import toys
from conftest import ROOT, SMALL, box
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from torch import nn

import ppo

pytestmark = pytest.mark.usefixtures("no_curve")
ACTIONS = box(-1, 1, (2,))
IDS = box(0, 29, (4,), np.int64)
LOOKUPS = {
    "cast": lambda table, ids: table(ids.long()),
    "uncast": lambda table, ids: table(ids),
    "indexed": lambda table, ids: table.weight[ids.round().to(torch.int32)],
    "one-hot": lambda table, ids: nn.functional.one_hot(ids.long(), 30).float(),
}


class Embeds(nn.Module):
    def __init__(self, lookup):
        super().__init__()
        self.table, self.lookup = nn.Embedding(30, 2), lookup

    def forward(self, obs):
        self.seen = obs
        return torch.cat([self.lookup(self.table, obs["ids"]).flatten(1), obs["counts"]], dim=1)


def space_with(ids):
    return spaces.Dict(ids=ids, counts=box(100, 900, (2,), np.int32))


@pytest.mark.parametrize(
    ("lookup", "ids"), [*((name, IDS) for name in LOOKUPS), ("cast", box(0, 29, (8, 8), np.uint8))]
)
def test_ids_stay_as_they_are_and_other_integers_are_standardized(lookup, ids):
    space, encoder = space_with(ids), Embeds(LOOKUPS[lookup])
    make, obs = partial(toys.Spaced, space, ACTIONS), batch_space(space, 50).sample()
    ppo.train(make, encoder=encoder, steps=128, pause_at=64, out="run", **SMALL)
    resumed = ppo.train(make, resume="run", encoder=encoder, quiet=True)
    policy = ppo.load("run", encoder=encoder)
    assert np.array_equal(policy.predict(obs), resumed.policy.predict(obs))
    (seen,) = [module.seen for module in policy.modules() if isinstance(module, Embeds)]
    assert np.array_equal(seen["ids"], obs["ids"]) and seen["counts"].abs().max() < 5


def test_ids_among_floats_get_an_error_that_names_the_way_out():
    make = partial(toys.Spaced, space_with(box(0, 29, (4,))), ACTIONS)
    with pytest.raises(ppo.RunError, match="raw_observations"):
        ppo.train(make, encoder=Embeds(LOOKUPS["cast"]), steps=128, **SMALL)


def test_a_released_policy_that_learned_standardized_ids_acts_as_it_did():
    encoder = Embeds(lambda table, ids: table(ids.long().abs()))
    policy = ppo.load(ROOT / "tests/fixtures/standardized-ids-v1.safetensors", encoder=encoder)
    obs = {"ids": np.array([0, 7, 20, 29]), "counts": np.array([200, 800])}
    assert policy.predict(obs) == pytest.approx([-0.9497784, 0.0553285], abs=1e-6)
