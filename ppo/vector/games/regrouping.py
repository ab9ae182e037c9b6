"""From the moves of a game, in the order in which they were made, to each agent's own steps.

    as played     A  B  A  B  A          regrouped     A  A  A  B  B
                                         learned       y  y  -  y  y

A column of the buffer keeps its rows, but an agent's steps come to lie one after another, each with
all the reward up to that agent's next move. So GAE needs to know nothing of agents. A move whose
outcome is still open when the rollout ends is not valid, and the step before it bootstraps from it.
"""

import numpy as np

from ppo.interfaces import Info
from ppo.spaces.observations import ObservationLayout
from ppo.vector.agents.game import CREDITS, Credit
from ppo.vector.agents.roster import agent_leaf
from ppo.vector.buffer import Ending, Events, StepBuffer
from ppo.vector.replay.episode_state import Finished


class GameBuffer(StepBuffer):
    as_played: StepBuffer
    finished: Finished  # the agents' episodes, in the order of the endings


def regroup(
    buffer: GameBuffer, layout: ObservationLayout, is_ours: np.ndarray, infos: bool
) -> np.ndarray:
    """Fill a buffer from its `as_played`, and return the time at which each row was played.

    `is_ours` flags the moves to learn from, as played.
    """
    played, columns = buffer.as_played, np.arange(buffer.num_envs)
    movers = played.obs[agent_leaf(layout)]
    # The agent that is due goes last, where the state that follows the rollout is its own.
    places = np.where(movers[:-1] == movers[-1], movers.max() + 1, movers[:-1])
    order = np.argsort(places, axis=0, kind="stable")
    for mine, theirs in zip(buffer.states, played.states, strict=True):
        mine[:-1], mine[-1] = theirs[order, columns], theirs[-1]
    for name in ("actions", "log_probs", "values"):
        getattr(buffer, name)[:] = getattr(played, name)[order, columns]
    buffer.invalid[:] = True
    buffer.events, exits = Events(masked=played.events.masked), {}
    for i in columns.tolist():
        credits, own_infos = _credits(played, i, movers[:, i].tolist()), []
        for row, t in enumerate(order[:, i].tolist()):
            credit = credits.get(t) if is_ours[t, i] else None
            own_infos.append(credit.info if credit else {})
            if credit:
                buffer.rewards[row, i], buffer.invalid[row, i] = credit.reward, False
            if credit and credit.exit:
                exits[row, i] = credit.exit
        if infos:
            buffer.events.step_infos[i] = own_infos
    buffer.finished = Finished([], [])
    for (row, i), one in sorted(exits.items()):
        buffer.terminated[row, i], buffer.truncated[row, i] = one.terminated, not one.terminated
        buffer.events.endings.append(Ending(row, i, layout.convert(one.obs), one.numbers))
        buffer.finished.returns.append(one.earned)
        buffer.finished.lengths.append(one.length)
    return order


def _credits(played: StepBuffer, i: int, movers: list[int]) -> dict[int, Credit]:
    """The outcomes of one copy's moves, by the time of the move."""
    credits, latest = {}, {}  # the latter has each agent's open move
    infos: list[Info] = played.events.pad_infos(i, played.length)
    for t, (info, is_void) in enumerate(zip(infos, played.invalid[:, i].tolist(), strict=True)):
        latest[movers[t]] = t
        if is_void:  # the environment was rebuilt, so these moves will never have an outcome
            latest.clear()
        for credit in info.get(CREDITS, ()):
            if credit.agent in latest:  # or else that move was in the rollout before
                credits[latest.pop(credit.agent)] = credit
    return credits
