"""Games of many agents: a policy for them all, or two policies against each other."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
from scipy.special import ndtr

from ppo.errors import InputError, notice
from ppo.evaluation.players import Player, PredictPlayer, Turn, player_for
from ppo.evaluation.playing import Rules, Watch, play
from ppo.evaluation.screen import WindowClosedError
from ppo.interfaces import Actor, Numbers, UserCode
from ppo.nn.acting import eval_mode
from ppo.nn.provenance import provenance_of, spaces_of
from ppo.spaces.serial import outline
from ppo.utils.nested import rows
from ppo.utils.seeds import derive_seed
from ppo.vector.agents.game import RETURNS
from ppo.vector.buffer import StepBuffer
from ppo.vector.games.sides import side_means
from ppo.vector.games.stepper import GameStepper
from ppo.vector.parallel import parallelEnv
from ppo.vector.stepper import seats_of

# Random play that needs no teams: where there are none, every other agent is on its side.
RANDOM_HALF = object()
TRIAL_GAMES = 8  # in each seat. If they are all alike, the players are taken to repeat themselves.
CANDIDATES = 4  # random games for each opening that is wanted
MOST_ROUNDS = 16  # of an opening


class Sampling(NamedTuple):
    """An opponent that samples its moves, whatever the other side does."""

    policy: UserCode


class Record(NamedTuple):
    """The moves of one game."""

    movers: np.ndarray  # (moves,): the index of each one's agent
    actions: np.ndarray  # (moves, width)

    def round_ends(self) -> list[int]:
        """The number of moves at each point where an agent is due a second time."""
        ends, have_moved = [], set[int]()
        for t, agent in enumerate(self.movers.tolist()):
            if agent in have_moved:
                ends.append(t)
                have_moved.clear()
            have_moved.add(agent)
        return ends

    def first(self, moves: int) -> bytes:
        return self.actions[:moves].tobytes()


class Result(NamedTuple):
    """Of one game. A side's return is the mean of its agents'."""

    ours: float
    theirs: float
    record: Record
    is_capped: bool
    numbers: Numbers

    def repeats(self, other: "Result") -> bool:
        is_even = (self.ours, self.theirs) == (other.ours, other.theirs)
        return is_even and np.array_equal(self.record.actions, other.record.actions)


class RandomPlayer(Player):
    """Each choice that the mask allows is as likely. Numbers are uniform, or else normal."""

    def choose(self, turn: Turn) -> np.ndarray:
        layout, noise = self.actions, turn.noise
        is_bounded = layout.high - layout.low <= 2.001 * layout.scale
        flat = layout.offset + layout.scale * np.where(is_bounded, 2 * ndtr(noise) - 1, noise)
        masks = np.ones((len(noise), layout.mask_size), bool) if turn.mask is None else turn.mask
        layout.choose_evenly(flat, masks, noise)
        return flat


@dataclass(eq=False)
class Match(Player):
    """`players` has one for each side. It plays one series of games."""

    players: tuple[Player, ...] = ()
    sides: Sequence[int] | np.ndarray = ()  # of each agent
    openings: Sequence[np.ndarray] = ()  # for each game, the noise of its random first moves

    def __post_init__(self) -> None:
        super().__post_init__()
        self._leaf = cast(GameStepper, self.envs.stepper).agent_leaf
        self._random = RandomPlayer(None, self.envs, deterministic=False)
        self.takes_batches = all(player.takes_batches for player in self.players)
        self._firsts = itertools.count(0, self.episodes_at_once)

    def begin(self) -> Actor[StepBuffer]:
        for player in self.players:
            player.begin()
        self._first, self._steps = next(self._firsts), 0
        return self

    def choose(self, turn: Turn) -> np.ndarray:
        """A player is asked during an opening too, so that its memory has the whole game."""
        flat, sides = np.empty(turn.noise.shape), np.asarray(self.sides)[turn.leaves[self._leaf]]
        for side, player in enumerate(self.players):
            if (mine := sides == side).any():
                noise = turn.noise[mine]
                noise = self.actions.no_noise((len(noise),)) if player.deterministic else noise
                flat[mine] = player.choose(_part(turn, mine, noise))
        seats = seats_of(self.envs.stepper.env_info)
        for row, column in enumerate(turn.envs if self.openings else ()):
            game, move = self._first + column // seats, self._steps * seats + column % seats
            if game < len(self.openings) and move < len(opening := self.openings[game]):
                flat[row] = self._random.choose(_part(turn, [row], opening[move][None]))
        self._steps += 1
        return flat


def _part(turn: Turn, which: np.ndarray | list[int], noise: np.ndarray) -> Turn:
    leaves = [leaf[which] for leaf in turn.leaves]
    return Turn(turn.envs[which], leaves, rows(turn.mask, which), noise)


def game_player(
    policy: UserCode, envs: parallelEnv, deterministic: bool, engine: str = "torch"
) -> Player:
    """A network that was made for the shared spaces gets those, and any other player its own."""
    if isinstance(policy, Sampling):
        policy, deterministic = policy.policy, False
    if isinstance(policy, str) or policy is RANDOM_HALF:
        return RandomPlayer(None, envs, deterministic=False)
    is_network = spaces_of(policy) or hasattr(policy, "act")
    if is_network and not (_differs_in_state(policy, envs) or _has_own_spaces(policy, envs)):
        return player_for(policy, envs, deterministic, engine)
    return PredictPlayer(policy, envs, deterministic, per_agent=True)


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
    roster = envs.stepper.roster
    is_halved = opponent is RANDOM_HALF and roster.teams() is None
    sides = np.arange(len(roster.names)) % 2 if is_halved else roster.sides()
    try:
        theirs = game_player(opponent, envs, ours.deterministic)
    except InputError as error:
        raise InputError(f"the opponent can't play: {error}") from None
    if rules.episodes % 2:
        notice(f"note: playing {rules.episodes + 1} games, so that each seat has as many.")
    rules = rules._replace(episodes=-(-rules.episodes // 2))
    seatings = [(ours, theirs), (theirs, ours)]
    network = opponent.policy if isinstance(opponent, Sampling) else opponent
    with contextlib.suppress(WindowClosedError), eval_mode(network):
        samples = isinstance(opponent, Sampling) or isinstance(theirs, RandomPlayer)
        repeated = [] if samples or rules.episodes == 1 else _repeated_games(seatings, sides, rules)
        openings = _openings(envs, repeated, sides, rules) if repeated else []
        for seat, players in enumerate(seatings):
            match = Match(None, envs, False, players=players, sides=sides, openings=openings)
            yield from _results(match, sides == seat, rules, watch)


def _repeated_games(
    seatings: list[tuple[Player, Player]], sides: np.ndarray, rules: Rules
) -> list[Record]:
    """The one game that each seating would play over and over, or none if its games vary."""
    repeated, trial = [], rules._replace(episodes=min(rules.episodes, TRIAL_GAMES))
    for players in seatings:
        match = Match(None, players[0].envs, False, players=players, sides=sides)
        first, *others = _results(match, sides == 0, trial, None)
        if not all(map(first.repeats, others)):
            return []
        repeated.append(first.record)
    return repeated


def _openings(
    envs: parallelEnv, repeated: list[Record], sides: np.ndarray, rules: Rules
) -> list[np.ndarray]:
    """One for each game in a seat. The first is empty, for the game that the players choose.

    They are noise and not moves, which under another seed might not be allowed.
    """
    random = RandomPlayer(None, envs, deterministic=False)
    moves = MOST_ROUNDS * len(np.unique(repeated[0].movers)) + 1
    moves = min(moves, rules.cap * seats_of(envs.stepper.env_info))
    trial = Rules(CANDIDATES * (rules.episodes + TRIAL_GAMES), rules.seed, min(moves, rules.cap))
    rng = np.random.default_rng(derive_seed(rules.seed, "openings"))
    noises = [random.actions.draw_noise(rng, (moves,)) for _ in range(trial.episodes)]
    match = Match(None, envs, False, players=(random, random), sides=sides, openings=noises)
    candidates = [game.record for game in _results(match, sides == 0, trial, None)]
    chosen = _choose_openings(candidates, repeated, rules.episodes - 1)
    openings = [noises[0][:0], *(noises[k][:length] for k, length in chosen)]
    if len(openings) < rules.episodes:
        notice(
            f"note: only {2 * len(openings)} of the {2 * rules.episodes} games differ, since this "
            "game has no more openings."
        )
    return [openings[k % len(openings)] for k in range(rules.episodes)]


def _choose_openings(
    candidates: Sequence[Record], known: Sequence[Record], count: int
) -> list[tuple[int, int]]:
    """Up to `count` different beginnings of the candidates, each as (candidate, moves).

    They have whole rounds, so that all agents move at random equally often, and as few as will do.
    None ends its game, or is how a `known` game begins.
    """
    ends = [game.round_ends() for game in candidates]
    most: list[tuple[int, int]] = []
    for rounds in range(MOST_ROUNDS):
        found: dict[bytes, tuple[int, int]] = {}
        for k, (game, own_ends) in enumerate(zip(candidates, ends, strict=True)):
            if rounds < len(own_ends):
                opening = game.first(moves := own_ends[rounds])
                if all(opening != other.first(moves) for other in known):
                    found.setdefault(opening, (k, moves))
        most = max(most, list(found.values())[:count], key=len)
        if len(most) == count:
            break
    return most


def _results(match: Match, is_ours: np.ndarray, rules: Rules, watch: Watch | None) -> list[Result]:
    stepper, results = cast(GameStepper, match.envs.stepper), {}
    parts: list[list[list[np.ndarray]]] = [[] for _ in range(rules.episodes)]
    for segment in play(match, rules, watch):
        k, buffer = segment.episode, segment.buffer
        columns = buffer.obs[stepper.agent_leaf], buffer.actions, buffer.rewards
        parts[k].append([segment.of(column).copy() for column in columns])
        if segment.is_last:
            movers, actions, rewards = map(np.concatenate, zip(*parts[k], strict=True))
            if stepper.on_tensors:  # where a move's reward is its own agent's
                returns = dict(enumerate(np.bincount(movers, rewards).tolist()))
            else:
                returns = match.envs.call(RETURNS)[segment.column]
            ends = [e.numbers for e in buffer.events.endings if e.env == segment.column]
            record, numbers = Record(movers, actions), ends[0] if ends else {}
            results[k] = Result(*side_means(returns, is_ours), record, not ends, numbers)
    return [results[k] for k in sorted(results)]
