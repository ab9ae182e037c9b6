"""A Sequence or a Graph as a Dict of arrays of fixed shape, with flags for what is there.

    Sequence   elements (N, ...), present (N,)
    Graph      nodes (N, ...), present (N,), edges (E, ...), edge_links (E, 2), edge_present (E,)

So buffers, workers and files take it as they do any Dict. No weight depends on N or E.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from ppo.spaces.missions import Missions
from ppo.utils.nested import KeyPath, Nested, rows, walk

ELEMENTS, NODES, PRESENT = "elements", "nodes", "present"
EDGES, LINKS, EDGE_PRESENT = "edges", "edge_links", "edge_present"
# The keys that have a space of the user's, and the key of the flags for each.
FLAGS_OF = {ELEMENTS: PRESENT, NODES: PRESENT, EDGES: EDGE_PRESENT}


class Limits(NamedTuple):
    """N and E, by the names of their settings. No elements leaves out sets, and missions too."""

    max_elements: int = 64
    max_edges: int = 512


DEFAULT_LIMITS = Limits()


class Padded(spaces.Dict):
    def __init__(self, parts: Sequence[tuple[str, spaces.Space]], stack: bool = True) -> None:
        super().__init__(list(parts))
        self.stack = stack  # whether the environment gives its elements as one batch
        self.is_graph = LINKS in self.spaces

    @cached_property
    def contents(self) -> dict[str, spaces.Space]:
        """The space of one element, or those of one node and of one edge."""
        return {key: _single(part) for key, part in self.spaces.items() if key in FLAGS_OF}

    @cached_property
    def paths(self) -> list[KeyPath]:
        return [path for path, _ in walk(self)]

    def limit(self, key: str = PRESENT) -> int:
        return (self[key].shape or ())[0]

    def __repr__(self) -> str:
        kind = "Graph" if self.is_graph else "Sequence"
        return f"{kind}({', '.join(map(str, self.contents.values()))})"


def padded(contents: Mapping[str, spaces.Space], limits: Limits, stack: bool = True) -> Padded:
    nodes, edges = limits
    parts = [(key, _repeated(contents[key], nodes)) for key in (ELEMENTS, NODES) if key in contents]
    parts.append((PRESENT, spaces.Box(0, 1, (nodes,), np.bool_)))
    if EDGES in contents:
        parts.append((EDGES, _repeated(contents[EDGES], edges)))
    if NODES in contents:
        parts.append((LINKS, spaces.Box(0, nodes - 1, (edges, 2), np.int32)))
        parts.append((EDGE_PRESENT, spaces.Box(0, 1, (edges,), np.bool_)))
    return Padded(parts, stack)


def units(space: spaces.Space, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """As `walk`, but a padded space comes whole."""
    if isinstance(space, Padded) or not isinstance(space, spaces.Dict | spaces.Tuple):
        yield path, space
    else:
        for key, part in items(space):
            yield from units(part, (*path, key))


def limits_of(space: spaces.Space) -> Limits:
    """Those with which a policy's observations were padded."""
    sets = [part for _, part in units(space) if isinstance(part, Padded)]
    for outer in sets:  # which grows by those within
        inner = [part for one in outer.contents.values() for _, part in units(one)]
        sets += [part for part in inner if isinstance(part, Padded)]
    edges = [one.limit(LINKS) for one in sets if one.is_graph]
    if not sets and any(isinstance(part, Missions) for _, part in units(space)):
        return DEFAULT_LIMITS
    return Limits(sets[0].limit() if sets else 0, *edges[:1])


def has_sets(space: spaces.Space) -> bool:
    return any(isinstance(part, Padded) for _, part in units(space))


def unpadded(space: spaces.Space, obs: Nested) -> Nested:
    """One observation as its environment gave it."""
    if not has_sets(space):
        return obs
    if not isinstance(space, Padded):
        parts = {key: unpadded(part, obs[key]) for key, part in items(space)}
        return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
    kept = {}
    for key, element in space.contents.items():
        kept[key] = batch = rows(obs[key], present := obs[FLAGS_OF[key]])
        if has_sets(element) or not space.stack:
            kept[key] = tuple(unpadded(element, rows(batch, i)) for i in range(present.sum()))
    if not space.is_graph:
        return kept[ELEMENTS]
    return spaces.GraphInstance(kept[NODES], kept.get(EDGES), obs[LINKS][obs[EDGE_PRESENT]])


def items(space: Any) -> list[tuple[Any, spaces.Space]]:
    return list(space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces))


def _repeated(space: spaces.Space, count: int) -> spaces.Space:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return rebuilt(space, [(key, _repeated(part, count)) for key, part in items(space)])
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary((count, *space.shape))
    if isinstance(space, spaces.MultiDiscrete):  # which Gymnasium would make a Box
        nvec, start = np.stack([space.nvec] * count), np.stack([space.start] * count)
        return spaces.MultiDiscrete(nvec, space.dtype, start=start)
    return batch_space(space, count)


def _single(space: Any) -> spaces.Space:
    """The inverse of `_repeated`."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return rebuilt(space, [(key, _single(part)) for key, part in items(space)])
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary(space.shape[1] if len(space.shape) == 2 else space.shape[1:])
    if isinstance(space, spaces.Box):
        return spaces.Box(space.low[0, ...], space.high[0, ...], space.shape[1:], space.dtype)
    if space.nvec.ndim == 1:
        return spaces.Discrete(int(space.nvec[0]), start=int(space.start[0]))
    return spaces.MultiDiscrete(space.nvec[0], space.dtype, start=space.start[0])


def rebuilt(space: spaces.Space, parts: list[tuple[Any, spaces.Space]]) -> spaces.Space:
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([part for _, part in parts])
    return Padded(parts, space.stack) if isinstance(space, Padded) else spaces.Dict(parts)
