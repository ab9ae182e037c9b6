"""Ways to name an environment, and what a wrong name is told."""

import sys
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import toys
from conftest import SMALL, finish, start
from gymnasium import spaces

import ppo
from ppo import InputError, RunError, parallelEnv
from ppo.utils.importing import split_name


def first_reward(env, **keywords):
    with parallelEnv(env, 2, **{"workers": 0} | keywords) as envs:
        return envs.step([0, 0])[1][0]


@pytest.mark.parametrize(
    "env",
    ["CartPole", "toys:Counter", toys.named("Counter"), "gymnasium:CartPole-v1", toys.Counter],
)
def test_each_kind_of_name_works_in_a_worker(env):
    assert first_reward(env, workers=1) == 1


def test_a_file_may_import_its_neighbors_register_ids_and_share_a_librarys_name(tmp_path):
    (tmp_path / "my dir").mkdir()
    (tmp_path / "my dir/neighbor_of_random.py").write_text("from toys import Counter")
    (tmp_path / "my dir/random.py").write_text(
        "import gymnasium\nfrom neighbor_of_random import Counter\n"
        "class Mine(Counter): pass\ndef make(): return Mine()\n"
        "gymnasium.register('Mine-v0', Mine)"
    )
    for name in ("make", "Mine-v0"):
        assert first_reward(f"my dir/random.py:{name}", workers=1) == 1
    assert hasattr(sys.modules["random"], "gauss")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("folder", "is_package", "line"),
    [
        ("robots", True, "from .parts import Counter"),
        ("robots", True, "from robots.parts import Counter"),
        ("loose", False, "from loose.parts import Counter"),
        ("my loose", False, "from . import parts; Counter = parts.Counter"),
        ("envs", True, "from .parts import Counter"),  # the project has an `envs` too
        ("robots/arms", True, "from ..arms.parts import Counter"),
    ],
)
@pytest.mark.slow
def test_a_file_may_import_from_its_package(tmp_path, folder, is_package, line, workers):
    (tmp_path / folder).mkdir(parents=True)
    for inner in (folder, folder.split("/")[0]) if is_package else ():
        (tmp_path / inner / "__init__.py").touch()
    (tmp_path / folder / "parts.py").write_text("from toys import Counter")
    (tmp_path / folder / "arm.py").write_text(f"{line}\nclass Arm(Counter): pass")
    making = f"parallelEnv('{folder}/arm.py:Arm', 2, workers={workers})"
    program = f"from ppo import parallelEnv; print({making}.step([0, 0])[1])"
    # Like an installed command, -P keeps the working directory off the path.
    assert finish(start("-P", "-c", program)) == (0, "[1. 1.]\n", "")


def test_wrappers_apply_in_order_with_their_arguments():
    wrappers = [toys.named("Doubled(factor=3)"), "ClipReward(0, 2)", "toys.Doubled", toys.Doubled]
    assert first_reward(toys.Counter, wrappers=wrappers, workers=1) == 8


def test_the_old_gym_interface_is_seeded_and_keeps_its_time_limits():
    gym.register("OldStyle-v0", toys.OldStyle)
    for env in (toys.OldStyle, "OldStyle-v0"):
        with parallelEnv(env, 2, 5, workers=0, wrappers=[toys.Doubled]) as envs:
            assert envs.reset()[0, 0] == np.float32(0.6229016948897019)  # random.Random(5)
            envs.step([0, 0])
            _, rewards, dones, infos = envs.step([0, 1])
        assert dones.all() and [info["truncated"] for info in infos] == [False, True]
        assert rewards.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("env", "keywords", "message"),
    [
        ("Cartpole-v1", {}, "Did you mean CartPole-v1"),
        ("Pendulum-v0", {}, "Did you mean Pendulum-v1"),
        ("Acrobat-v1", {}, "Did you mean Acrobot-v1"),
        ("toys:Countr", {}, "Did you mean Counter"),
        ("no_such_module:Env", {}, "no module 'no_such_module'"),
        (str(toys.HERE), {}, "name the class"),
        (str(toys.HERE.with_name("toy.py:Counter")), {}, "Did you mean toys.py"),
        ([toys.Counter()], {}, "lambda: MyEnv"),
        ([gym.make("CartPole-v1")], {}, r'lambda: gym.make\("CartPole-v1"\)'),
        (lambda: 3, {}, "has no reset"),
        (toys.Counter, {"env_kwargs": {"lenght": 1}}, "Did you mean length"),
        ("Pendulum-v1", {"env_kwargs": {"gravity": 1}}, "It takes render_mode, g"),
        (toys.Scaled, {}, "missing a required argument: 'scale'"),
        (toys.Counter, {"wrappers": ["ClipRewrd"]}, "Did you mean ClipReward"),
        (toys.Counter, {"wrappers": ["ClipReward(open('f'))"]}, "plain values"),
        (toys.Counter, {"step_timeout": 1}, "needs a worker"),
        (toys.Counter, {"env_kwargs": {"length": threading.Lock()}, "workers": 1}, "workers=0"),
        ("Pendulum-v1", {"backend": "native"}, "no vector implementation"),
    ],
)
def test_wrong_names_are_refused_with_the_way_out(env, keywords, message):
    with pytest.raises(InputError, match=message):
        first_reward(env, **keywords)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_factory_that_returns_one_object_twice_is_refused(workers):
    env = toys.Counter()
    with pytest.raises(InputError, match="same object"):
        first_reward(lambda: env, workers=workers)


def test_an_object_reaches_a_worker_with_its_changes_or_is_refused():
    class Forgetful(toys.Counter, gym.utils.EzPickle):  # as MuJoCo's environments are
        _ezpickle_args, _ezpickle_kwargs = (), {}

    env, forgetful = toys.Counter(), Forgetful()
    env.length = forgetful.length = 9
    with parallelEnv(lambda: env, 2, workers=2) as envs:
        assert envs.get_attr("length") == [9, 9]
    for source in (lambda: forgetful, [lambda: forgetful]):
        with pytest.raises(InputError, match="Forgetful would lose all changes"):
            parallelEnv(source, 2, workers=2)


def test_an_error_on_import_shows_the_users_traceback(tmp_path):
    (tmp_path / "broken_env.py").write_text("import not_installed_anywhere")
    with pytest.raises(RunError, match=r"(?s)broken_env.py\", line 1.*not_installed") as raised:
        first_reward("broken_env.py:Env")
    assert str(raised.value).count('File "') == 1


@pytest.mark.parametrize(
    "part",
    [spaces.Text(4), spaces.Sequence(spaces.Text(2)), spaces.OneOf([spaces.Discrete(2)])],
)
def test_no_part_of_an_observation_is_dropped_unless_the_user_says_so(part):
    number = spaces.Discrete(2)
    env = partial(
        toys.Spaced, space := spaces.Dict(a=spaces.Dict(part=part, m=number), n=number), number
    )
    for make in (
        lambda: ppo.train(env, **SMALL),
        lambda: parallelEnv(gym.vector.SyncVectorEnv([env])),
        lambda: ppo.ActorCritic(space, number),
        lambda: ppo.nn.Encoder(space),
    ):
        with pytest.raises(InputError, match=r"observation\['a'\]\['part'\]"):
            make()
    run = ppo.train(env, steps=64, ignore_unsupported_keys=True, **SMALL)
    assert ppo.evaluate(run.dir, env, episodes=1).lengths


def test_spaces_without_numbers_are_refused():
    text, number = spaces.Text(4), spaces.Discrete(2)
    for observations, actions, message in [
        (spaces.Tuple([number, text]), number, r"observation\[1\] is a Text"),
        (number, spaces.Sequence(number), "action is a Sequence"),
        (spaces.Dict(words=text), number, r"(?s)observation\['words'\] is a Text.*--wrapper"),
        (number, spaces.Dict(say=text, n=number), r"action\['say'\] is a Text"),
    ]:
        with pytest.raises(InputError, match=message):
            first_reward(toys.Spaced, env_kwargs={"observations": observations, "actions": actions})


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        (r"C:\work\arm.py:Arm", (r"C:\work\arm.py", "Arm")),
        ("C:/my work/arm.py:Arm", ("C:/my work/arm.py", "Arm")),
        ("m:ns/Arm-v0", ("m", "ns/Arm-v0")),
        ("ALE/Pong-v5", ("", "ALE/Pong-v5")),
        ("Wrap({'a': 1})", ("", "Wrap({'a': 1})")),
    ],
)
def test_only_the_right_colon_splits_a_name(name, parts):
    assert split_name(name) == parts
