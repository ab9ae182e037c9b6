"""For a way that is quicker on an idle machine, and slower on a busy one."""


class Backoff:
    """Each time that the way doesn't pay, twice as many turns are skipped, up to `most`."""

    def __init__(self, most: int) -> None:
        self._most, self._penalty, self._skips = most, 0, 0

    def skips_turn(self) -> bool:
        skips, self._skips = self._skips, max(0, self._skips - 1)
        return skips > 0

    def note(self, has_paid: bool) -> None:
        if has_paid:
            self._penalty //= 2
        else:
            self._skips, self._penalty = self._penalty, min(2 * self._penalty + 1, self._most)
