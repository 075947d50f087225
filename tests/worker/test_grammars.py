import os
import queue
import threading

from tests.support.tokenizers import sentencepiece
from vinotap_service.chat import grammar
from vinotap_service.chat.grammar import GrammarCompiler, OutputFormat
from vinotap_service.chat.vocabulary import Vocabulary
from vinotap_service.worker.grammars import GrammarThreads


def test_slow_grammars_compile_at_low_priority_and_hold_up_no_quick_one(monkeypatch):
    token_bytes = Vocabulary(backend := sentencepiece(), backend.get_vocab_size()).token_bytes
    compiler = GrammarCompiler.from_definition(backend.to_str(), token_bytes, frozenset({1}), 64)
    quick = compiler.write(OutputFormat("regex", "ab"), None)
    monkeypatch.setattr(grammar, "_QUICK_SECONDS", 0)
    slow = compiler.write(OutputFormat("regex", "ab"), None)
    assert compiler.matcher(slow) is compiler.matcher(quick)
    threads, free, priorities = GrammarThreads(), threading.Event(), queue.SimpleQueue()
    for _ in range(8):
        threads.compile("", slow, lambda: free.wait(30) and priorities.put(os.nice(0)))
    threads.compile("", quick, lambda: priorities.put(os.nice(0)))
    assert priorities.get(timeout=20) == os.nice(0)
    free.set()
    assert priorities.get(timeout=20) > os.nice(0)


def test_tenants_take_turns_at_the_slow_thread():
    threads, free, order = GrammarThreads(), threading.Event(), queue.SimpleQueue()
    for tenant in "aaaaab":
        threads.compile(tenant, f"start: x{grammar._SLOW}", lambda name=tenant: free.wait(30) and order.put(name))
    free.set()
    assert "b" in [order.get(timeout=20) for _ in range(3)]
