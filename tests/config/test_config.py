"""Settings as people type them."""

import random
from pathlib import Path

import numpy as np
import pytest

from ppo import InputError
from ppo.config.files import record, shown
from ppo.config.presets import PRESETS, preset_for
from ppo.config.settings import Config, parse_settings
from ppo.runs.spec import new_run_spec
from ppo.storage.settings_file import decode, read_settings, write_settings


@pytest.mark.parametrize(
    "steps",
    [100_000, 1e5, "100000", "100_000", "100k", " 100K ", "1e5", "0.1M", "100,000", np.int32(1e5)],
)
def test_counts(steps):
    parsed = parse_settings({"steps": steps})["steps"]
    assert parsed == 100_000 and type(parsed) is int


@pytest.mark.parametrize(
    "hidden", [[64, 32], (64.0, "32"), "64 32", "64,32", "64x32", ["[64,", "32]"]]
)
def test_layer_widths(hidden):
    assert parse_settings({"hidden": hidden}) == {"hidden": (64, 32)}


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("lr", -1, "at least 0"),
        ("lr", "nan", "finite"),
        ("lr", "0,001", "a point for decimals"),
        ("gamma", 1.01, "at most 1"),
        ("epochs", 1.5, "whole number"),
        ("epochs", True, "whole number"),
        ("steps", -1, "at least 0"),
        ("steps", "1e999999999", "whole number"),
        ("seed", -1, "at least 0"),
        ("clip", 0, "above 0"),
        ("hidden", [64, 0], "at least 1"),
        ("lr_schedule", "lineer", "Did you mean linear"),
        ("device", "gpu", "Did you mean cuda"),
        ("recurrent", "maybe", "true or false"),
        ("env_kwargs", "[1]", "JSON object"),
        ("gama", 0.9, "Did you mean gamma"),
        ("learning_rate", 0.1, "Did you mean lr"),
    ],
)
def test_impossible_settings_are_refused(name, value, message):
    with pytest.raises(InputError, match=message):
        parse_settings({name: value})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_as_windows_and_people_write_it(encoding):
    lines = ['ENV = "Taxi"  # café', "Steps = 1e6", "[Learning]", 'GAE-Lambda = "0.9"']
    lines += ["[env-kwargs]", "Is_Rainy = true"]
    Path("f.toml").write_bytes("\r\n".join(lines).encode(encoding))
    expected = {"env": "Taxi", "steps": 10**6, "gae_lambda": 0.9, "env_kwargs": {"Is_Rainy": True}}
    assert read_settings("f.toml") == expected


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "cp1252"), ("", "utf-8"), *(("\ufeff", f"utf-{e}") for e in ("8", "16-le", "16-be"))],
)
def test_short_files_decode_to_what_was_typed(mark, encoding):
    rng = random.Random(0)
    letters = "abc éüñ€°µ½" + "日本λж🙂" * (encoding != "cp1252")
    for _ in range(100):
        words = [
            "".join(rng.choices(letters, k=rng.randint(1, 6))) for _ in range(rng.randint(0, 2))
        ]
        text = "".join(f'env = "{word}"\n' for word in words)
        data = (mark + text.replace("\n", rng.choice(["\n", "\r\n", "\r"]))).encode(encoding)
        assert decode(data) == text, data


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr = 1\nsteps = 100k", "line 2"),
        ("env = \u201cTaxi\u201d", "line 1.*\n.*straight quotes"),
        ("num-envs = 1\nnum_envs = 2", "twice"),
    ],
)
def test_a_bad_file_is_named_with_its_line(text, message):
    Path("f.toml").write_text(text)
    with pytest.raises(InputError, match=f"f.toml: .*{message}"):
        read_settings("f.toml")


@pytest.mark.parametrize(
    "arguments", [{}, {"a": None, "b": [1.5, "x"]}, {"limit": np.inf, "t": {"u": 1}}]
)
def test_a_recorded_config_reads_back_equal(arguments):
    config = Config(env="Taxi", seed=2**62, hidden=(), env_kwargs=arguments, wrapper=("W('\"')",))
    write_settings(Path("f.toml"), shown(record(config)), ["a change\nlr = 9"])
    assert Config(**read_settings("f.toml")) == config


def test_given_settings_beat_the_preset_which_beats_the_defaults():
    for file in PRESETS.glob("*.toml"):
        assert preset_for(file.stem) == read_settings(file) != {}
    preset = preset_for("ALE/Pong-v5")
    config = new_run_spec({"env": "ALE/Pong-v5", "epochs": 7}, use_preset=True).config
    assert config.epochs == 7 != preset["epochs"] and config.lr == preset["lr"] != Config().lr
    assert new_run_spec({"env": "ALE/Pong-v5"}, use_preset=False).config.lr == Config().lr


@pytest.mark.parametrize(
    ("text", "widths"),
    [("1,024", (1024,)), ("2,048, 1,536", (2048, 1536)), ("64,128", (64, 128)), ("1,64", (1, 64))],
)
def test_a_comma_in_a_width_marks_thousands_where_it_can_mean_nothing_else(text, widths):
    assert parse_settings({"hidden": text})["hidden"] == widths


def test_a_doubtful_comma_is_pointed_out(capsys):
    assert parse_settings({"hidden": "2,560"})["hidden"] == (2, 560)
    assert "write 2560" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["env_kwargs", "policy_kwargs", "learner_kwargs"])
@pytest.mark.parametrize(
    "value",
    [(1, [2, (3,)]), Path("maps/a b.xml"), {1: None, (0, 1): -np.inf}, "Path('x')", {"a": 1}],
)
def test_arguments_come_back_as_they_were_given(name, value):
    write_settings(Path("f.toml"), shown(record(Config(**{name: {"x": value}}))))
    assert repr(read_settings("f.toml")[name]) == repr({"x": value})


def test_arguments_run_no_code():
    with pytest.raises(InputError, match="JSON object"):
        parse_settings({"env_kwargs": "{'x': Path(open('made', 'w').name)}"})
    assert not Path("made").exists()
