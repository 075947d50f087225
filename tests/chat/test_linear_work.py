"""Work that must grow in proportion to its input. It is counted in lines of Python, not timed."""

import sys
from dataclasses import fields

import pytest

from vinotap_service.chat.fitting import steps_of, with_roles_shown
from vinotap_service.chat.formats.calls import ToolCall
from vinotap_service.chat.messages import Message
from vinotap_service.chat.probing import Abilities
from vinotap_service.chat.reply.stops import StopFilter


def abilities(value):
    return Abilities(**{field.name: value for field in fields(Abilities)})


def lines_run(work, *arguments):
    count, before = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        work(*arguments)
    finally:
        sys.settrace(before)
    return count


def pair_by_name(count):
    calls = tuple(ToolCall("", f"f{n}", "{}") for n in range(count))
    results = [Message("tool", (call.name,), call.name) for call in reversed(calls)]
    [(_, paired)] = steps_of([Message("assistant", (), tool_calls=calls), *results], abilities(True))
    assert [one.content[0] for one in paired] == [call.name for call in calls]


def pair_by_order(count):
    calls = tuple(ToolCall("", f"f{n}", "{}") for n in range(count))
    results = [Message("tool", (str(n),)) for n in range(count + 1)]
    [(_, paired)] = steps_of([Message("assistant", (), tool_calls=calls), *results], abilities(True))
    assert [(one.name, *one.content) for one in paired] == [(f"f{min(n, count - 1)}", str(n)) for n in range(count + 1)]


def fold_system_messages(count):
    question, notes = Message("user", ("Hi",)), [Message("system", (str(n),)) for n in range(count)]
    [merged] = with_roles_shown([question, *notes], abilities(False), has_tools=False)
    assert "".join(merged.content).split("\n") == ["Hi", *map(str, range(count))]


def nearly_match_stop_strings(count):
    stops = StopFilter([" " * count + f"x{n}" for n in range(count // 8)])
    assert stops.push(" " * count) + stops.push("y") == " " * count + "y"


@pytest.mark.parametrize("work", [pair_by_name, pair_by_order, fold_system_messages, nearly_match_stop_strings])
def test_four_times_the_input_is_four_times_the_work(work):
    assert lines_run(work, 400) < 5 * lines_run(work, 100)
