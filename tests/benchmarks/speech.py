"""Whisper beside faster-whisper and transformers, at ten times the length, and beside a chat."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from tests.benchmarks.contenders import FOLDER, Script
from tests.benchmarks.race import OURS
from tests.benchmarks.report import section, show, show_ratio
from tests.support.models import TEXT_MODEL, checkpoint
from tests.support.needs import ROOT
from tests.support.servers import Server, environment
from tests.support.speech import RATE, SPEECH_MODEL, sound_file, story, word_error_rate

_PEERS = ROOT / ".tools/task-peers"
_SCRIPTS = Path(__file__).with_name("peers")
_CORES = len(os.sched_getaffinity(0))


class Ours:
    """Through gRPC, with the upload and the decoding of the file."""

    def __init__(self, server):
        self.server, self.pid = server.ready(), server.process.pid

    def transcribe(self, file):
        return "".join(event.segment.text for event in self.server.client.transcribe(file, language="en"))


class Peer(Script):
    def __init__(self, python, script, model):
        command = [python, _SCRIPTS / script, model, str(_CORES)]
        changes = {"CI": "true", "PYTHONPATH": ROOT, "TRANSFORMERS_VERBOSITY": "error", "TQDM_DISABLE": 1}
        super().__init__(args=command, text=True, env=environment(**changes))
        self.pid = self.greeting["pid"]

    def transcribe(self, file):
        return self.ask(file=str(file))


def for_ctranslate2(model):
    """Its converter needs torch, which only vinotap's environment has."""
    if not (target := FOLDER / f"{model.replace('/', '--')}-ctranslate2").exists():
        [packages] = _PEERS.glob("lib/*/site-packages")
        code = (
            f"import sys; sys.path.append({str(packages)!r}); import ctranslate2.converters.transformers as t; t.main()"
        )
        files = "--copy_files", "tokenizer.json", "preprocessor_config.json"
        flags = "--model", checkpoint(model), "--output_dir", target, "--quantization", "int8", *files
        subprocess.run([sys.executable, "-c", code, *flags], check=True)
    return target


def recording(seconds):
    samples, sentences = story(seconds)
    (file := FOLDER / f"story-{seconds}.wav").write_bytes(sound_file(samples))
    return file, len(samples) / RATE, " ".join(text for text, _, _ in sentences)


def peak_megabytes(contender, file):
    """Of all its processes, with shared pages counted once. Reading that takes CPU, so this run is not timed."""
    parent, peak = psutil.Process(contender.pid), 0
    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(contender.transcribe, file)
        while not work.done():
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(one.memory_full_info().pss for one in (parent, *parent.children(True))))
            time.sleep(0.1)
        work.result()
    return peak / 1e6


def race(model, contenders, seconds, rounds):
    file, length, said = recording(seconds)
    section(f"{model}: {length:.0f} s of speech")
    times, texts = {name: [] for name in contenders}, {}
    for round_ in range(rounds):
        for name in list(contenders)[:: (-1) ** round_]:
            time.sleep(0.3)  # the last one's threads may still be spinning
            began = time.perf_counter()
            texts[name] = contenders[name].transcribe(file)
            times[name].append(time.perf_counter() - began)
    for name, contender in contenders.items():
        show(name, times[name], "s")
        show(f"{name}: word error rate", [100 * word_error_rate(said, texts[name])], "%")
        show(f"{name}: peak memory", [peak_megabytes(contender, file)], "MB")
        if name != OURS:
            show_ratio(f"vinotap's speed / {name}'s", times[name], times[OURS])


def beside_a_chat(rounds, model=SPEECH_MODEL):
    def chat():
        reply = server.client.generate_unary("Once upon a time", max_tokens=200, ignore_eos=True)
        return reply.timing.tokens_per_second

    def listen():
        for _ in server.client.transcribe(lecture):
            begun.set()
            if over.is_set():
                return

    section(f"A chat with {TEXT_MODEL} while {model} transcribes")
    lecture, alone, beside = sound_file(np.tile(story(60)[0], 20)), [], []
    with Server(TEXT_MODEL, model, "--speculation", "false") as server, ThreadPoolExecutor(1) as pool:
        for _ in range(rounds):
            server.ready().wait_until_idle()
            alone.append(chat())
            begun, over = threading.Event(), threading.Event()
            listening = pool.submit(listen)
            assert begun.wait(600)
            beside.append(chat())
            assert not listening.done()
            over.set()
            listening.result()
    show("alone", alone, "tokens/s")
    show_ratio("the chat keeps", beside, alone)


def against_libraries(rounds, model=SPEECH_MODEL, lengths=(5, 60, 600)):
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (
        Server(model) as server,
        Peer(_PEERS / "bin/python", "run_faster_whisper.py", for_ctranslate2(model)) as faster,
        Peer(sys.executable, "run_transformers_whisper.py", checkpoint(model)) as reference,
    ):
        contenders = {OURS: Ours(server), "faster-whisper": faster, "transformers": reference}
        for contender in contenders.values():
            contender.transcribe(recording(1)[0])
        for seconds in lengths:
            race(model, contenders, seconds, min(rounds, 3) if seconds > 60 else rounds)
