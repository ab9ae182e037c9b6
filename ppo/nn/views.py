"""A policy's observations, taken from an environment that has more keys than it reads, or fewer."""

from collections.abc import Collection, Iterable

from gymnasium import Space

from ppo.errors import InputError
from ppo.interfaces import Observation
from ppo.nn.batches import completed
from ppo.nn.provenance import check_spaces, provenance_of
from ppo.spaces.observations import ObservationLayout
from ppo.spaces.serial import outline
from ppo.utils.nested import KeyPath, label, walk

Sources = dict[KeyPath, KeyPath]  # for each leaf that the actor reads, the environment's


class View:
    """Keys go by name. A policy with no keys may have one of the environment's, and the reverse.

    The keys that only its critic reads are left blank, so its values mean nothing.
    """

    def __init__(
        self, whole: ObservationLayout | None = None, sources: Sources | None = None
    ) -> None:
        self._whole, self.sources = whole, sources or {}

    def __call__(self, states: Observation) -> Observation:
        if self._whole is None:
            return states
        leaves = dict(walk(states))
        given = {ours: leaves[theirs] for ours, theirs in self.sources.items()}
        return completed(self._whole, given, len(next(iter(given.values()))))


def view_to_play(policy: object, observations: Space, actions: Space) -> View:
    """The environment may lack keys that the actor never reads, but has no unknown ones."""
    if not (spaces := provenance_of(policy).spaces):
        return View()
    whole, matches = ObservationLayout(spaces[0]), _matches(policy, observations)
    for sources in matches if provenance_of(policy).critic_only else ():
        known = {*sources.values(), *provenance_of(policy).critic_only}
        if known >= _outlines(observations).keys() != _outlines(whole.space).keys():
            check_spaces(spaces, (spaces[0], actions))
            return View(whole, sources)
    check_spaces(spaces, (observations, actions))
    return View()


def view_to_teach(
    teacher: object, observations: Space, actions: Space, privileged: Collection[KeyPath]
) -> View:
    """It reads any of the keys. If several would fit, it takes the one that the student doesn't."""
    if not (spaces := provenance_of(teacher).spaces):
        return View()
    if outline(spaces[1], bounds=True) != outline(actions, bounds=True):
        raise InputError(f"the teacher's action space is {spaces[1]}, and the student's {actions}.")
    matches = _matches(teacher, observations)
    if len(matches) > 1:
        matches = [one for one in matches if set(one.values()) <= set(privileged)] or matches
    if len(matches) > 1:
        names = " and ".join(label("observation", next(iter(one.values()))) for one in matches)
        raise InputError(f"the teacher fits {names}: name its own in --critic-only.")
    if not matches:
        raise InputError(
            f"the teacher's observation space is {spaces[0]}, which is no part of the "
            f"environment's, {observations}.\nGive the environment all that the teacher saw, and "
            "hide keys from the student with --critic-only."
        )
    return View(ObservationLayout(spaces[0]), matches[0])


def _matches(policy: object, observations: Space) -> list[Sources]:
    """The ways in which the environment has all that the actor reads."""
    provenance, theirs = provenance_of(policy), _outlines(observations)
    assert provenance.spaces
    ours = _outlines(provenance.spaces[0])
    ours = {path: kind for path, kind in ours.items() if path not in provenance.critic_only}
    ways = [{path: key + path for path in ours} for key in _branches(theirs)]
    for key in _branches(ours)[1:]:
        if all(path[: len(key)] == key for path in ours):
            ways.append({path: path[len(key) :] for path in ours})
    fitting = [way for way in ways if all(theirs.get(way[path]) == ours[path] for path in ours)]
    return fitting[:1] if fitting[:1] == ways[:1] else fitting


def _outlines(space: Space) -> dict[KeyPath, object]:
    return dict(outline(space, bounds=False))


def _branches(paths: Iterable[KeyPath]) -> list[KeyPath]:
    """Every beginning of these paths, the empty one first."""
    return list(dict.fromkeys(path[:depth] for path in paths for depth in range(len(path) + 1)))
