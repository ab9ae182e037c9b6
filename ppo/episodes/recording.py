"""Record a policy's episodes."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ppo.config.parsing import count
from ppo.config.settings import parse_value
from ppo.engines.select import useful_threads
from ppo.episodes.games import by_agent
from ppo.episodes.trajectory import Episodes, Trajectory
from ppo.errors import notice
from ppo.evaluation.matches import game_player
from ppo.evaluation.players import Player, player_for
from ppo.evaluation.playing import EPISODE_CAP, Rules, Segment, first_seed, play, rules_for
from ppo.evaluation.saved_env import EnvSettings, copies_for, env_settings, loaded
from ppo.interfaces import EnvSource, PathLike, UserCode
from ppo.nn.provenance import provenance_of
from ppo.nn.threads import torch_threads
from ppo.report.progress import open_progress
from ppo.storage.checkpoint import load
from ppo.utils import nested
from ppo.utils.importing import name_of
from ppo.utils.machine import available_cores
from ppo.vector.agents.game import CREDITS
from ppo.vector.parallel import parallelEnv


def record(
    policy: UserCode,
    env: EnvSource = None,
    episodes: int = 10,
    *,
    seed: int | None = None,
    deterministic: bool = True,
    env_kwargs: Mapping[str, object] | None = None,
    wrapper: Sequence[UserCode] | None = None,
    max_episode_steps: int | None = None,
    max_elements: int | None = None,
    max_edges: int | None = None,
    workers: int | None = None,
    trust: bool = False,
    quiet: bool = True,
    into: Episodes | None = None,
) -> Episodes:
    """Play as `ppo.evaluate` does, and keep the episodes. The k-th has `seed + k` as its seed.

    A game of many agents gives a trajectory for each of them.
    With `into`, they are added to that list as they end, so that an error loses none.
    """
    episodes, seed = parse_value("episodes", episodes, count(1)), first_seed(seed)
    policy, kept = loaded(policy, trust), Episodes() if into is None else into
    given = {"env_kwargs": env_kwargs, "wrapper": wrapper, "max_episode_steps": max_episode_steps}
    given |= {"max_elements": max_elements, "max_edges": max_edges}
    settings = env_settings(policy, trust, env=env, **given)
    with _open_envs(policy, settings, episodes, seed, workers) as envs:
        kept.env = name_of(settings.env)
        limit = settings.max_episode_steps or envs.stepper.env_info.time_limit
        rules = rules_for(envs, episodes, seed, settings.max_episode_steps)
        add_episodes(kept, _quickest_player(policy, envs, deterministic), rules, quiet)
    if not limit and (capped := sum(len(episode) == EPISODE_CAP for episode in kept)):
        notice(f"note: {capped} episodes were cut at {EPISODE_CAP:,} steps (--max-episode-steps).")
    return kept


def rollout_policy(
    filename: PathLike,
    traj_len: int,
    seed: int,
    env_name: EnvSource,
    n_trajs: int = 1,
    *,
    deterministic: bool = True,
    trust: bool = False,
) -> Episodes:
    """`n_trajs` episodes of a saved policy, each cut at `traj_len` steps if it lasts that long."""
    n_trajs = parse_value("n_trajs", n_trajs, count(1))
    traj_len = parse_value("traj_len", traj_len, count(1))
    policy = load(filename, trust=trust)
    settings, seed = env_settings(policy, trust, env=env_name), first_seed(seed)
    with _open_envs(policy, settings, n_trajs, seed, 0) as envs:
        rules = rules_for(envs, n_trajs, seed, traj_len)
        return add_episodes(Episodes(), _quickest_player(policy, envs, deterministic), rules)


@contextlib.contextmanager
def _open_envs(
    policy: UserCode, settings: EnvSettings, episodes: int, seed: int, workers: int | None
) -> Iterator[parallelEnv]:
    n = copies_for(policy, episodes, workers)
    workers = 0 if workers is None and n == 1 else workers
    threads = torch_threads(useful_threads(policy, available_cores()))
    # A suite's own vector class can't give each episode its seed.
    with threads, settings._replace(backend="subprocess").open(n, seed, workers) as envs:
        envs.tracker.load_wrapper_state(provenance_of(policy).wrappers)
        yield envs


def add_episodes(kept: Episodes, player: Player, rules: Rules, quiet: bool = True) -> Episodes:
    """Play, and add each episode to `kept` as it ends. They end up in the order of their seeds."""
    kept.observation_space, kept.action_space = player.observations.space, player.actions.space
    first, done, steps, earned = len(kept), 0, 0, 0.0
    running: dict[int, list[Segment]] = {}
    try:
        with open_progress(0, rules.episodes, "episode", quiet) as progress:
            for segment in play(player, rules._replace(infos=True)):
                k = segment.episode
                running.setdefault(k, []).append(segment)
                if segment.is_last:
                    kept += (new := _trajectories(running.pop(k), player, rules.seed + k))
                    done, steps = done + 1, steps + sum(map(len, new))
                    earned += sum(one.rews.sum() for one in new)
                    progress.show(done, earned / max(len(kept) - first, 1), steps)
    finally:
        kept[first:] = sorted(kept[first:], key=lambda episode: episode.seed or 0)
    return kept


def _quickest_player(policy: UserCode, envs: parallelEnv, deterministic: bool) -> Player:
    if envs.stepper.env_info.agents:
        return game_player(policy, envs, deterministic)
    return player_for(policy, envs, deterministic, "auto")


def _trajectories(segments: list[Segment], player: Player, seed: int) -> list[Trajectory]:
    columns = [
        _join(
            [s._replace(column=s.column + k, steps=s.steps // s.seats, seats=1) for s in segments],
            player,
            seed,
        )
        for k in range(segments[0].seats)
    ]
    takes_turns = CREDITS in columns[0].infos[0]
    return by_agent(columns[0]) if takes_turns else columns


def _join(segments: list[Segment], player: Player, seed: int) -> Trajectory:
    last, i = segments[-1], segments[-1].column
    leaves = [
        np.concatenate([*(s.of(s.buffer.obs[k]) for s in segments), final[None, last.steps, i]])
        for k, final in enumerate(last.buffer.obs)
    ]
    flat = np.concatenate([s.of(s.buffer.actions) for s in segments])
    return Trajectory(
        obs=nested.nest(player.observations.space, leaves),
        acts=player.actions.to_batch(player.actions.bound(flat)),
        rews=np.concatenate([s.of(s.buffer.rewards) for s in segments]),
        infos=[info for s in segments for info in s.buffer.events.step_infos[i]],
        terminal=last.of(last.buffer.terminated)[-1],
        seed=seed,
    )
