"""A checkpoint may come from a stranger, so code that it names is imported only when asked."""

from ppo.errors import InputError
from ppo.interfaces import Settings
from ppo.storage.loaders import OWN_CODE
from ppo.utils.importing import PLACEHOLDER


def named_code(settings: Settings, for_training: bool = False) -> dict[str, str]:
    """The settings whose use would import something, with what they name."""
    arguments = settings.get("policy_kwargs")
    inner = arguments.get("encoder") if isinstance(arguments, dict) else None
    names = {
        "env": settings.get("env") if ":" in str(settings.get("env")) else None,
        "wrapper": ", ".join(map(str, settings.get("wrapper") or ())),
        "policy": settings.get("policy"),
        "encoder": settings.get("encoder"),
        "policy_kwargs": inner if ":" in str(inner) else None,
        "reward": None if settings.get("reward") == "env" else settings.get("reward"),
    }
    if for_training:
        names["eval_env"] = named_code({"env": settings.get("eval_env")}).get("env")
        names["learner"] = settings.get("learner")
        names["callback"] = ", ".join(map(str, settings.get("callback") or ()))
    return {key: str(name) for key, name in names.items() if name and str(name) not in OWN_CODE}


def require_trust(key: str, name: str, trust: bool) -> None:
    if name.startswith(PLACEHOLDER):
        raise InputError(f"the checkpoint's {key} was {name}, an object: pass it again as `{key}`.")
    if not trust and name not in OWN_CODE:
        again = f"--{key}" if key in ("env", "policy") else f"{key}= in Python"
        raise InputError(
            f"the checkpoint's {key} is code, {name!r}, and importing it would run it.\n"
            f"Pass --trust (trust=True) if you trust it, or name it yourself with {again}."
        )
