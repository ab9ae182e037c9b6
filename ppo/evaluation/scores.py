"""Score a policy on fresh episodes."""

import contextlib
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ppo.config.parsing import count
from ppo.config.settings import parse_argument, parse_value
from ppo.engines.select import useful_threads
from ppo.errors import RunError, notice
from ppo.evaluation.players import Player, player_for
from ppo.evaluation.playing import Rules, Segment, Watch, first_seed, play, rules_for
from ppo.evaluation.saved_env import copies_for, env_settings, loaded
from ppo.evaluation.screen import Screen, WindowClosedError, renderable
from ppo.interfaces import EnvSource, Numbers, PathLike, Settings, UserCode
from ppo.nn.acting import eval_mode
from ppo.nn.provenance import provenance_of
from ppo.nn.random_state import own_random_state
from ppo.nn.threads import torch_threads
from ppo.report.estimates import iqm_estimate, mean_estimate
from ppo.report.metrics import mean, mean_by_key
from ppo.storage.locations import is_set
from ppo.storage.saved_run import read_set
from ppo.utils.files import expand_path
from ppo.utils.importing import name_of
from ppo.utils.machine import available_cores
from ppo.vector.making.simulators import is_made, is_whole
from ppo.vector.parallel import parallelEnv


@dataclass
class Evaluation:
    """What `evaluate` returns: the `returns` and `lengths` of its episodes in `env`.

    `capped` counts those that were cut because they didn't end. `last_infos` has the numbers in
    each one's last info. Against an opponent, `wins`, `draws` and `losses` count the games
    in which the policy's side earned more, as much, and less.
    """

    env: str
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    capped: int = 0
    last_infos: list[Numbers] = field(default_factory=list, repr=False)
    wins: int | None = None
    draws: int | None = None
    losses: int | None = None

    @property
    def merit(self) -> float:
        """What the best policy is chosen by: the mean return, or wins less losses for each game."""
        if self.wins is None or self.losses is None:
            return self.mean
        return (self.wins - self.losses) / len(self.returns)

    @property
    def mean(self) -> float:
        return mean(self.returns)

    @property
    def std(self) -> float:
        return float(np.std(self.returns)) if self.returns else math.nan

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of `mean`, over episodes. One episode has none."""
        return mean_estimate(self.returns).interval

    @property
    def infos(self) -> Numbers:
        """The mean of each number in `last_infos`."""
        return mean_by_key(self.last_infos)


@dataclass
class SetEvaluation(Evaluation):
    """That of a set of seeds: all their episodes, and in `seeds` each one's own."""

    seeds: dict[int, Evaluation] = field(default_factory=dict, repr=False)

    @property
    def iqm(self) -> float:
        """The interquartile mean of the seeds' mean returns."""
        return iqm_estimate([one.mean for one in self.seeds.values()]).value

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of `iqm`, over seeds."""
        return iqm_estimate([one.mean for one in self.seeds.values()]).interval


def evaluate(
    policy: UserCode,
    env: EnvSource = None,
    episodes: int = 10,
    *,
    seed: int | None = None,
    deterministic: bool = True,
    env_kwargs: Mapping[str, object] | None = None,
    wrapper: Sequence[UserCode] | None = None,
    max_episode_steps: int | None = None,
    render: bool = False,
    video: PathLike | None = None,
    trust: bool = False,
    opponent: UserCode = None,
    max_elements: int | None = None,
    max_edges: int | None = None,
    engine: str = "torch",
) -> Evaluation:
    """Play exactly `episodes` episodes, the k-th from `reset(seed=seed + k)`.

    `policy` is anything with `predict` or `act`, or a run's folder or file. `env` defaults to the
    one it was trained in, whose arguments, wrappers and time limit apply unless others are given.
    It may also be an environment that is already made, which is left open. In a game of two sides,
    `opponent` is "random" or another policy, against which it plays each seat equally often.
    Two players that would repeat one game get random openings.

    Of a set of seeds, each plays `episodes` episodes of its own. With `engine="auto"`, a stock
    network plays on the compiled engine, which is quicker but takes a second to load.
    """
    arguments: Settings = dict(locals())
    if not (hasattr(policy, "predict") or hasattr(policy, "act")):
        policy = getattr(policy, "dir", policy)  # of a `Run` or a `RunSet`
    if isinstance(policy, str | os.PathLike) and is_set(folder := expand_path(policy)):
        return evaluate_set(folder, **{k: v for k, v in arguments.items() if k != "policy"})
    episodes, seed = parse_value("episodes", episodes, count(1)), first_seed(seed)
    policy, limit = loaded(policy, trust), parse_argument("max_episode_steps", max_episode_steps)
    is_random = isinstance(opponent, str) and opponent.lower() == "random"
    opponent = "random" if is_random else loaded(opponent, trust)
    screen = Screen(render, video) if render or video else None
    with own_random_state(seed), contextlib.ExitStack() as stack:
        # The rules below cut the episodes of a whole, more quickly than a wrapper would.
        is_cut = isinstance(env, parallelEnv) or (is_made(env) and is_whole(env))
        making = {"env": env, "env_kwargs": env_kwargs, "wrapper": wrapper}
        making |= {"max_elements": max_elements, "max_edges": max_edges}
        making["max_episode_steps"] = None if is_cut else limit
        settings = env_settings(policy, trust, **making)
        settings = renderable(settings, screen) if screen and not is_made(env) else settings
        copies = 1 if screen else copies_for(policy, episodes)
        env, envs = settings.env, stack.enter_context(settings.open(copies, seed))
        stack.enter_context(torch_threads(useful_threads(policy, available_cores())))
        stack.enter_context(envs.tracker.keeping_episodes())
        stack.enter_context(eval_mode(policy))
        rules = rules_for(envs, episodes, seed, limit)
        if wrappers := provenance_of(policy).wrappers:
            envs.tracker.load_wrapper_state(wrappers)
            stack.enter_context(envs.tracker.frozen_wrappers())
        if envs.stepper.env_info.agents:
            from ppo.evaluation.matches import game_player

            player = game_player(policy, envs, deterministic, engine)
        else:
            player = player_for(policy, envs, deterministic, engine)
        watch = stack.enter_context(screen.showing(envs)) if screen else None
        if opponent is None:
            result = _score(name_of(env), play(player, rules, watch))
        else:
            result = _score_match(name_of(env), player, opponent, rules, watch)
    if result.capped and not limit:
        notice(
            f"note: {result.capped} of {episodes} episodes had not ended after {rules.cap:,} "
            "steps, and were cut there. --max-episode-steps sets another cap."
        )
    if screen and screen.failure:
        raise RunError(f"the mean return is {mean_estimate(result.returns)}, but {screen.failure}")
    return result


def evaluate_set(
    folder: Path,
    episodes: int,
    seed: int | None = None,
    video: PathLike | None = None,
    pick: Callable[[Path], UserCode] = Path,
    **options: Any,
) -> SetEvaluation:
    """`pick` gives the policy in a seed's folder.

    Seeds don't share episodes: the luck of shared ones would be missing from the interval.
    """
    episodes, seed = parse_value("episodes", episodes, count(1)), first_seed(seed)
    runs, left_out = read_set(folder)
    for note in left_out:
        notice(f"warning: {note}")
    total = SetEvaluation("")
    for k, run in enumerate(runs):
        home = run.file.parent
        film = video and Path(video).with_stem(f"{Path(video).stem}-{home.name}")
        one = evaluate(
            pick(home), episodes=episodes, seed=seed + k * episodes, video=film, **options
        )
        if one.returns:
            total.env, total.seeds[run.config.seed or 0] = one.env, one
        for name in ("returns", "lengths", "capped", "last_infos", "wins", "draws", "losses"):
            before, more = getattr(total, name), getattr(one, name)
            setattr(total, name, more if before is None else before + more)
        if len(one.returns) < episodes:  # the window was closed
            break
    return total


def _score(env: str, segments: Iterator[Segment]) -> Evaluation:
    returns, lengths, capped = defaultdict[int, float](float), defaultdict[int, int](int), 0
    last_numbers: dict[int, Numbers] = {}
    # A closed window keeps the episodes that were watched to their end.
    with contextlib.suppress(WindowClosedError):
        for segment in segments:
            k, buffer = segment.episode, segment.buffer
            returns[k] = sum(segment.rewards, returns[k])
            lengths[k] += segment.steps
            if segment.is_last:
                endings = (e.numbers for e in buffer.events.endings if e.env == segment.column)
                last_numbers[k] = next(endings, {})
                capped += not segment.of(buffer.dones)[-1]
    ended = sorted(last_numbers)
    infos = [last_numbers[k] for k in ended]
    return Evaluation(env, [returns[k] for k in ended], [lengths[k] for k in ended], capped, infos)


def _score_match(
    env: str, player: Player, opponent: UserCode, rules: Rules, watch: Watch | None
) -> Evaluation:
    from ppo.evaluation.matches import play_match

    games = list(play_match(player, opponent, rules, watch))
    returns, lengths = [game.ours for game in games], [len(g.record.movers) for g in games]
    capped, infos = sum(g.is_capped for g in games), [g.numbers for g in games]
    wins, losses = sum(g.ours > g.theirs for g in games), sum(g.ours < g.theirs for g in games)
    draws = len(games) - wins - losses
    return Evaluation(env, returns, lengths, capped, infos, wins, draws, losses)
