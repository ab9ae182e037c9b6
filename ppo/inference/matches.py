"""Games of many agents: a policy for them all, or two policies against each other."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple, cast

import numpy as np
from scipy.special import ndtr

from ppo.errors import InputError, notice
from ppo.inference.players import Player, PredictPlayer, Turn, as_batch, player_for, predict
from ppo.inference.playing import Rules, Watch, play
from ppo.inference.screen import WindowClosedError
from ppo.interfaces import Action, Actor, Numbers, Observation, UserCode
from ppo.networks.acting import takes_released_masks_only
from ppo.networks.fit import spaces_of
from ppo.networks.provenance import provenance_of
from ppo.spaces.serial import outline
from ppo.utils.nested import pick, rows
from ppo.vector.agents.game import RETURNS
from ppo.vector.agents.roster import AGENT
from ppo.vector.buffer import StepBuffer
from ppo.vector.games.stepper import GameStepper
from ppo.vector.parallel import parallelEnv


class Sampling(NamedTuple):
    """An opponent that samples its moves, whatever the other side does."""

    policy: UserCode


class AnyAgent(NamedTuple):
    """A network for one agent's own spaces. It plays whichever is due, and takes no name."""

    policy: UserCode

    def predict(self, obs: Observation, deterministic: bool, mask: object = None) -> Action:
        return predict(self.policy, obs, deterministic, mask)

    def reset(self) -> None:
        if hasattr(self.policy, "reset"):
            self.policy.reset()


class Result(NamedTuple):
    """Of one game. A side's return is the mean of its agents'."""

    ours: float
    theirs: float
    moves: int
    is_capped: bool
    numbers: Numbers


class AgentPlayer(PredictPlayer):
    """A player written for the game itself: `predict` deals in each agent's own spaces."""

    def choose(self, turn: Turn) -> np.ndarray:
        roster = cast(GameStepper, self.envs.stepper).roster
        shared = self.observations.nest([leaf[0, ...] for leaf in turn.leaves])
        name, _, actions = roster.agents[k := int(shared[AGENT])]
        obs = pick(shared, "observation", roster.own_path(k))
        has_mask = turn.mask is not None and actions.mask_size
        mask = rows(turn.mask, (0, roster.own_choices(k))) if has_mask else None
        flat = self.actions.offset[None].copy()
        action = predict(self.policy, obs, self.deterministic, mask, name)
        try:
            flat[:, roster.own_columns(k)] = actions.flatten(as_batch(action), 1)
        except InputError as error:
            raise InputError(f"for agent {name!r}, predict() {error}") from None
        return flat


class RandomPlayer(Player):
    """Each choice that the mask allows is as likely. Numbers are uniform, or else normal."""

    def choose(self, turn: Turn) -> np.ndarray:
        layout, noise, first = self.actions, turn.noise, 0
        is_bounded = layout.high - layout.low <= 2.001 * layout.scale
        flat = layout.offset + layout.scale * np.where(is_bounded, 2 * ndtr(noise) - 1, noise)
        masks = np.ones((len(noise), layout.mask_size), bool) if turn.mask is None else turn.mask
        for column in np.flatnonzero(layout.choices):
            counts = masks[:, first : (first := first + layout.choices[column])].cumsum(axis=1)
            passed = counts <= np.floor(noise[:, column].astype(float) * counts[:, -1])[:, None]
            flat[:, column] = layout.offset[column] + passed.sum(axis=1)
        return flat


@dataclass(eq=False)
class Match(Player):
    """`players` has one for each side."""

    players: tuple[Player, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        stepper = cast(GameStepper, self.envs.stepper)
        self._sides, self._leaf = stepper.roster.sides(), stepper.agent_leaf
        self.takes_batches = all(player.takes_batches for player in self.players)

    def begin(self) -> Actor[StepBuffer]:
        for player in self.players:
            player.begin()
        return self

    def choose(self, turn: Turn) -> np.ndarray:
        flat = np.empty(turn.noise.shape)
        for side, player in enumerate(self.players):
            if (mine := self._sides[turn.leaves[self._leaf]] == side).any():
                noise = turn.noise[mine]
                noise = self.actions.no_noise((len(noise),)) if player.deterministic else noise
                leaves = [leaf[mine] for leaf in turn.leaves]
                mask = None if takes_released_masks_only(player.policy) else rows(turn.mask, mine)
                flat[mine] = player.choose(Turn(turn.envs[mine], leaves, mask, noise))
        return flat


def game_player(policy: UserCode, envs: parallelEnv, deterministic: bool) -> Player:
    """A network that was made for the shared spaces gets those, and any other player its own."""
    if isinstance(policy, Sampling):
        policy, deterministic = policy.policy, False
    if isinstance(policy, str):
        return RandomPlayer(None, envs, deterministic=False)
    if _differs_in_state(policy, envs):
        return AgentPlayer(SimpleNamespace(predict=policy.predict), envs, deterministic)
    if _has_own_spaces(policy, envs):
        return AgentPlayer(AnyAgent(policy), envs, deterministic)
    if spaces_of(policy) or hasattr(policy, "act"):
        return player_for(policy, envs, deterministic)
    return AgentPlayer(policy, envs, deterministic)


def _has_own_spaces(policy: UserCode, envs: parallelEnv) -> bool:
    """Whether it is a network that was made for one agent of this game."""
    if not (made_for := spaces_of(policy)):
        return False
    seen = [agent.observations.space for agent in cast(GameStepper, envs.stepper).roster.agents]
    return outline(made_for[0], bounds=False) in [outline(one, bounds=False) for one in seen]


def _differs_in_state(policy: UserCode, envs: parallelEnv) -> bool:
    """Whether only one of the two has the game's `state()`, which no actor looks at."""
    trained, here = provenance_of(policy).agents, envs.stepper.env_info.agents or {}
    return bool(trained and bool(trained["state"]) != bool(here["state"]))


def play_match(
    ours: Player, opponent: UserCode, rules: Rules, watch: Watch | None
) -> Iterator[Result]:
    """The first half of the games in the first seat, and then the same seeds in the second."""
    envs = ours.envs
    if not isinstance(envs.stepper, GameStepper):
        raise InputError("--opponent needs a PettingZoo environment, with two sides.")
    sides = envs.stepper.roster.sides()
    try:
        theirs = game_player(opponent, envs, ours.deterministic)
    except InputError as error:
        raise InputError(f"the opponent can't play: {error}") from None
    if rules.episodes % 2:
        notice(f"note: playing {rules.episodes + 1} games, so that each seat has as many.")
    rules = rules._replace(episodes=-(-rules.episodes // 2))
    with contextlib.suppress(WindowClosedError):
        for seat, players in enumerate([(ours, theirs), (theirs, ours)]):
            match = Match(None, envs, deterministic=False, players=players)
            yield from _results(match, sides == seat, rules, watch)


def _results(match: Match, is_ours: np.ndarray, rules: Rules, watch: Watch | None) -> list[Result]:
    moves, results = [0] * rules.episodes, {}
    for stretch in play(match, rules, watch):
        moves[stretch.episode] += stretch.steps
        if stretch.is_last:
            earned: dict[int, float] = match.envs.call(RETURNS)[stretch.column]
            ours, theirs = (
                float(np.mean([r for k, r in earned.items() if is_ours[k] == side] or 0))
                for side in (True, False)
            )
            ends = [e.numbers for e in stretch.buffer.events.endings if e.env == stretch.column]
            numbers = ends[0] if ends else {}
            results[stretch.episode] = Result(
                ours, theirs, moves[stretch.episode], not ends, numbers
            )
    return [results[k] for k in sorted(results)]
