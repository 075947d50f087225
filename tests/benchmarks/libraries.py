"""SmolLM2-135M beside llama.cpp, OpenVINO GenAI and optimum-intel, and by gRPC beside the gateway."""

from contextlib import ExitStack

from tests.benchmarks.contenders import Gateway, Grpc, Peer, gguf, prepared
from tests.benchmarks.load import random_tokens
from tests.benchmarks.race import BY_GRPC, LLAMA_CPP, OURS, batches, compare, race, streams, warmed_up, writing
from tests.benchmarks.speculation import editing
from tests.support.models import TEXT_MODEL
from tests.support.servers import Server


def chat():
    """Each turn adds 64 tokens to the history. They are scripted, so that all contenders read the same."""
    history = random_tokens(640)
    return batches([[history[:end]] for end in range(64, 641, 64)], 16)


def on_the_same_weights(rounds):
    def run(title, server, workload_of):
        contenders = {OURS: warmed_up(Gateway(server)), BY_GRPC: Grpc(server), **peers}
        compare(race(f"135M, {title}", contenders, workload_of, rounds), OURS, peers)

    folder = prepared(TEXT_MODEL)
    scripts = {
        LLAMA_CPP: ("llama_cpp", gguf(TEXT_MODEL, "Q8_0")),
        "GenAI": ("genai", folder),
        "optimum-intel": ("optimum", folder),
    }
    with ExitStack() as stack:
        peers = {name: warmed_up(stack.enter_context(Peer(*script))) for name, script in scripts.items()}
        with Server(folder, "--speculation", "false") as plain:  # random prompts get replies that only repeat
            run("one stream", plain, lambda _: writing([random_tokens(64)], 96))
            run("16 streams", plain, lambda _: streams(16, 128, 64))
            run("a ten-turn chat", plain, lambda _: chat())
        with Server(folder) as server:
            run("editing a passage", server, lambda n: writing([server.client.tokenize(editing(n)["prompt"])], 80))
