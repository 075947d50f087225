"""Reads texts and writes their HTML, each as a line of JSON, until its input ends."""

import json
import signal
import sys

from vinotap_gateway.markdown.render import render

_CPU_SECONDS = 2


def _give_up(*_: object) -> None:
    raise TimeoutError


def main() -> None:
    signal.signal(signal.SIGVTALRM, _give_up)
    for line in sys.stdin:
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS)
            html = render(json.loads(line))
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        except TimeoutError:
            html = None
        print(json.dumps(html), flush=True)


main()
