"""How many of a folder's JSON Schemas are accepted, and whether random answers under their grammars are valid."""

import argparse
import json
import random
import time
from collections import Counter
from pathlib import Path

import numpy as np

from tests.support.schema_walks import Walker, faults
from vinotap_service.chat.formats.calls import Tool
from vinotap_service.chat.formats.hermes import HermesFormat
from vinotap_service.chat.grammar import CallRule
from vinotap_service.errors import RequestError


def judge(walker, path, walks, seed):
    """Yields what happened to one schema: the name of a count, and a detail if it is worth showing."""
    text = path.read_text()
    yield "schemas", ""
    try:
        walker.compiler.write(None, CallRule(HermesFormat(), (Tool("f", "", text),), required=True, several=False))
        yield "accepted as a tool that is not strict", ""
    except RequestError as error:
        yield "refused as a tool", error
    try:
        began = time.monotonic()
        guide = walker.guide(walker.grammar(schema := json.loads(text)))
        yield "accepted as a response format", ""
        if (seconds := time.monotonic() - began) > 5:
            yield "slower than 5 s", f"{seconds:.0f} s"
    except RequestError as error:
        yield "refused as a response format", error
        return
    for index in range(walks):
        try:
            answer = walker.walk(guide, np.random.default_rng([seed, index]))
        except RequestError as error:
            yield "answers that ended in an error", error
            continue
        if answer is None:
            yield "answers that did not end", ""
            continue
        try:
            found = faults(schema, answer)
        except Exception as error:  # such as a pattern that Python cannot read
            yield "answers that jsonschema could not judge", repr(error)[:100]
        else:
            yield ("invalid answers", f"{found[0]} in {answer[:300]!r}") if found else ("valid answers", "")


def main():
    parser = argparse.ArgumentParser("python -m tests.benchmarks.schemas", description=__doc__)
    parser.add_argument("folder", type=Path, help="searched for *.json, in its subfolders too")
    parser.add_argument("--sample", type=int, default=1000, help="schemas, drawn from all with equal chances")
    parser.add_argument("--walks", type=int, default=3, help="answers for each schema")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.rglob("*.json"))
    walker, counts = Walker(), Counter()
    for number, path in enumerate(random.Random(arguments.seed).sample(paths, min(arguments.sample, len(paths)))):
        for outcome, detail in judge(walker, path, arguments.walks, number):
            counts[outcome] += 1
            if detail:
                print(f"{path.relative_to(arguments.folder)}: {outcome}: {detail}", flush=True)
    for outcome, count in counts.items():
        print(f"{count:6} {outcome}" + (f" ({count / counts['schemas']:.1%})" if "accepted" in outcome else ""))


if __name__ == "__main__":
    main()
