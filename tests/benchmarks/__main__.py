"""Measures speed and memory. Run it on an idle machine: `make bench`."""

import argparse
import signal
import time
from functools import partial
from itertools import product

from tests.benchmarks import (
    agents,
    cache_groups,
    chart,
    deadlines,
    distance,
    documents,
    encoders,
    entropy,
    fairness,
    fallback,
    grammars,
    hostile,
    hosting,
    libraries,
    page,
    pictures,
    ranks,
    reading,
    refusals,
    report,
    serving,
    speculation,
    speech,
    speeds,
    suggesting,
)
from tests.benchmarks.contenders import FOLDER
from tests.benchmarks.field import GGUF_KINDS, ISA_LIMITS, Field, heading
from tests.benchmarks.race import LLAMA_CPP
from tests.support.models import LARGE_MODEL, TEXT_MODEL
from tests.support.needs import ROOT

RESULTS = FOLDER / "results.json"

# Each runs on --model, for every --weights and --isa. The distance is first, while no server holds memory.
LARGE = {
    "distance": distance.from_float32,
    "plain": speeds.one_stream,
    "chat": speeds.chat,
    "misses": speeds.misses,
    "prompt": speeds.prompt,
    "4-streams": partial(speeds.many_streams, count=4),
    "16-streams": partial(speeds.many_streams, count=16),
    "context": speeds.long_context,
    "schema": grammars.one_stream,
}
OTHERS = {
    "peers": libraries.on_the_same_weights,
    "picture": pictures.against_optimum,
    "picture-release": pictures.against_the_release,
    "speculation": speculation.on_against_off,
    "history": serving.next_turn,
    "sampling": serving.sampling,
    "smoothness": serving.smoothness,
    "scale": serving.ten_times,
    "grammar": grammars.against_free,
    "tools": agents.tool_tasks,
    "frameworks": agents.frameworks,
    "reading": reading.by_detail,
    "suggestion": suggesting.after_one_more_word,
    "page": page.long_conversation,
    "entropy": entropy.speed,
    "stories": entropy.quality,
    "ranks": ranks.by_rank,
    "calibration": ranks.fitted_on_the_manual,
    "deadlines": deadlines.under_overload,
    "one-deadline": fairness.one_deadline,
    "tenants": fairness.two_tenants,
    "editor": fairness.beside_an_editor,
    "hostile": hostile.beside_each_sender,
    "refusals": refusals.past_each_limit,
    "release": hosting.speed_against_the_release,
    "release-memory": hosting.memory_against_the_release,
    "sharing": hosting.two_models,
    "reloads": hosting.reloads,
    "memory": pictures.peak_memory,
    "start": pictures.warm_start,
    "state": cache_groups.recurrent_state,
    "windows": cache_groups.sliding_windows,
    "fallback": fallback.long_prompt,
    "encoders": encoders.against_libraries,
    "encoders-scale": encoders.ten_times,
    "bulk": encoders.beside_a_chat,
    "speech": speech.against_libraries,
    "speech-sharing": speech.beside_a_chat,
    "documents": documents.ten_times,
}


def parse():
    parser = argparse.ArgumentParser("python -m tests.benchmarks", description=__doc__)
    add, names = parser.add_argument, ["large", *LARGE, "small", *OTHERS]
    groups = f"`large` stands for {', '.join(LARGE)}; `small` is one plain stream of SmolLM2-135M in int8"
    add("--only", nargs="+", choices=names, default=names, metavar="NAME", help=f"of {', '.join(names)}. {groups}")
    add("--rounds", type=int, default=5)
    add("--model", default=LARGE_MODEL, help="for `large`: a Llama on Hugging Face with SmolLM2's tokenizer")
    add("--weights", nargs="+", choices=GGUF_KINDS, default=list(GGUF_KINDS))
    add(
        "--isa", nargs="+", choices=ISA_LIMITS, default=list(ISA_LIMITS), help="all of this CPU's instructions, or AVX2"
    )
    add("--llama-bench", metavar="COMMAND", help="one more peer: the path of any llama-bench, and its arguments")
    add("--llama-bench-avx2", metavar="COMMAND", help="the same, built for AVX2")
    add("--llama-bench-name", metavar="NAME", default="llama-bench", help="its name in the results")
    arguments = parser.parse_args()
    if arguments.llama_bench_name == LLAMA_CPP:
        parser.error(f"{LLAMA_CPP} is the name of the built-in peer")
    return arguments


def run(benchmark, *arguments):
    start = time.monotonic()
    benchmark(*arguments)
    report.save(RESULTS)
    print(f"  (took {time.monotonic() - start:.0f} s)", flush=True)


def run_on_field(arguments, model, weights, isa, benchmarks, rounds):
    command = arguments.llama_bench if isa == "native" else arguments.llama_bench_avx2
    with Field(model, weights, isa, {arguments.llama_bench_name: command} if command else {}) as field:
        for benchmark in benchmarks:
            run(benchmark, field, rounds)
        field.show_instructions()


def main(arguments):
    print(report.hardware())
    only, rounds = arguments.only, arguments.rounds
    large = [benchmark for name, benchmark in LARGE.items() if name in only or "large" in only]
    for isa, weights in product(arguments.isa, arguments.weights):
        run_on_field(arguments, arguments.model, weights, isa, large, rounds)
    sections, headings = report.save(RESULTS), [heading(LARGE_MODEL, weights) for weights in GGUF_KINDS]
    if large and arguments.model == LARGE_MODEL and chart.can_draw(sections, headings):
        (ROOT / "docs/speed.svg").write_text(chart.draw(sections, headings))
    for isa in arguments.isa if "small" in only else ():
        # Its rounds are short, and so noisier.
        run_on_field(arguments, TEXT_MODEL, "int8", isa, [partial(speeds.one_stream, new_tokens=128)], 3 * rounds)
    for name in filter(OTHERS.__contains__, only):
        run(OTHERS[name], rounds)
    report.save(RESULTS)
    print(f"Every run is in {RESULTS}")


if __name__ == "__main__":  # the process that exports tiny models imports this file
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    main(parse())
