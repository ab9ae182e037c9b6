"""What a run's record copies loses its secrets, and nothing else."""

import ast
import re
import shlex

import pytest
from conftest import ROOT

from ppo.storage.scrubbing import Scrubber

KEY = "made-up-4711"


@pytest.mark.parametrize(
    "code",
    [
        "API_KEY = 'KEY'",
        "é = 'ü'; self.password: str = b'KEY'",
        'token = (\n    "first"\n    "KEY"\n)',
        'SECRET = """\nKEY\n"""',
        "user, password = 'me', 'KEY'",
        "os.environ['WANDB_API_KEY'] = 'KEY'",
        "x = os.environ.get('HF_TOKEN', 'KEY')",
        "token = os.getenv('NAME') or 'KEY'",
        "wandb.login(key='KEY')",
        "K = 'KEY'\nconnect(api_key=K)",
        "get(url, auth=Basic('me', 'KEY'))",
        "headers = {'X-Api-Key': f'{prefix} KEY'}",
        "headers = [('Authorization', 'KEY')]",
        "send('Bearer KEY')",
        "def __init__(self, size, *, access_token='KEY'): ...",
        "def password():\n    return 'KEY'",
        "assert given_token == 'KEY'",
        "setattr(env, 'password', 'KEY'); envs.set_attr(name, ['KEY'])",
        "client.set_api_key('KEY')",
        "URL = 'postgres://me:KEY@host/db'",
        "URL = f'https://{host}/?a=1&api_key=KEY'",
        "REMOTE = 'https://KEY@example.org/x.git'",
        "DSN = 'host=x password=KEY port=1'",
        "# api_key = 'KEY'\n# token: KEY",
        "PASSWORD = 'KEY'\nlogin('me', 'KEY')  # was KEY",
        "Client('sk-KEY-and-more')",
        "Client('a1b2c3d4e5f6a7b8c9d04711aa')",
        "PASSCODE = 47110815",
    ],
)
def test_a_secret_in_code_is_hidden_and_the_rest_still_parses(code):
    scrubbed = Scrubber().code(re.sub(r"\bKEY", KEY, code))
    assert "4711" not in scrubbed and "<secret>" in scrubbed
    ast.parse(scrubbed)


def test_code_that_does_not_parse_is_scrubbed_too():
    assert Scrubber().code(f"def (:\napi_key = '{KEY}'") == "def (:\napi_key = '<secret>'"


def test_ordinary_code_is_left_as_it_is():
    code = """
api_key = os.environ["API_KEY"]
token = os.getenv("HF_TOKEN")
connect(api_key=api_key, password=None, sort_key="age")
self.secret = rng.integers(5000)
self.goal_token = nn.Parameter(torch.zeros(1, 1024, device="cpu"))
pad_token, key = "<pad>", "observation"
image_key = "camera_rgb_0"
"""
    for text in (code, *(file.read_text() for file in (ROOT / "examples").glob("*.py"))):
        assert Scrubber().code(text) == text


@pytest.mark.parametrize(
    "words",
    [
        "--api-key KEY",
        "--password=KEY",
        "sim.token=KEY",
        "--key KEY",
        """--env-kwargs '{"on": true, "credentials": ["me", "KEY"]}'""",
        """--env-kwargs='{"server": {"passcode": 47110815}}'""",
        """--wrapper 'my/wrappers.py:Logged(auth=("me", "KEY"))'""",
        """-c 'import ppo; ppo.train("Id", env_kwargs=dict(token="KEY"))'""",
        "--url https://me:KEY@example.org",
    ],
)
def test_a_secret_in_a_command_is_hidden(words):
    given = ["train", *shlex.split(words.replace("KEY", KEY)), "--steps", "100000"]
    scrubbed = shlex.split(Scrubber().command(given))
    assert "4711" not in str(scrubbed) and "<secret>" in str(scrubbed)
    assert len(scrubbed) == len(given) and scrubbed[-2:] == given[-2:]


def test_an_ordinary_command_can_be_run_again():
    words = [
        "ppo",
        "train",
        "a b/é.py:Env",
        "--env-kwargs",
        '{"size": 5000}',
        "--auth",
        "--lr=3e-4",
    ]
    words += ["--info-keys", "distance_2", "--out", "runs/2026-01-02_lr3e-4"]
    assert shlex.split(Scrubber().command(words)) == words
