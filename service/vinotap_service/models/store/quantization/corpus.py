"""The text that int4 weights and lower ranks are calibrated on: the operator's, or what the model writes itself."""

from collections.abc import Callable
from itertools import cycle

from vinotap_service.engine.core import Engine
from vinotap_service.engine.job import Failed, Job, Prompt, Token
from vinotap_service.engine.sampling import Sampling
from vinotap_service.errors import StartupError

PIECE_TOKENS = 256
TOPICS = (
    *("the sea", "a bank's interest rates", "the Roman empire", "prime numbers", "cooking for a family"),
    *("how vaccines work", "a football match", "renting a flat", "the orbits of planets", "learning the piano"),
)

_FEWEST_PIECES = 5
_TASKS = (
    *("Write a story about", "Explain in detail", "Give practical advice on", "Write a Python program about"),
    *("Set and solve a maths problem about", "Write a formal letter about"),
)
# Answers alone are too much alike: a rank fitted on them doubles the perplexity of other text.
_WORDS = (
    *("The", "In 1", "A", "I", "When", "def", "import", "Chapter", "Q:", "This"),
    *("We", "Abstract", "How", "1.", "If", "For", "It", "On", "As", "There"),
)


def openings() -> list[tuple[str, str]]:
    """Pairs of a task to answer and a word to write on from. Any first few of them are varied too."""
    tasks = (
        f"{_TASKS[(index + turn) % len(_TASKS)]} {topic}."
        for turn in range(len(_TASKS))
        for index, topic in enumerate(TOPICS)
    )
    return list(zip(tasks, cycle(_WORDS)))


def continued(
    engine: Engine, prompts: list[Prompt], length: int, advance: Callable[[int], None] = lambda tokens: None
) -> list[Prompt]:
    """Each prompt with what the model writes after it, up to `length` tokens in all. It is seeded."""
    written: dict[Job, list[int]] = {}
    for seed, prompt in enumerate(prompts):
        job = Job(prompt, Sampling(top_p=0.98, seed=seed), max(length - len(prompt.tokens), 0))
        written[job] = list(prompt.tokens)
        engine.submit(job)
        advance(len(prompt.tokens))
    while not engine.idle:
        for job, update in engine.step():
            if isinstance(update, Failed):
                raise update.cause
            if isinstance(update, Token):
                written[job].append(update.id)
                advance(1)
    return [Prompt(tokens, job.prompt.tiles) for job, tokens in written.items()]


def cut(tokens: list[int], start: list[int], length: int, most: int) -> list[list[int]]:
    """At most `most` pieces of `length` tokens, from all over the text. Each begins with `start`."""
    if (count := min(len(tokens) // length, most)) < _FEWEST_PIECES:
        raise StartupError(f"--calibration has {len(tokens)} tokens; give at least {_FEWEST_PIECES * length}.")
    firsts = (index * (len(tokens) // count) for index in range(count))
    return [start + tokens[first : first + length - len(start)] for first in firsts]
