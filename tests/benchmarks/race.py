"""Contenders take turns at the same work. A workload is a function from a contender to its tokens/s."""

import random
import time
from statistics import median

from tests.benchmarks.load import random_tokens
from tests.benchmarks.report import note, section, show, show_ratio

OURS, LLAMA_CPP = "vinotap", "llama.cpp"
BY_GRPC, DRAFTING = f"{OURS}, gRPC", f"{OURS} with the draft"


def writing(prompts, new_tokens):
    """The rate after the first token, over one reply after another."""

    def measure(contender):
        runs = [contender.run([prompt], new_tokens) for prompt in prompts]
        assert all(run.tokens == new_tokens for run in runs)
        return len(runs) * (new_tokens - 1) / sum(run.total - run.first for run in runs)

    return measure


def prefill(length):
    prompt = random_tokens(length)
    return lambda contender: length / contender.run([prompt], 1).total


def batches(batches_of_prompts, new_tokens):
    """The rate over all of the time, prompts included."""

    def measure(contender):
        runs = [contender.run(prompts, new_tokens) for prompts in batches_of_prompts]
        assert [run.tokens for run in runs] == [new_tokens * len(prompts) for prompts in batches_of_prompts]
        return sum(run.tokens for run in runs) / sum(run.total for run in runs)

    return measure


def streams(count, prompt_tokens, new_tokens):
    return batches([[random_tokens(prompt_tokens) for _ in range(count)]], new_tokens)


def warmed_up(contender):
    """The first steps page in the weights. A few tokens do that as well as a whole round."""
    contender.run([random_tokens(8)], 4)
    return contender


def race(title, contenders, workload_of, rounds, once=()):
    """Returns each one's rates. `workload_of` takes a round's number. Those in `once` run in the middle round only."""
    section(title)
    rates = {name: [] for name in contenders}
    for index in range(rounds):
        # Two faces of one server must not find each other's prompts in its cache.
        shared, own = workload_of(index), workload_of(rounds + index)
        for name in random.Random(index).sample(list(contenders), len(contenders)):
            if name not in once or index == rounds // 2:
                rates[name].append((own if name == BY_GRPC else shared)(contenders[name]))
                time.sleep(0.05)  # its threads spin a while
    for name, values in rates.items():
        show(name, values, "tokens/s")
    if once:
        note("measured in one round only", ", ".join(once))
    return {name: values * rounds if name in once else values for name, values in rates.items()}


def compare(rates, ours, peers):
    """The faster peer is the one with the higher median: the best of each round would gain from noise."""
    for name in peers:
        show_ratio(f"{ours} / {name}", rates[ours], rates[name])
    if len(peers) > 1:
        show_ratio(f"{ours} / the faster peer", rates[ours], max((rates[name] for name in peers), key=median))
