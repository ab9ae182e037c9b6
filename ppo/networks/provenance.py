"""What a checkpoint says about a policy, beside its weights."""

from dataclasses import dataclass, field

from gymnasium import Space

from ppo.interfaces import Settings, State


@dataclass
class Provenance:
    architecture: Settings = field(default_factory=dict)  # the keywords that make it again
    run_settings: Settings | None = None  # of the run that trained it
    needs_mask: bool = False  # whether it learned with action masks
    # Whether the first release would have missed those masks, so that a program may pass none.
    mask_is_optional: bool = False
    released_masks_only: bool = False  # as for a policy from that release
    wrappers: State | None = None  # what the environments' wrappers had learned beside it
    copies_per_process: int | None = None  # in its run
    agents: State | None = None  # the `Roster` of a game of many, as plain data
    from_file: bool = False  # so that the code which its settings name is a stranger's
    # Of a class of the user's: its name, and unless it was made by hand, its keywords and spaces.
    maker: str | None = None
    maker_kwargs: Settings | str | None = None
    spaces: tuple[Space, Space] | None = None
    # The first parts of the keys in its `state_dict` when it was made. Others were attached later.
    own_parts: frozenset[str] | None = None
    attached: State = field(default_factory=dict)  # saved weights whose module isn't there yet


def provenance_of(policy: object) -> Provenance:
    found = getattr(policy, "provenance", None)
    return found if isinstance(found, Provenance) else Provenance()
