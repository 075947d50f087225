"""Reads the machine, and scores the pressure on it."""

import time
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from vinotap_service.processes import children


@dataclass(frozen=True, slots=True)
class Reading:
    """Mirrors Sensors in status.proto."""

    cpu_percent: float = 0
    other_cpu_percent: float = 0
    memory_percent: float = 0
    temperature_celsius: float | None = None
    battery_percent: float | None = None
    on_battery: bool | None = None

    @property
    def pressure(self) -> float:
        return max(
            _ramp(self.other_cpu_percent, 10, 90),
            _ramp(self.memory_percent, 85, 100),
            _ramp(self.temperature_celsius or 0, 75, 100),
            _ramp(self.battery_percent or 0, 40, 0) if self.on_battery else 0,
        )


@dataclass
class Sensors:
    """CPU shares cover the time since the reading before."""

    _read_at: float = field(default_factory=time.monotonic)
    _own_seconds: dict[int, float] = field(default_factory=dict)

    def read(self) -> Reading:
        before, self._own_seconds = self._own_seconds, _cpu_seconds_by_process()
        own_seconds = sum(seconds - before.get(pid, 0) for pid, seconds in self._own_seconds.items())
        elapsed, self._read_at = time.monotonic() - self._read_at, time.monotonic()
        busy, own = psutil.cpu_percent(), 100 * own_seconds / elapsed / (psutil.cpu_count() or 1)
        temperature = battery = None
        with suppress(OSError, AttributeError):  # no such sensors, or none on this system
            groups = psutil.sensors_temperatures().values()
            temperature = max((sensor.current for group in groups for sensor in group), default=None)
        with suppress(OSError, AttributeError):
            battery = psutil.sensors_battery()
        charge = (battery.percent, battery.power_plugged is False) if battery else (None, None)
        return Reading(busy, max(busy - own, 0), psutil.virtual_memory().percent, temperature, *charge)


def _cpu_seconds_by_process() -> dict[int, float]:
    seconds = {}
    for process in children.family():
        with suppress(psutil.Error):
            seconds[process.pid] = sum(process.cpu_times()[:2])
    return seconds


def _ramp(value: float, calm: float, dire: float) -> float:
    return min(max((value - calm) / (dire - calm), 0), 1)
