"""A run's teacher. Its checkpoints hold a copy, since the teacher's own run may go on, or go."""

from pathlib import Path

from ppo.errors import InputError
from ppo.interfaces import State, UserCode
from ppo.nn.provenance import spaces_of
from ppo.runs.callbacks import StockCallback
from ppo.runs.run import Run
from ppo.runs.spec import RunSpec
from ppo.storage.checkpoint import describe_policy, from_content, load
from ppo.storage.own_runs import is_own_run
from ppo.utils.importing import PLACEHOLDER


def teacher_of(spec: RunSpec, device: str) -> UserCode:
    given = spec.config.teacher
    if not isinstance(given, str):
        return given.policy if isinstance(given, Run) else given
    is_same = spec.resumed and "teacher" not in spec.changed
    kept = spec.resumed["training"].get("teacher") if spec.resumed and is_same else None
    try:
        if kept:
            folder = Path(given).parent if given.endswith(".safetensors") else Path(given)
            return from_content(kept | {"is_own": is_own_run(folder, kept)}, given).to(device)
        if given.startswith(PLACEHOLDER):
            raise InputError(f"it was an object in a Python program, {given}, and is not saved.")
        return load(given).to(device)
    except InputError as error:
        raise InputError(
            f"the teacher can't be loaded: {str(error).splitlines()[0]}\nName a run or a file, or "
            "in Python pass the policy, as in teacher=ppo.load(path, trust=True)."
        ) from None


class KeptTeacher(StockCallback):
    def __init__(self, teacher: UserCode) -> None:
        self._content = describe_policy(teacher) if spaces_of(teacher) else None

    def state_dict(self) -> State:
        return {"teacher": self._content}
