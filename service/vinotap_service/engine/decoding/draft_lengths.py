"""How many guesses a step should check, by what steps have been measured to cost."""

from collections import Counter
from itertools import accumulate

from vinotap_service.engine.decoding.acceptance import Guess
from vinotap_service.engine.runner import MAX_DRAFT_ROWS

_SIZES = (1, 2, 3, 5, 7, 11, 15, 19, MAX_DRAFT_ROWS)
_HOPELESS = 0.05
_MARGIN = 1.05  # the least predicted speedup, since acceptance rates are only estimates


class DraftLengths:
    """Costs are in plain steps: those of as many sequences without drafts."""

    def __init__(self) -> None:
        self.plain_seconds: dict[int, float] = {}  # by the number of sequences
        # By that number and the drafts' size. It is not linear: rows are nearly free while memory is the limit.
        self._costs: dict[tuple[int, int], float] = {}
        self._scales: dict[int, float] = {}  # the measured cost relative to `_usual_surcharge`

    def choose(self, guesses: list[Guess], spare_rows: int, spent: float = 0) -> list[int]:
        """Takes the likeliest tokens, as many as give the step its best rate. Guessing has cost `spent`."""
        batch = len(guesses)
        offers = sorted(((chance, i) for i, guess in enumerate(guesses) for chance in guess.chances), reverse=True)
        offers = [offer for offer in offers[: min(spare_rows, MAX_DRAFT_ROWS)] if offer[0] > _HOPELESS]
        gains = enumerate(accumulate(chance for chance, _ in offers), 1)
        rates = [
            batch * _MARGIN / (1 + spent),
            *((batch + gain) / (self.cost(batch, rows) + spent) for rows, gain in gains),
        ]
        taken = Counter(index for _, index in offers[: rates.index(max(rates))])
        return [taken[index] for index in range(batch)]

    def observe(self, batch: int, drafted: int, seconds: float) -> None:
        plain = self.plain_seconds.get(batch)
        # While drafts pay there are no plain steps, so a quicker step must also correct a slow first one.
        if not drafted or (plain and seconds < plain):
            self.plain_seconds[batch] = follow(plain, seconds)
        if drafted and plain:
            key, cost = (batch, _size_of(drafted)), self.cost(batch, drafted)
            measured = min(max(seconds / plain, 1), 1.5 * cost)
            self._costs[key] = cost = follow(cost, measured) if key in self._costs else measured
            self._scales[batch] = (cost - 1) / _usual_surcharge(batch, drafted)

    def cost(self, batch: int, rows: int) -> float:
        """No size costs more than a larger one, so a size that was measured at a bad moment is tried again."""
        untried = 1 + self._scales.get(batch, 1) * _usual_surcharge(batch, rows)
        larger = (self._costs[batch, size] for size in _SIZES if size > rows and (batch, size) in self._costs)
        return min([self._costs.get((batch, _size_of(rows)), untried), *larger])

    def row_cost(self, batch: int, rows: int) -> float:
        """Of one more row, smoothed over the next few."""
        more = min(rows + 4, MAX_DRAFT_ROWS)
        return max(0, self.cost(batch, more) - self.cost(batch, max(rows, 1))) / 4


def follow(known: float | None, measured: float) -> float:
    """A moving average. Each rise is bounded, since a stall must not pass for the usual cost."""
    return measured if known is None else known + 0.2 * (min(measured, 2 * known) - known)


def _usual_surcharge(batch: int, rows: int) -> float:
    return (3 + _size_of(rows) / 2) / (10 + batch)


def _size_of(rows: int) -> int:
    return next(size for size in _SIZES if size >= rows)
