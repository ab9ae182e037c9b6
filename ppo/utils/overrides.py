"""Whether an object's methods are still those that this package or torch gave it."""

from collections.abc import Iterable


def overridden(thing: object, names: Iterable[str]) -> str | None:
    """The first of these methods that a subclass, an assignment or a patch has replaced."""
    for name in names:
        method = getattr(thing, name)
        is_stock = getattr(method, "__module__", "").startswith(("ppo.", "torch.nn."))
        is_bound = getattr(method, "__self__", None) is thing
        if not (is_stock and is_bound) or hasattr(method, "__wrapped__"):
            return name
    return None
