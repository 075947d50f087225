"""vinotap beside llama.cpp, OpenVINO GenAI and optimum-intel, on the same weights. Each workload gives tokens/s."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import psutil

from tests.benchmarks.contenders import FOLDER, Gateway, Grpc, Peer, gguf, prepared
from tests.benchmarks.load import random_tokens
from tests.benchmarks.report import section, show, show_ratio
from tests.benchmarks.speculation import editing
from tests.support.models import TEXT_MODEL, checkpoint
from tests.support.servers import Server

OURS, PEERS = "vinotap", ("llama.cpp", "GenAI", "optimum-intel")


def writing(prompt, new_tokens):
    """The rate after the first token."""

    def measure(contender):
        run = contender.run([prompt], new_tokens)
        assert run.tokens == new_tokens
        return (new_tokens - 1) / (run.total - run.first)

    return measure


def batches(batches_of_prompts, new_tokens):
    """The rate over all of the time, prompts included."""

    def measure(contender):
        runs = [contender.run(prompts, new_tokens) for prompts in batches_of_prompts]
        assert [run.tokens for run in runs] == [new_tokens * len(prompts) for prompts in batches_of_prompts]
        return sum(run.tokens for run in runs) / sum(run.total for run in runs)

    return measure


def streams(count, prompt_tokens, new_tokens):
    return batches([[random_tokens(prompt_tokens) for _ in range(count)]], new_tokens)


def chat():
    """Each turn adds 64 tokens to the history. They are scripted, so that all contenders read the same."""
    history = random_tokens(640)
    return batches([[history[:end]] for end in range(64, 641, 64)], 16)


def race(title, contenders, workload, rounds):
    """`workload` makes a round's work. The order changes from round to round, and the first is a warm-up."""
    section(title)
    rates = {name: [] for name in contenders}
    for index in range(rounds + 1):
        # Two faces of one server must not find each other's prompts in its cache.
        shared, own = workload(2 * index), workload(2 * index + 1)
        for name in random.Random(index).sample(list(contenders), len(contenders)):
            rates[name].append((own if name == f"{OURS}, gRPC" else shared)(contenders[name]))
            time.sleep(0.05)  # its threads spin a while
    rates = {name: values[1:] for name, values in rates.items()}
    for name, values in rates.items():
        show(name, values, "tokens/s")
    for name in filter(rates.__contains__, PEERS):
        show_ratio(f"against {name}", rates[OURS], rates[name])
    return rates[OURS]


@contextmanager
def field(folder, gguf_file, peers):
    """Speculation is off, since random prompts get replies that only repeat."""
    scripts = {"llama.cpp": ("llama_cpp", gguf_file), "GenAI": ("genai", folder), "optimum-intel": ("optimum", folder)}
    with ExitStack() as stack:
        server = stack.enter_context(Server(folder, "--speculation", "false"))
        others = {name: stack.enter_context(Peer(*scripts[name])) for name in peers}
        yield {OURS: Gateway(server), f"{OURS}, gRPC": Grpc(server), **others}


def show_bandwidth(rates, folder):
    """A token reads all weights once, so the rate at which memory is read caps one plain stream."""
    parts = [np.ones(2**26, np.int64) for _ in range(psutil.cpu_count(logical=False))]
    speeds = []
    with ThreadPoolExecutor(len(parts)) as pool:
        for _ in rates:
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            speeds.append(sum(part.nbytes for part in parts) / (time.perf_counter() - start) / 1e9)
    show("memory bandwidth", speeds, "GB/s")
    size = (folder / "openvino_model.bin").stat().st_size / 1e9
    show_ratio("our share of it", [rate * size for rate in rates], speeds)


def small_model(rounds):
    folder = prepared(TEXT_MODEL)
    with field(folder, gguf(checkpoint(TEXT_MODEL), "135m", "Q8_0"), PEERS) as contenders:
        rates = race("135M, one stream", contenders, lambda _: writing(random_tokens(64), 96), rounds)
        show_bandwidth(rates, folder)
        race("135M, 16 streams", contenders, lambda _: streams(16, 128, 64), rounds)
        race("135M, a ten-turn chat", contenders, lambda _: chat(), rounds)
        with Server(folder) as server:
            contenders |= {OURS: Gateway(server), f"{OURS}, gRPC": Grpc(server)}
            edit = lambda index: writing(server.client.tokenize(editing(index)["prompt"]), 80)  # noqa: E731
            race("135M, editing a passage", contenders, edit, rounds)


def large_shape(rounds):
    source = _random_llama(FOLDER / "llama-1b")
    for weights, kind in (("int8", "Q8_0"), ("int4", "Q4_0")):
        folder = prepared(source, "--weights", weights)
        with field(folder, gguf(source, "1b", kind), PEERS[:1]) as contenders:
            del contenders[f"{OURS}, gRPC"]
            rates = race(f"1B {weights}, one stream", contenders, lambda _: writing(random_tokens(16), 24), rounds)
            show_bandwidth(rates, folder)
            race(f"1B {weights}, 16 streams", contenders, lambda _: streams(16, 16, 16), rounds)


def _random_llama(folder):
    """The layers of Llama 3.2 1B, with SmolLM2's vocabulary."""
    if not (folder / "tokenizer.json").exists():
        import torch
        import transformers

        sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 49152}
        config = transformers.LlamaConfig(**sizes, num_key_value_heads=8, tie_word_embeddings=True)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(checkpoint(TEXT_MODEL)).save_pretrained(folder)
    return folder
