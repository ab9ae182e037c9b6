"""The processes that train one policy together, as `torchrun` starts them."""

import atexit
import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from ppo.errors import RunError
from ppo.utils.machine import available_cores
from ppo.utils.process_group import ProcessGroup, T

if TYPE_CHECKING:
    from torch import Tensor

LONGEST_WORK = timedelta(days=7)


class RankLostError(RunError):
    """Another rank has ended, or can't be reached."""


class TorchProcessGroup(ProcessGroup):
    def __init__(self) -> None:
        import torch.distributed

        self._dist = torch.distributed
        self.rank, self.size = self._dist.get_rank(), self._dist.get_world_size()

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        with self._talking():
            self._dist.all_gather_object(values, value)
        return values

    def gather_at_first(self, value: T) -> list[T]:
        values: Any = None if self.rank else [None] * self.size
        with self._talking():
            self._dist.gather_object(value, values, dst=0)
        return values or []

    def share(self, value: T) -> T:
        box = [value]
        with self._talking():
            self._dist.broadcast_object_list(box, src=0)
        return box[0] if self.rank else value

    def add_up(self, tensor: "Tensor") -> None:
        with self._talking():
            self._dist.all_reduce(tensor)

    @contextlib.contextmanager
    def waiting_for_all(self) -> Iterator[None]:
        """In a group apart, with a longer timeout. A rank that ends is still missed at once."""
        with self._talking():
            group = self._dist.new_group(backend="gloo", timeout=LONGEST_WORK)
        try:
            yield
            with self._talking():
                self._dist.barrier(group)
        finally:
            self._dist.destroy_process_group(group)

    def cores(self) -> int:
        return max(1, available_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))

    def device(self, name: str) -> str:
        return f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            reason = str(error).rpartition("] ")[2].partition(". ")[0].strip()
            raise RankLostError(f"rank {self.rank} lost another rank: {reason:.200}.") from None


def is_launched() -> bool:
    """Whether this process is one of several ranks."""
    has_all = {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()
    return has_all and os.environ["WORLD_SIZE"] != "1"


def is_follower() -> bool:
    return is_launched() and os.environ["RANK"] != "0"


def join_group() -> ProcessGroup:
    """The group lasts as long as the process, so that a script can train more than once."""
    if not is_launched():
        return ProcessGroup()
    import torch.distributed

    if not torch.distributed.is_initialized():
        # torch loads this with its first optimizer. Loaded after the group is made, it would
        # hold the group in default arguments, and so keep its threads past `_leave_group`.
        import torch.distributed.nn

        has_nccl = torch.cuda.is_available() and torch.distributed.is_nccl_available()
        own_gpu = int(os.environ.get("LOCAL_RANK", 0))
        if has_nccl and own_gpu < torch.cuda.device_count():
            torch.cuda.set_device(own_gpu)  # else nccl, and a simulator's "cuda", take the first
        try:
            torch.distributed.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo")
        except (RuntimeError, ValueError) as error:
            raise RunError(
                f"rank {os.environ['RANK']} could not join the others: {error}\n"
                "On a machine with several networks, name one in GLOO_SOCKET_IFNAME."
            ) from None
        atexit.register(_leave_group)
    return TorchProcessGroup()


def _leave_group() -> None:
    """A gloo thread that frees a tensor while Python shuts down would abort the process."""
    import torch.distributed

    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
