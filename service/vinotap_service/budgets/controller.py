"""A PID controller that turns queue delay and pressure into a recommended rank."""

_TARGET_DELAY_SECONDS, _TARGET_PRESSURE = 2.0, 0.6
_PROPORTIONAL, _INTEGRAL, _DERIVATIVE = 0.2, 0.05, 0.1
_SMOOTHING_SECONDS = 3
_CALM = -0.6  # the error below which the integral unwinds; between that and 0 it holds
_SPARE_DEMAND = 0.6
_HYSTERESIS = 0.75  # of the distance between two ranks
_DWELL_SECONDS = 10


class Controller:
    def __init__(self, ranks: list[int]) -> None:
        """`ranks` are those that it may recommend, highest first."""
        self.error = -1.0
        self.integral = self.output = 0.0
        self._ranks = ranks
        self._level = 0
        self._dwelt = float(_DWELL_SECONDS)

    @property
    def recommended_rank(self) -> int:
        return self._ranks[self._level]

    def update(self, queue_delay: float, pressure: float, demand: float, seconds: float) -> None:
        """`demand` is the share of the time that the present work would fill at full rank."""
        measured = min(max(queue_delay / _TARGET_DELAY_SECONDS, pressure / _TARGET_PRESSURE) - 1, 1)
        change = (measured - self.error) * min(seconds / _SMOOTHING_SECONDS, 1)
        self.error += change
        # An empty queue alone is no reason to go back up: it may be empty only because the rank is low.
        if self.error > 0 or (self.error < _CALM and demand < _SPARE_DEMAND):
            self.integral = _unit(self.integral + _INTEGRAL * self.error * seconds)
        alarm = _PROPORTIONAL * self.error + _DERIVATIVE * change / seconds if self.error > 0 else 0
        self.output = _unit(self.integral + alarm)
        self._dwelt += seconds
        distance = self.output * (len(self._ranks) - 1) - self._level
        if abs(distance) > _HYSTERESIS and self._dwelt >= _DWELL_SECONDS:
            self._level, self._dwelt = self._level + (1 if distance > 0 else -1), 0
            # Move the integral to the new level, or the rank would go back up as soon as the load fell.
            self.integral = self._level / (len(self._ranks) - 1)


def _unit(value: float) -> float:
    return min(max(value, 0), 1)
