"""The threads on which a worker compiles grammars."""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from vinotap_service.chat.grammar import is_slow
from vinotap_service.processes.helpers import LOW_PRIORITY

Work = Callable[[], object]


class _Turns:
    """Threads at which tenants take turns."""

    def __init__(self, threads: ThreadPoolExecutor) -> None:
        self._threads = threads
        self._lock = threading.Lock()
        self._queues: dict[str, deque[Work]] = {}  # in the order of their turns

    def submit(self, tenant: str, work: Work) -> None:
        with self._lock:
            self._queues.setdefault(tenant, deque()).append(work)
        self._threads.submit(self._run_next)

    def _run_next(self) -> None:
        with self._lock:
            queue = self._queues.pop(tenant := next(iter(self._queues)))
            work = queue.popleft()
            if queue:
                self._queues[tenant] = queue
        work()


class GrammarThreads:
    """Slow grammars have a thread of low priority, so that they hold up neither the engine nor a quick grammar."""

    def __init__(self) -> None:
        self.lookups = _Turns(ThreadPoolExecutor(1, "cached grammars"))  # it compiles nothing
        self.quick = _Turns(ThreadPoolExecutor(2, "grammars"))
        # On Linux a nice value is a thread's own.
        self._slow = _Turns(ThreadPoolExecutor(1, "slow grammars", os.nice, (LOW_PRIORITY,)))

    def compile(self, tenant: str, grammar: str, work: Work) -> None:
        (self._slow if is_slow(grammar) else self.quick).submit(tenant, work)
