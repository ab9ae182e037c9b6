"""A key that an environment needs reaches no file, tracker or message."""

import shutil
from pathlib import Path

import pytest
import toys
from conftest import ROOT, SMALL
from owncode import Plain

import ppo
from ppo.extras.hub import write_card

pytestmark = pytest.mark.usefixtures("no_curve")
KEY = "made-up-4711"


class Refusing(toys.Match):
    def __init__(self, api_key):
        raise ConnectionError(f"the server refused {api_key}")


class Hosted(Plain):
    def __init__(self, observation_space, action_space, hf_token):
        assert hf_token == KEY
        super().__init__(observation_space, action_space)


def train(env=toys.Service, **settings):
    return ppo.train(env, **{"steps": 128, "out": "run"} | SMALL | settings)


def leaks(folder="run"):
    return [file.name for file in Path(folder).iterdir() if KEY.encode() in file.read_bytes()]


@pytest.mark.parametrize(
    "kwargs",
    [
        {"api_key": KEY},
        {"accessToken": KEY, "size": (1, 2)},
        {"DB_PASSWORD": KEY, "nothing": None},
        {"server": {"headers": {"X-Api-Key": KEY, "Authorization": f"Bearer {KEY}"}}},
        {"servers": [{"client_secret": KEY}]},
        {"credentials": ("me", KEY)},
        {"url": f"postgres://me:{KEY}@db.example/x"},
        {"url": f"https://api.example/?page=1&api_key={KEY}"},
    ],
)
def test_a_secret_is_in_no_file_and_is_asked_for_again(kwargs, capsys):
    run = train(env_kwargs=kwargs, pause_at=64, keep_every=64)
    assert not leaks() and KEY not in repr(run.config)
    assert ppo.evaluate(run.policy, episodes=1).lengths
    for call in (lambda: ppo.train(resume="run"), lambda: ppo.evaluate("run")):
        with pytest.raises(ppo.InputError, match="secret.*\n.*--env-kwargs"):
            call()
    assert ppo.evaluate("run", episodes=1, env_kwargs=kwargs).lengths
    assert ppo.train(resume="run", env_kwargs=kwargs, quiet=True).config.env_kwargs == kwargs
    assert not leaks() and "changed" not in capsys.readouterr().err


def test_other_arguments_are_kept():
    kwargs = {"sort_key": "age", "key": "red", "pad_token": "<pad>", "max_tokens": 4096}
    kwargs |= {"secret": 7, "auth": True, "password": "", "api_key_file": "key.txt", "monkey": "a"}
    train(env_kwargs=kwargs, pause_at=64)
    assert ppo.train(resume="run", quiet=True).config.env_kwargs == kwargs


@pytest.mark.parametrize("place", [{"resume": "run"}, {"config": "run/config.toml"}])
def test_a_new_key_is_given_alone(place, capsys):
    train(env_kwargs={"level": 3, "server": {"port": 1, "token": KEY}}, pause_at=64)
    run = ppo.train(env_kwargs={"server": {"token": "another"}}, quiet=True, **place)
    assert run.config.env_kwargs == {"level": 3, "server": {"port": 1, "token": "another"}}
    assert not capsys.readouterr().err


def test_a_policys_key_is_not_saved():
    train(policy=Hosted, policy_kwargs={"hf_token": KEY})
    assert not leaks()
    with pytest.raises(ppo.InputError, match="hf_token is a secret"):
        ppo.load("run")
    assert isinstance(ppo.load("run", policy_kwargs={"hf_token": KEY}), Hosted)


def test_an_error_does_not_quote_the_key():
    with pytest.raises(ppo.RunError, match="the server refused") as raised:
        train(Refusing, env_kwargs={"api_key": KEY})
    assert KEY not in str(raised.value) + str(raised.value.__cause__)
    with pytest.raises(ppo.InputError) as raised:
        train("CartPole-v1", env_kwargs=f'{{"api_key": "{KEY[::-1]}"')
    assert KEY[::-1] not in str(raised.value)


@pytest.mark.parametrize("given", [{"api_key": KEY}, None])
def test_a_card_does_not_publish_the_key(given, capsys):
    train(env_kwargs={"api_key": KEY})
    write_card("run", Path("hub"), episodes=1, env_kwargs=given)
    assert not leaks("hub") and ("secret in api_key" in capsys.readouterr().err) == (not given)


def test_a_released_run_gives_up_its_key_when_it_resumes():
    shutil.copytree(ROOT / "tests/fixtures/keyed-v2", "run")
    assert len(leaks()) == 2
    assert ppo.train(resume="run", quiet=True).config.env_kwargs == {"api_key": f"new-{KEY}"}
    assert not leaks()
