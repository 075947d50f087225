"""A real model beside llama.cpp and its forks. The workloads are short, since a token of a 1.7B model takes long."""

from tests.benchmarks import bandwidth, prompts
from tests.benchmarks.contenders import FOLDER, Using
from tests.benchmarks.field import ON_OPENVINO
from tests.benchmarks.race import DRAFTING, LLAMA_CPP, OURS, compare, prefill, race, streams, writing
from tests.benchmarks.report import show, show_ratio

CHAT, PROMPT, STREAMS = "chat answers", "a prompt of 512", "{} streams of 8 in and 16 out"

_SAMPLING, _PEER_DRAFTING = f"{DRAFTING} at 0.8", f"{LLAMA_CPP} with the draft"


def _against_all(field, title, peers, workload_of, rounds):
    contenders = {OURS: field.plain, ON_OPENVINO: field.on_openvino, **peers}
    rates = race(f"{field.heading}: {title}", contenders, workload_of, rounds)
    compare(rates, OURS, peers)
    compare(rates, OURS, [ON_OPENVINO])
    return rates


def one_stream(field, rounds, new_tokens=40):
    def workload_of(index):
        def measure(contender):
            if contender is field.plain:
                limits.append(bandwidth.measure())
            return writing(prompts.questions(field.model, index)[:1], new_tokens)(contender)

        return measure

    limits = []
    rates = _against_all(field, "one stream, no speculation", field.peers, workload_of, rounds)
    show("memory bandwidth", limits, "GB/s")
    show_ratio(f"{OURS}'s share of it", [rate * field.weight_bytes / 1e9 for rate in rates[OURS]], limits)


def chat(field, rounds):
    def workload_of(index):
        asked = prompts.questions(field.model, index)
        # Plain decoding is as fast on any text, so part of one answer measures it.
        guessed, plain = writing(asked, 80), writing(asked[:1], 40)
        return lambda contender: (guessed if contender in drafting.values() else plain)(contender)

    drafting = {
        DRAFTING: field.drafting,
        _SAMPLING: Using(field.drafting, temperature=0.8, seed=1),
        _PEER_DRAFTING: Using(field.llama_cpp, draft=True),
    }
    rates = race(f"{field.heading}: {CHAT}", {**drafting, OURS: field.plain, **field.peers}, workload_of, rounds)
    for name in DRAFTING, _SAMPLING:
        compare(rates, name, field.peers)
        compare(rates, name, [OURS])
    compare(rates, DRAFTING, [_PEER_DRAFTING])


def misses(field, rounds):
    """Only rare tokens, which the draft's vocabulary lacks, and no repeats. Heat alone fails: it shares the noise."""

    def workload_of(index):
        measure = writing(prompts.questions(field.model, index)[:1], 128)
        rare = dict.fromkeys(range(40_000, 44_000), 100)
        sampling = {"logit_bias": rare, "repetition_penalty": 100, "temperature": 2, "seed": index}
        return lambda contender: measure(Using(contender, **sampling))

    contenders = {DRAFTING: field.drafting, OURS: field.plain}
    title = f"{field.heading}: text that cannot be guessed"
    compare(race(title, contenders, workload_of, 3 * rounds), DRAFTING, [OURS])  # the difference is small


def prompt(field, rounds):
    _against_all(field, PROMPT, field.peers, lambda _: prefill(512), rounds)


def many_streams(field, rounds, count):
    _against_all(field, STREAMS.format(count), {LLAMA_CPP: field.llama_cpp}, lambda _: streams(count, 8, 16), rounds)


def long_context(field, rounds):
    """vinotap keeps the prompt in its prefix cache and llama.cpp in a file, but a llama-bench computes it each time."""
    # The values in a KV cache do not affect speed, so one file serves all weight formats and instruction sets.
    kv_file = str(FOLDER / f"{field.model.replace('/', '--')}-4000.kv")
    contenders = {OURS: field.plain, **field.peers, LLAMA_CPP: Using(field.llama_cpp, kv_file=kv_file)}
    workload = writing([prompts.prose(field.model, 4000)], 24)
    title = f"{field.heading}: one stream at a context of 4,000"
    compare(race(title, contenders, lambda _: workload, rounds, once=field.llama_benches), OURS, field.peers)
