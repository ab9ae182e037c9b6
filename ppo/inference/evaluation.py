"""Score a policy on fresh episodes."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from ppo.config.parsing import count
from ppo.config.settings import parse_argument, parse_value
from ppo.errors import InputError, RunError, notice
from ppo.inference.players import player_for
from ppo.inference.playing import EPISODE_CAP, Rules, Stretch, play
from ppo.inference.saved_env import copies_for, env_settings
from ppo.inference.screen import Screen, WindowClosedError, open_renderable
from ppo.report.metrics import mean, mean_by_key
from ppo.storage.checkpoint import load
from ppo.utils.importing import name_of
from ppo.utils.seeds import derive_seed
from ppo.vector.parallel import parallelEnv


@dataclass
class Evaluation:
    env: str
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    capped: int = 0  # episodes that were cut because they didn't end
    infos: dict[str, float] = field(default_factory=dict)  # means of the last infos' numbers

    @property
    def mean(self) -> float:
        return mean(self.returns)

    @property
    def std(self) -> float:
        return float(np.std(self.returns)) if self.returns else math.nan


def evaluate(
    policy: Any,
    env: Any = None,
    episodes: int = 10,
    *,
    seed: int | None = None,
    deterministic: bool = True,
    env_kwargs: Mapping[str, Any] | None = None,
    wrapper: Sequence[Any] | None = None,
    max_episode_steps: int | None = None,
    render: bool = False,
    video: str | os.PathLike[str] | None = None,
    trust: bool = False,
) -> Evaluation:
    """Play exactly `episodes` episodes, the k-th from `reset(seed=seed + k)`.

    `policy` is anything with `predict`, or a run's folder or file. `env` defaults to the one it was
    trained in, whose arguments, wrappers and time limit apply unless others are given. It may also
    be an environment that is already made, which is left open.
    """
    episodes, seed = parse_value("episodes", episodes, count(1)), parse_argument("seed", seed)
    seed = derive_seed(None, "evaluation") if seed is None else seed
    if isinstance(policy, str | os.PathLike):
        policy = load(policy, trust=trust)
    given = {"env": env, "env_kwargs": env_kwargs, "wrapper": wrapper}
    given["max_episode_steps"] = limit = parse_argument("max_episode_steps", max_episode_steps)
    screen = Screen(render, video) if render or video else None
    with _open_envs(policy, given, episodes, seed, screen, trust) as (envs, name):
        cap = limit or envs.stepper.env_info.time_limit or EPISODE_CAP
        result, player = Evaluation(name), player_for(policy, envs, deterministic)
        rules = Rules(episodes, seed, cap, deterministic)
        if screen is None:
            _score(result, play(envs, player, rules))
        else:
            with screen.showing(envs), contextlib.suppress(WindowClosedError):
                _score(result, play(envs, player, rules, watch=screen.capture))
    if result.capped and not limit:
        notice(
            f"note: {result.capped} of {episodes} episodes had not ended after {cap:,} steps, and "
            "were cut there. --max-episode-steps sets another cap."
        )
    if screen and screen.failure:
        raise RunError(f"the mean return is {result.mean:g}, but {screen.failure}")
    return result


def _score(result: Evaluation, stretches: Iterator[Stretch]) -> None:
    running: dict[int, tuple[float, int]] = {}
    finished: dict[int, tuple[float, int, dict[str, float]]] = {}
    try:
        for episode, buffer, i, steps, is_last in stretches:
            earned, length = running.pop(episode, (0.0, 0))
            earned, length = sum(buffer.rewards[:steps, i].tolist(), earned), length + steps
            if is_last:
                numbers = next((e.numbers for e in buffer.events.endings if e.env == i), {})
                finished[episode] = earned, length, numbers
                result.capped += not buffer.dones[steps - 1, i]
            else:
                running[episode] = earned, length
    finally:  # a closed window keeps the episodes that were watched to their end
        ordered = [finished[k] for k in sorted(finished)]
        result.returns, result.lengths = [e[0] for e in ordered], [e[1] for e in ordered]
        result.infos = mean_by_key([e[2] for e in ordered])


@contextlib.contextmanager
def _open_envs(
    policy: Any, given: dict[str, Any], episodes: int, seed: int, screen: Screen | None, trust: bool
) -> Iterator[tuple[parallelEnv, str]]:
    env = given["env"]
    if isinstance(env, parallelEnv | VectorEnv | gym.Env):
        if given["env_kwargs"] or given["wrapper"]:
            raise InputError(
                "env_kwargs and wrapper can't be applied to environments already made."
            )
        yield _borrow(env), name_of(env)
        return
    settings = env_settings(policy, given, trust)
    if screen:
        envs = open_renderable(seed, settings, screen)
    else:
        envs = parallelEnv(n=copies_for(policy, episodes), seed=seed, workers=0, **settings)
    with envs:
        yield envs, name_of(settings["env_name"])


class _LeftOpen(gym.Wrapper):
    """Older Gymnasiums close a vector environment when it is dropped."""

    def close(self) -> None:
        pass


def _borrow(env: Any) -> parallelEnv:
    """What the caller made is the caller's to close."""
    if isinstance(env, gym.Env):
        return parallelEnv(lambda: _LeftOpen(env), 1, workers=0)
    return env if isinstance(env, parallelEnv) else parallelEnv(env)
