"""Take up stored settings again, whose secrets were left out of the file."""

import json
from collections.abc import Mapping

from ppo.config.settings import flag
from ppo.errors import InputError
from ppo.interfaces import Settings
from ppo.redaction import SECRET, missing_secrets, with_secrets


def over(stored: Settings, given: Settings) -> Settings:
    """Each setting that is given replaces the stored one, or gives it back its secrets."""
    return stored | {name: with_secrets(stored.get(name), value) for name, value in given.items()}


def require_secrets(settings: Mapping[str, object]) -> None:
    for name, value in settings.items():
        if missing := missing_secrets(value, name):
            example = json.dumps(dict.fromkeys(missing, "..."))
            way = (
                f", as in {flag(name)} '{example}'"
                if name.endswith("kwargs")
                else f" in {flag(name)}"
            )
            raise InputError(
                f"{name} had a secret, which was saved as {SECRET}: {', '.join(missing)}.\n"
                f"Give it again{way}."
            )
