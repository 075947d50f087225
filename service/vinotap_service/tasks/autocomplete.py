"""Completes a text as it is typed."""

import codecs
import re
from contextlib import aclosing

from vinotap_service.chat.grammar import regex_grammar
from vinotap_service.chat.reply.choice import ChoiceWriter, Style
from vinotap_service.chat.reply.events import Event, Text
from vinotap_service.chat.vocabulary import Vocabulary
from vinotap_service.engine.guide import Guidance
from vinotap_service.engine.job import Finish, Job, Prompt
from vinotap_service.engine.logprobs import Score
from vinotap_service.engine.sampling import Sampling
from vinotap_service.errors import invalid
from vinotap_service.models.capabilities import Capability
from vinotap_service.processes.threads import on_thread
from vinotap_service.tasks.meter import Meter
from vinotap_service.tasks.model import Caller, Lease
from vinotap_service.tasks.outputs import JobOutput, OutputProcessor

_DEFAULT_TOKENS, _MOST_TOKENS = 20, 30
_LONGEST_WORD = 24
_CHARACTERS_PER_TOKEN = 6  # more than most text has
_LAST_WORD = re.compile(rf" ?\S{{0,{_LONGEST_WORD}}}\Z")
# A full stop ends a sentence only before a space, which spares "3.14".
_END = re.compile(r"[.!?\u2026][\"')\]\u201d\u2019]*(?=\s)|[\u3002\uff01\uff1f]|(?=[\r\n])")


async def autocomplete(
    context: str, suffix: str, max_tokens: int | None, lease: Lease, caller: Caller, meter: Meter
) -> str:
    model = lease.model
    model.require(Capability.GENERATE, "model")
    if suffix := suffix if suffix.strip() else "":  # editors send the line's end to any model
        model.require(Capability.INFILL, "suffix")
    if (max_tokens := _DEFAULT_TOKENS if max_tokens is None else min(max_tokens, _MOST_TOKENS)) < 1:
        raise invalid("max_tokens", f"must be at least 1, not {max_tokens}")
    if not context.strip():
        return ""
    output = await on_thread(_plan, context, suffix, max_tokens, lease, caller)
    async with aclosing(OutputProcessor(model, [output], meter).events()) as events:
        return "".join([event.text async for event in events if isinstance(event, Text)])


def _plan(context: str, suffix: str, max_tokens: int, lease: Lease, caller: Caller) -> JobOutput:
    model = lease.model
    tokenizer, length = model.processor.tokenizer, model.card.context_length
    window = max(min(model.settings.serving.suggestion_context, length // 2), 1)
    before, word = _split_last_word(context, window)
    tokens = tokenizer.encode_continuation(tokenizer.escape(before) or "\n")
    tokens, pattern = _recent(tokens, window), _pattern_after(word, may_end=bool(suffix))
    if suffix and (infill := model.processor.infill):
        after = tokenizer.encode_continuation(tokenizer.escape(suffix[: _CHARACTERS_PER_TOKEN * window]))
        tokens = infill.tokens(tokens, after[: window // 2])
    prompt = Prompt(tokenizer.encode("", 1, add_start=True) + tokens)
    job = Job(
        prompt,
        Sampling(temperature=0),
        min(max_tokens + len(word.encode()), length - len(prompt.tokens)),
        end_tokens=model.processor.end_tokens_of(bool(suffix)),
        # Each keystroke has a grammar of its own, which is small enough to need no check by a helper.
        guidance=Guidance(regex_grammar(pattern), reusable=False),
        priority=1,
        cache_scope=caller.tenant.encode(),
        variant=lease.adapter,
        request_id=caller.request_id,
        tenant=caller.tenant,
    )
    return JobOutput(job, [_SuggestionWriter(model.processor.vocabulary, context, word, max_tokens)], False, None)


def _split_last_word(context: str, window: int) -> tuple[str, str]:
    """The text before the last word, and that word with its space.

    Half a word has other tokens than its start has in the whole word. So the model writes the last word again.
    """
    word = _LAST_WORD.search(context, max(len(context) - _LONGEST_WORD - 1, 0))
    start, step = word.start() if word else len(context), _CHARACTERS_PER_TOKEN * window
    return context[max(start // step - 1, 0) * step : start], context[start:]


def _recent(tokens: list[int], window: int) -> list[int]:
    """At most `window` tokens. The start moves in large steps, so that the cached prefix survives more typing."""
    step = max(window // 2, 1)
    return tokens[max(-(-(len(tokens) - window) // step), 0) * step :]


def _pattern_after(word: str, may_end: bool) -> str:
    """Writes `word`, and goes on with more than a line's end or a second space. A gap may need nothing more."""
    spelled = "".join(f"\\x{{{ord(character):x}}}" for character in word)
    first = "" if may_end else r"[^\r\n ]" if word.endswith(" ") else r"[^\r\n]"
    return f"{spelled}{first}(?s:.*)"


class _SuggestionWriter(ChoiceWriter):
    """Gives the whole suggestion as one Text."""

    def __init__(self, vocabulary: Vocabulary, context: str, word: str, max_tokens: int) -> None:
        super().__init__(0, vocabulary, Style())
        self._context = context
        self._typed = len(word.encode())
        self._tokens_left = max_tokens
        self._written = b""

    def push(self, token: int, score: Score | None) -> list[Event]:
        self._written += self._vocabulary[token]
        self._tokens_left -= len(self._written) > self._typed
        return self.finish("stop") if not self._tokens_left or _END.search(self._suggestion()) else []

    def finish(self, reason: Finish) -> list[Event]:
        self.ended, text = True, self._suggestion()
        text = (text[: end.end()] if (end := _END.search(text)) else text).rstrip()
        # A small model may start the last sentence over.
        repeats = len(text.split()) > 2 and text.strip() in self._context[-2 * len(text) :]
        return [Text(0, "" if repeats else text, [])]

    def _suggestion(self) -> str:
        return codecs.getincrementaldecoder("utf-8")("ignore").decode(self._written[self._typed :])
