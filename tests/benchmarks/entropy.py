"""Future-entropy sampling: its speed, and its variety against its coherence."""

import math
from itertools import combinations, product
from statistics import mean

from tests.benchmarks.load import stream, stream_together
from tests.benchmarks.report import section, show, show_ratio
from tests.support.api import user
from tests.support.models import TEXT_MODEL
from tests.support.servers import Server

JUDGE = "openai-community/gpt2"
HEROES = ["lighthouse keeper", "thief", "robot", "child", "widow", "sailor", "fox", "painter", "soldier", "cook"]
PLOTS = ("who finds a letter", "who gets lost", "who tells a lie", "on the last day of winter", "who comes home")
PROMPTS = [f"Write a story about a {hero} {plot}." for hero, plot in product(HEROES, PLOTS)]
SAMPLES, TOKENS = 3, 64
SAMPLERS = {
    "temperature 0.7": {"temperature": 0.7},
    "temperature 1": {"temperature": 1},
    "temperature 1, min_p 0.05": {"temperature": 1, "min_p": 0.05},
    "temperature 1.5, min_p 0.1": {"temperature": 1.5, "min_p": 0.1},
    "future entropy": {"temperature": 1, "future_entropy": {}},
}


def body(prompt, **options):
    return {"messages": [user(prompt)], "max_tokens": TOKENS, **options}


def speed(rounds):
    section("135M, one stream of a story at temperature 1")
    with Server(TEXT_MODEL) as server:
        server.ready()
        pairs = [
            [
                stream(server, **body(prompt, temperature=1, ignore_eos=True, **extra)).rate
                for extra in ({}, {"future_entropy": {}})
            ]
            for prompt in PROMPTS[: rounds + 1]
        ]
    plain, entropic = zip(*pairs[1:], strict=True)
    show("plain", plain, "tokens/s")
    show("future entropy", entropic, "tokens/s")
    show_ratio("share of the plain speed", entropic, plain)


def ngrams(text, length):
    words = text.lower().split()
    return list(zip(*(words[offset:] for offset in range(length)), strict=False))


def overlap(first, second):
    ours, theirs = set(ngrams(first, 2)), set(ngrams(second, 2))
    return len(ours & theirs) / max(len(ours | theirs), 1)


def perplexity(judge, texts):
    scores = [judge.client.generate_unary(text, max_tokens=0, echo=True, logprobs=True) for text in texts if text]
    return math.exp(-mean(one.token.logprob for score in scores for one in score.choices[0].logprobs[1:]))


def quality(rounds):
    with Server(TEXT_MODEL) as writer, Server(JUDGE, "--weights", "fp16") as judge:
        for name, options in SAMPLERS.items():
            section(f"135M, {name}: {SAMPLES} stories of {TOKENS} tokens for each of {len(PROMPTS)} prompts")
            bodies = [
                body(prompt, seed=seed, **options)
                for seed, prompt in enumerate(one for one in PROMPTS for _ in range(SAMPLES))
            ]
            judge.ready()
            texts = [
                one.text
                for at in range(0, len(bodies), 30)
                for one in stream_together(writer.ready(), bodies[at : at + 30])[1]
            ]
            for length in (2, 3):
                found = [gram for text in texts for gram in ngrams(text, length)]
                show(f"distinct {length}-grams", [100 * len(set(found)) / len(found)], "%")
            pairs = [pair for at in range(0, len(texts), SAMPLES) for pair in combinations(texts[at : at + SAMPLES], 2)]
            show("2-grams that two stories for one prompt share", [100 * mean(overlap(*pair) for pair in pairs)], "%")
            show("perplexity under GPT-2", [perplexity(judge, texts)])
