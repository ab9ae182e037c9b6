"""Record a policy's episodes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ppo.config.parsing import count
from ppo.config.settings import parse_argument, parse_value
from ppo.engines.compiled.flat import unsupported_reason
from ppo.episodes.trajectory import Episodes, Trajectory
from ppo.errors import notice
from ppo.inference.players import CompiledPlayer, Player, player_for, takes_batches
from ppo.inference.playing import EPISODE_CAP, Rules, Stretch, play
from ppo.inference.saved_env import copies_for, env_settings
from ppo.report.progress import open_progress
from ppo.storage.checkpoint import load
from ppo.utils import nested
from ppo.utils.importing import name_of
from ppo.utils.seeds import derive_seed
from ppo.vector.parallel import parallelEnv


def record(
    policy: Any,
    env: Any = None,
    episodes: int = 10,
    *,
    seed: int | None = None,
    deterministic: bool = True,
    env_kwargs: Mapping[str, Any] | None = None,
    wrapper: Sequence[Any] | None = None,
    max_episode_steps: int | None = None,
    workers: int | None = None,
    trust: bool = False,
    quiet: bool = True,
    into: Episodes | None = None,
) -> Episodes:
    """Play as `ppo.evaluate` does, and keep the episodes. The k-th has `seed + k` as its seed.

    With `into`, they are added to that list as they end, so that an error loses none.
    """
    episodes, seed = parse_value("episodes", episodes, count(1)), _first_seed(seed)
    if isinstance(policy, str | os.PathLike):
        policy = load(policy, trust=trust)
    given = {"env": env, "env_kwargs": env_kwargs, "max_episode_steps": max_episode_steps}
    settings = env_settings(policy, given | {"wrapper": wrapper}, trust)
    kept = Episodes() if into is None else into
    with _open_envs(settings, copies_for(policy, episodes), seed, workers) as envs:
        kept.observation_space, kept.action_space = envs.observation_space, envs.action_space
        kept.env = name_of(settings["env_name"])
        limit = settings["max_episode_steps"] or envs.stepper.env_info.time_limit
        rules = Rules(episodes, seed, limit or EPISODE_CAP, deterministic, infos=True)
        _fill(kept, envs, _quickest_player(policy, envs, deterministic), rules, quiet)
    if not limit and (capped := sum(len(episode) == EPISODE_CAP for episode in kept)):
        notice(f"note: {capped} episodes were cut at {EPISODE_CAP:,} steps (--max-episode-steps).")
    return kept


def rollout_policy(
    filename: str | os.PathLike[str],
    traj_len: int,
    seed: int,
    env_name: Any,
    n_trajs: int = 1,
    *,
    deterministic: bool = True,
    trust: bool = False,
) -> Episodes:
    """`n_trajs` episodes of a saved policy, each cut at `traj_len` steps if it lasts that long."""
    n_trajs = parse_value("n_trajs", n_trajs, count(1))
    traj_len = parse_value("traj_len", traj_len, count(1))
    policy, seed = load(filename, trust=trust), _first_seed(seed)
    settings = env_settings(policy, {"env": env_name}, trust)
    with _open_envs(settings, copies_for(policy, n_trajs), seed, 0) as envs:
        rules = Rules(n_trajs, seed, traj_len, deterministic, infos=True)
        return all_episodes(envs, _quickest_player(policy, envs, deterministic), rules)


def all_episodes(envs: parallelEnv, player: Player, rules: Rules) -> Episodes:
    kept = Episodes(observation_space=envs.observation_space, action_space=envs.action_space)
    _fill(kept, envs, player, rules, quiet=True)
    return kept


def _first_seed(seed: int | None) -> int:
    return derive_seed(None, "recording") if seed is None else parse_argument("seed", seed)


def _open_envs(settings: dict[str, Any], n: int, seed: int, workers: int | None) -> parallelEnv:
    workers = 0 if workers is None and n == 1 else workers
    # A suite's own vector class can't give each episode its seed.
    settings = settings | {"backend": "subprocess"}
    return parallelEnv(n=n, seed=seed, workers=workers, **settings)


def _fill(kept: Episodes, envs: parallelEnv, player: Player, rules: Rules, quiet: bool) -> None:
    first, steps, earned = len(kept), 0, 0.0
    try:
        with open_progress(0, rules.episodes, "episode", quiet) as progress:
            for done, episode in enumerate(_trajectories(envs, player, rules), 1):
                kept.append(episode)
                steps, earned = steps + len(episode), earned + episode.rews.sum()
                progress.show(done, earned / done, steps)
    finally:
        kept[first:] = sorted(kept[first:], key=lambda episode: episode.seed or 0)


def _quickest_player(policy: Any, envs: parallelEnv, deterministic: bool) -> Player:
    if takes_batches(policy) and not unsupported_reason(policy):
        return CompiledPlayer(policy, envs)
    return player_for(policy, envs, deterministic)


def _trajectories(envs: parallelEnv, player: Player, rules: Rules) -> Iterator[Trajectory]:
    running: dict[int, list[Stretch]] = {}
    for stretch in play(envs, player, rules):
        running.setdefault(stretch.episode, []).append(stretch)
        if stretch.is_last:
            yield _join(running.pop(stretch.episode), envs, rules.seed + stretch.episode)


def _join(stretches: list[Stretch], envs: parallelEnv, seed: int) -> Trajectory:
    observations, actions = envs.stepper.env_info[:2]
    _, last, i, steps, _ = stretches[-1]
    leaves = [
        np.concatenate([*(s.buffer.obs[k][: s.steps, i] for s in stretches), final[None, steps, i]])
        for k, final in enumerate(last.obs)
    ]
    flat = np.concatenate([s.buffer.actions[: s.steps, i] for s in stretches])
    return Trajectory(
        obs=nested.nest(observations.space, leaves),
        acts=actions.to_batch(actions.bound(flat)),
        rews=np.concatenate([s.buffer.rewards[: s.steps, i] for s in stretches]),
        infos=[info for s in stretches for info in s.buffer.events.step_infos[i]],
        terminal=last.terminated[steps - 1, i],
        seed=seed,
    )
