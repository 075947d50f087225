"""Embedding and reranking: beside other libraries, at ten times the input, and beside a chat."""

import base64
import random
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from tests.benchmarks.contenders import FOLDER, Gateway, Script, output_of, prepared, short_name
from tests.benchmarks.hosting import PLAIN
from tests.benchmarks.load import random_tokens
from tests.benchmarks.race import OURS, writing
from tests.benchmarks.report import section, show, show_ratio
from tests.support.encoders import E5, MINILM, MPNET, RERANKER, SENTENCES, cosines, passages
from tests.support.models import LARGE_MODEL, checkpoint
from tests.support.needs import ROOT
from tests.support.servers import Server

REFERENCE, QUERY = "sentence-transformers", "How is an exception handled?"
# Each model's number of short texts in a round. A round of long ones has a sixteenth as many.
COUNTS = {MINILM: 256, E5: 128, MPNET: 64, RERANKER: 256}

_SCRIPTS, _PEERS = Path(__file__).with_name("peers"), ROOT / ".tools/task-peers"
_LIBRARIES = {REFERENCE: "st", "ONNX Runtime": "ort", "ONNX Runtime, int8": "ort-int8", "OpenVINO GenAI, int8": "genai"}


class Ours:
    """Through the gateway, with the time of the whole exchange."""

    def __init__(self, server, model=None):
        self._http, self._model = server.ready().http, model

    def run(self, query, texts):
        began = time.perf_counter()
        if query:
            reply = self._post("/v1/rerank", query=query, documents=texts)
            rows = [one["relevance_score"] for one in sorted(reply["results"], key=lambda one: one["index"])]
        else:
            reply = self._post("/v1/embeddings", input=texts, encoding_format="base64", truncate=True)
            rows = [np.frombuffer(base64.b64decode(one["embedding"]), np.float32) for one in reply["data"]]
        return {"seconds": time.perf_counter() - began, "rows": rows}

    def _post(self, route, **body):
        return self._http.post(route, json={"model": self._model, **body}).raise_for_status().json()


class Library(Script):
    """In a process of its own, which times itself."""

    def __init__(self, name, model, limit):
        python, folder = (sys.executable, checkpoint(model)) if name == "st" else (_PEERS / "bin/python", _files(model))
        command = [python, _SCRIPTS / "run_encoder.py", name, folder, str(limit), *["rerank"] * (model == RERANKER)]
        super().__init__(args=command, text=True)

    def run(self, query, texts):
        return self.ask(query=query, texts=texts)


def _files(model):
    """GenAI gets vinotap's own IR."""
    if not ((target := FOLDER / short_name(model)) / "model.onnx").exists():
        shutil.copytree(prepared(model), target, dirs_exist_ok=True)
        arguments = checkpoint(model), target, *_PEERS.glob("lib/*/site-packages"), *["rerank"] * (model == RERANKER)
        output_of(args=[sys.executable, _SCRIPTS / "write_encoder.py", *arguments], text=True)
    return target


def against_libraries(rounds, models=COUNTS, libraries=_LIBRARIES):
    for model in models:
        with ExitStack() as stack:
            ours = Ours(server := stack.enter_context(Server(model)))
            limit, query = server.client.models()[0].context_length, QUERY if model == RERANKER else ""
            peers = {name: stack.enter_context(Library(_LIBRARIES[name], model, limit)) for name in libraries}
            count = COUNTS[model]
            for kind, texts in ("sentences", SENTENCES[:count]), ("texts at the limit", passages(count // 16, 600)):
                section(f"{short_name(model)}, {len(texts)} {kind}")
                _race({OURS: ours, **peers}, query, texts, rounds)


def _race(contenders, query, texts, rounds):
    rates, rows = {name: [] for name in contenders}, {}
    for index in range(rounds + 1):
        for name in random.Random(index).sample(list(contenders), len(contenders)):
            result = contenders[name].run(query, texts if index else texts[:8])  # the first round warms up
            rates[name] += [len(texts) / result["seconds"]] * bool(index)
            rows[name] = np.array(result["rows"])
            time.sleep(0.2)  # its threads spin a while
    for name, values in rates.items():
        show(name, values, "texts/s")
    for name in list(contenders)[1:]:
        show_ratio(f"{OURS} / {name}", rates[OURS], rates[name])
    for name in (one for one in contenders if one != REFERENCE):
        if query:
            show(f"{name}: rank correlation", [spearmanr(rows[name], rows[REFERENCE]).statistic])
        else:
            show(f"{name}: least cosine", [float(cosines(rows[name], rows[REFERENCE]).min())])


def ten_times(rounds):
    for model, query in (MINILM, ""), (RERANKER, QUERY):
        section(f"{short_name(model)}, at ten times the input")
        with Server(model) as server:
            (ours := Ours(server)).run(query, SENTENCES[:8])
            for count in (200, 2000):
                texts, seconds, peaks = passages(count, 50), [], []
                for _ in range(min(rounds, 3)):
                    with ThreadPoolExecutor(1) as pool:
                        running, peak, processes = pool.submit(ours.run, query, texts), 0, server.processes()
                        while not running.done():
                            peak = max(peak, sum(one.memory_info().rss for one in processes) / 1e6)
                            time.sleep(0.05)
                    seconds.append(running.result()["seconds"])
                    peaks.append(peak)
                show(f"{count} texts of 50 words", seconds, "s")
                show(f"{count} texts: the peak of all processes", peaks, "MB")


def beside_a_chat(rounds, chat_model=LARGE_MODEL):
    def embed_until(over):
        while not over.is_set():
            bulk.run("", texts)

    def chat_rate():
        return writing([random_tokens(16)], 64)(chat)

    section(f"One stream of {short_name(chat_model)} during a bulk embedding job")
    with Server(chat_model, MINILM, *PLAIN) as server, ThreadPoolExecutor(1) as pool:
        chat, bulk, texts, runs = Gateway(server), Ours(server, MINILM), passages(256, 100), []
        chat_rate()
        for _ in range(rounds):
            alone, over = chat_rate(), threading.Event()
            job = pool.submit(embed_until, over)
            time.sleep(0.5)
            beside, query = chat_rate(), Ours(server, MINILM).run("", [QUERY])["seconds"]
            over.set()
            job.result()
            runs.append((alone, beside, 1000 * query, 1000 * Ours(server, MINILM).run("", [QUERY])["seconds"]))
    alone, beside, busy, idle = zip(*runs, strict=True)
    show("the chat alone", alone, "tokens/s")
    show_ratio("the chat keeps", beside, alone)
    show("one query to embed, on an idle server", idle, "ms")
    show("one query to embed, during the job", busy, "ms")
