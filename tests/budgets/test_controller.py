"""The controller, on a simulated machine with a queue and a temperature."""

import random
from itertools import groupby

import pytest

from vinotap_service.budgets.controller import Controller
from vinotap_service.budgets.sensors import Reading, Sensors

SPEEDS = {16: 1, 12: 1.2, 8: 1.45}


def simulate(phases, seed):
    """Each phase is seconds, load as a share of rank 16's capacity, and the room's heat. Gives each one's ranks."""
    rng, controller, backlog, temperature = random.Random(seed), Controller(list(SPEEDS)), 0, 50
    for seconds, load, heat in phases:
        ranks = []
        for _ in range(seconds):
            speed, arrivals = SPEEDS[controller.recommended_rank], load * rng.uniform(0.7, 1.3)
            done = min(backlog + arrivals, speed)
            backlog = min(backlog + arrivals - done, 30)  # admission bounds the queue
            temperature += (heat + 40 * done / speed - temperature) / 20
            pressure = Reading(temperature_celsius=temperature + rng.uniform(-1, 1)).pressure
            controller.update(backlog / speed, pressure, done, 1)
            ranks.append(controller.recommended_rank)
        yield ranks


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("load", "heat"), [(1.1, 30), (1.35, 30), (3, 30), (0.5, 72), (0.8, 62), (0.3, 90)])
def test_it_settles_does_not_oscillate_and_returns_to_full_rank(load, heat, seed):
    calm, strained, after = simulate([(200, 0.5, 30), (900, load, heat), (200, 0.3, 30)], seed)
    assert set(calm) == {16}
    assert strained == sorted(strained, reverse=True)
    assert len(set(strained[-600:])) == 1
    assert strained[-1] < 16
    assert [rank for rank, _ in groupby(after)] == sorted(set(after))
    assert set(after[-60:]) == {16}


def test_a_short_burst_changes_nothing():
    assert {rank for ranks in simulate([(50, 0.5, 30), (2, 2, 30), (50, 0.2, 30)], 0) for rank in ranks} == {16}


def test_pressure_is_the_worst_reading_and_our_own_work_is_none_of_it():
    assert Reading(cpu_percent=100, memory_percent=50, battery_percent=5, on_battery=False).pressure == 0
    assert Reading(other_cpu_percent=50, battery_percent=10, on_battery=True).pressure == 0.75
    sensors = Sensors()
    sensors.read()
    sum(range(20_000_000))
    reading = sensors.read()
    assert reading.other_cpu_percent < reading.cpu_percent
