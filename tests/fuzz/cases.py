"""Seeded cases for the fuzz tests. FUZZ_SEED changes them, and FUZZ_SCALE multiplies their number."""

import os
import random
import sys

SEED, SCALE = os.environ.get("FUZZ_SEED", "0"), float(os.environ.get("FUZZ_SCALE", "1"))

_AWKWARD = [*"ab 1\n\t\"'\\/{}[](),:=<>%", "é", "🐢", "\0", "\u2028", "None", "true", "\\u00e9", "1e5"]


def fuzz(count, make, check):
    """Calls `check(make(rng))` for each case, and gives the results. A failure names its seed and its input."""
    results = []
    for number in range(max(round(count * SCALE), count)):
        case = make(random.Random(f"{SEED} {number}"))
        try:
            results.append(check(case))
        except BaseException as error:  # a timeout too
            error.add_note(f"FUZZ_SEED={SEED} FUZZ_SCALE={SCALE:g}, case {number}: {case!r}")
            raise
    return results


def text(rng, most=6):
    return "".join(rng.choices(_AWKWARD, k=rng.randint(0, most)))


def json_value(rng, depth=3):
    match rng.randrange(5 if depth else 3):
        case 0:
            return rng.choice([None, True, False, 0, -1, 2**70, 0.5, -1.5e30, 1e-7])
        case 1 | 2:
            return text(rng)
        case 3:
            return [json_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return json_object(rng, depth)


def json_object(rng, depth=3):
    return {text(rng, 3): json_value(rng, depth - 1) for _ in range(rng.randrange(4))}


def damaged(rng, data, junk):
    """Text or bytes with up to four stretches replaced by junk, by nothing, or by another stretch."""
    for _ in range(rng.randint(0, 4)):
        at, other = rng.randint(0, len(data)), rng.randint(0, len(data))
        new = rng.choice([rng.choice(junk), rng.choice(junk), data[:0], data[other : other + rng.randrange(40)]])
        data = data[:at] + new + data[at + rng.choice([0, 0, 1, len(new), len(new), 5, 10_000]) :]
    return data


def chunks(rng, data):
    cuts = sorted(rng.randint(0, len(data)) for _ in range(rng.randrange(8)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def calls_made_by(function, *arguments):
    """Counts calls of built-ins: a measure of work that, unlike time, is the same in every run.

    Python's own calls would include each resumed generator, of which a parser has two for each level of nesting.
    """
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event == "c_call"

    sys.setprofile(note)
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return count
