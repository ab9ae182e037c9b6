import gymnasium as gym
import pytest

from ppo.cli.main import COMMANDS
from ppo.config.settings import SETTINGS, flag
from ppo.errors import suggest

FLAGS = list(map(flag, SETTINGS))


@pytest.mark.parametrize(
    ("word", "options", "meant"),
    [
        ("plto", COMMANDS, "plot"),
        ("eval", COMMANDS, "evaluate"),
        ("help-me", COMMANDS, None),
        ("test", COMMANDS, None),
        ("--entropy", FLAGS, "--entropy-coef"),
        ("--lambda", FLAGS, "--gae-lambda"),
        ("--verbose", FLAGS, None),
        ("--log", FLAGS, None),
        ("--render", FLAGS, None),
        ("--num-layers", FLAGS, None),
        ("Hoper-v5", gym.registry, "Hopper-v5"),
        ("cartpole", gym.registry, "CartPole-v1"),
        ("Pong-v5", ["ALE/Pong-v5", "Ant-v5"], "ALE/Pong-v5"),
        ("Snake-v0", gym.registry, None),
        ("MyEnv-v0", gym.registry, None),
        ("experiments/new", ["experiments/old"], None),
        ("a.safetensors", ["b.safetensors"], None),
    ],
)
def test_only_a_near_name_is_offered(word, options, meant):
    assert suggest(word, options) == (f" Did you mean {meant}?" if meant else "")


def test_one_slip_in_a_long_name_is_caught():
    for name in (name for name in SETTINGS if len(name) > 5):
        for k in (0, len(name) // 2, len(name) - 2):
            swapped = name[:k] + name[k + 1] + name[k] + name[k + 2 :]
            for slip in (swapped, name[:k] + name[k + 1 :], f"{name[:k]}x{name[k + 1 :]}"):
                assert suggest(slip, SETTINGS) == f" Did you mean {name}?"
