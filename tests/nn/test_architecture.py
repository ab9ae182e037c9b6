"""The settings that shape an `ActorCritic`."""

import functools
import json

import numpy as np
import pytest
import torch
import toys
from conftest import SMALL, box, same_weights
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from torch import nn

import ppo
from ppo import ActorCritic, InputError
from ppo.cli import train as train_command
from ppo.utils.nested import walk

VECTOR, ACTIONS = box(-1, 1, (3,)), box(-2, 2, (2,))
SPACE = spaces.Dict(
    map=box(0, 255, (9, 10, 3), np.uint8),
    level=spaces.Discrete(3, start=4),
    arm=spaces.Dict(force=box(100, 900, (2,)), angle=VECTOR),
    camera=box(0, 255, (8, 8), np.uint8),
)
SECRETS = ["map", "level", "arm.force"]


class Everything(nn.Module):
    """Reads each key that it is given."""

    def __init__(self, space, width=4, squash=torch.tanh):
        super().__init__()
        size = sum(int(np.prod(leaf.shape)) for _, leaf in walk(space))
        self.layer, self.squash = nn.Linear(size, width), squash

    def forward(self, obs):
        self.seen = obs
        parts = [x.reshape(x.shape[0], -1).float() for _, x in walk(obs)]
        return self.squash(self.layer(torch.cat(parts, dim=1)))


class Privileged(toys.Slide):
    observation_space = spaces.Dict(place=toys.Slide.observation_space, time=box(0, 99, (1,)))

    def reset(self, **options):
        return self.seen(super().reset(**options)[0]), {}

    def step(self, action):
        place, *rest = super().step(action)
        return self.seen(place), *rest

    def seen(self, place):
        return {"place": place, "time": np.float32([9 * self.t])}


def sample(seed, rows=6):
    batches = batch_space(SPACE, rows)
    batches.seed(seed)
    return batches.sample()


@pytest.mark.parametrize(
    ("name", "module"), [("tanh", nn.Tanh), ("relu", nn.ReLU), ("elu", nn.ELU), ("silu", nn.SiLU)]
)
def test_the_layers_are_those_asked_for(name, module):
    policy = ActorCritic(
        VECTOR, ACTIONS, hidden=5, critic_hidden=(7, 6), activation=name, layer_norm=True
    )
    policy.critic.weight.data.normal_()
    (only,), (first, second) = (trunk.layers for trunk in policy.trunks)
    actor = nn.Sequential(only, nn.LayerNorm(5), module(), policy.actor)
    critic = nn.Sequential(first, nn.LayerNorm(7), module(), second, nn.LayerNorm(6), module())
    outputs, values, _ = policy(x := torch.randn(9, 3))
    assert outputs.equal(actor(x)) and values.equal(policy.critic(critic(x))[:, 0])


@pytest.mark.parametrize("raw", [True, ["arm.force", "map"], "arm, map"])
def test_raw_keys_reach_an_encoder_as_they_are(raw):
    policy, states = (
        ActorCritic(SPACE, ACTIONS, raw_observations=raw, encoder=Everything),
        sample(0),
    )
    policy.update_normalizers(states, np.zeros(6))
    policy(states)
    seen = policy.trunks[0].encoder.module.seen
    assert np.array_equal(seen["arm"]["force"], states["arm"]["force"])
    assert np.array_equal(seen["map"], states["map"]) and seen["map"].is_floating_point()
    assert np.array_equal(seen["camera"], states["camera"]) == (raw is True)
    stock = ActorCritic(SPACE, ACTIONS, raw_observations=raw)
    stock.update_normalizers(states, np.zeros(6))
    assert torch.allclose(stock.inputs(states)["map"], seen["map"] / 255)


@pytest.mark.parametrize("network", [{}, {"raw_observations": ["arm"]}, {"critic_only": ["map"]}])
def test_an_encoder_of_categories_is_built_without_memory_as_loading_does(network):
    with torch.device("meta"):
        empty = ActorCritic(SPACE, ACTIONS, encoder=Everything, **network)
    real = ActorCritic(SPACE, ACTIONS, encoder=Everything, **network)
    assert [p.shape for p in empty.parameters()] == [p.shape for p in real.parameters()]


@pytest.mark.parametrize(
    "network",
    [{}, {"recurrent": True, "critic_hidden": 9}, {"encoder": Everything}, {"hidden": ()}],
)
def test_only_the_critic_depends_on_its_keys(network):
    policy = ActorCritic(SPACE, ACTIONS, critic_only=SECRETS, seed=0, **network)
    policy.critic.weight.data.normal_()
    policy.update_normalizers(sample(9), np.zeros(6))
    memories = None, None
    for step in range(3):
        states, other = sample(step), sample(step + 5)
        other["camera"], other["arm"]["angle"] = states["camera"], states["arm"]["angle"]
        outputs, values, memories = zip(*map(policy, (states, other), memories), strict=True)
        assert outputs[0].equal(outputs[1]) and (values[0] != values[1]).all()
        needed = {"camera": states["camera"], "arm": {"angle": states["arm"]["angle"]}}
        actions = policy.predict(states if step == 1 else needed)
        assert np.allclose(actions, 2 * outputs[0].detach()) and actions.std(0).all()


@pytest.mark.parametrize(
    ("space", "settings", "message"),
    [
        (SPACE, {"critic_only": "levl"}, "Did you mean level"),
        (SPACE, {"raw_observations": "force"}, "raw_observations .* Did you mean arm.force"),
        (SPACE, {"critic_only": list(SPACE)}, "leave the actor one"),
        (VECTOR, {"critic_only": "a"}, "has no keys"),
        (VECTOR, {"activation": "rellu"}, "activation must be"),
        (VECTOR, {"layer_norm": True, "hidden": ()}, "there are none"),
        (VECTOR, {"encoder_kwargs": {"width": 3}}, "arguments of an encoder"),
        (VECTOR, {"encoder_kwargs": {"width": 3}, "encoder": nn.Flatten()}, "already made"),
        (VECTOR, {"encoder_kwargs": {"widht": 3}, "encoder": Everything}, "Did you mean width"),
    ],
)
def test_mistakes_are_named(space, settings, message):
    with pytest.raises(InputError, match=message):
        ActorCritic(space, ACTIONS, **settings)


def test_an_encoder_whose_arguments_are_all_given_gets_no_space():
    kwargs = {"in_features": 3, "out_features": 5, "device": None}
    policy = ActorCritic(VECTOR, ACTIONS, encoder=nn.Linear, encoder_kwargs=kwargs, seed=0)
    again = ActorCritic(
        VECTOR, ACTIONS, **json.loads(json.dumps(policy.provenance.architecture)), seed=0
    )
    assert policy.trunks[0].encoder.size == 5 and same_weights(policy, again)


def test_an_argument_that_a_file_cannot_hold_is_asked_for_again():
    kwargs = {"width": 7, "squash": torch.sin}
    policy = ActorCritic(VECTOR, ACTIONS, encoder=Everything, encoder_kwargs=kwargs)
    ppo.save(policy, "policy.safetensors")
    with pytest.raises(InputError, match=r"partial\(MyEncoder, squash="):
        ppo.load("policy.safetensors", encoder=Everything)
    loaded = ppo.load("policy.safetensors", encoder=functools.partial(Everything, squash=torch.sin))
    assert np.array_equal(loaded.predict([1, 0, 1]), policy.predict([1, 0, 1]))


SHAPED = {"activation": "silu", "layer_norm": True, "hidden": 8, "critic_hidden": (9, 5)}
SHAPED |= {"critic_only": ["time"], "raw_observations": ["time"]}
OWN = {"encoder": Everything, "encoder_kwargs": {"width": 6}, "recurrent": True}


@pytest.mark.parametrize(
    "settings", [{}, {"distribution": "beta"}, {"distribution": "squashed"} | OWN]
)
def test_a_run_resumes_exactly_loads_and_is_a_start_for_another(settings, no_curve):
    options = SMALL | SHAPED | settings | {"steps": 192}
    code = {"encoder": Everything} if "encoder" in settings else {}
    whole = ppo.train(Privileged, **options)
    assert whole.engine == ("torch" if settings else "compiled")
    paused = ppo.train(Privileged, pause_at=64, **options)
    resumed = ppo.train(Privileged, resume=paused.dir, quiet=True, **code)
    assert same_weights(resumed.policy, whole.policy)
    loaded = ppo.load(whole.dir, **code)
    assert loaded.predict({"place": [0.5]}) == whole.policy.predict({"place": [0.5], "time": [3]})
    scores = [ppo.evaluate(p, Privileged, episodes=2, seed=0) for p in (loaded, whole.policy)]
    assert scores[0].mean == scores[1].mean
    second = ppo.train(Privileged, init_from=whole.dir, steps=64, **SMALL, **code)
    assert second.policy.provenance.architecture == whole.policy.provenance.architecture


def test_the_settings_are_flags(no_curve):
    flags = "--activation elu --layer-norm --critic-hidden 9,5 --critic-only time --out run"
    flags += " --raw-observations --distribution beta --steps 16 --num-envs 1 --workers 0"
    flags += " --rollout-length 16 --eval-episodes 1"
    train_command.main("ppo", ["--env", f"{__file__}:Privileged", *flags.split()])
    architecture = ppo.load("run").provenance.architecture
    expected = {"activation": "elu", "layer_norm": True, "critic_hidden": [9, 5]}
    expected |= {"critic_only": ["time"], "raw_observations": True, "distribution": "beta"}
    assert {name: architecture[name] for name in expected} == expected
