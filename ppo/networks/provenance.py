"""What a checkpoint says about a policy, beside its weights."""

from dataclasses import dataclass, field

from ppo.interfaces import Settings


@dataclass
class Provenance:
    architecture: Settings = field(default_factory=dict)  # the keywords that make it again
    run_settings: Settings | None = None  # of the run that trained it
    needs_mask: bool = False  # whether it learned with action masks
    from_file: bool = False  # so that the code which its settings name is a stranger's


def provenance_of(policy: object) -> Provenance:
    found = getattr(policy, "provenance", None)
    return found if isinstance(found, Provenance) else Provenance()
