"""One stream with speculation, against one without."""

from tests.benchmarks.load import stream
from tests.benchmarks.report import section, show, show_ratio
from tests.support.api import user
from tests.support.models import PROSE, TEXT_MODEL
from tests.support.servers import Server


def editing(index):
    """The model goes on with a copy in which one word is changed throughout."""
    passage = PROSE[600 * index :][:600].partition(". ")[2]
    edited = passage.replace("object", "thing")
    return {
        "prompt": f'Text: {passage}\n\nThe same text, with "thing" for "object": {edited[:60].rpartition(" ")[0]}',
        "max_tokens": 80,
    }


def inventing(index):
    return {
        "messages": [user(f"Write story number {index} about the sea.")],
        "max_tokens": 80,
        "temperature": 1,
        "seed": index,
    }


def on_against_off(rounds):
    def speed(server, body):
        return stream(server, ignore_eos=True, **body).rate

    with Server(TEXT_MODEL) as on, Server(TEXT_MODEL, "--speculation", "false") as off:
        servers = on.ready(), off.ready()
        for workload in (editing, inventing):
            section(f"{TEXT_MODEL}, {workload.__name__}, after the first token")
            pairs = [[speed(server, workload(index)) for server in servers] for index in range(rounds + 1)]
            with_it, without = zip(*pairs[1:], strict=True)
            show("with speculation", with_it, "tokens/s")
            show("without", without, "tokens/s")
            show_ratio("faster", with_it, without)
