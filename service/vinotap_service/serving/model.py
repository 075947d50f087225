"""A loaded model, and how a request becomes work for its engine."""

import asyncio
import logging
import math
import re
import time
import uuid
from dataclasses import dataclass, field, replace
from typing import Any

from vinotap_service.budgets.costs import CostModel
from vinotap_service.chat.grammar import GrammarCompiler, OutputFormat
from vinotap_service.chat.messages import Chat, Message
from vinotap_service.chat.reply.choice import ChoiceWriter
from vinotap_service.chat.reply.events import Accepted
from vinotap_service.chat.template import ChatTemplate
from vinotap_service.chat.tokenizer import Tokenizer, TooManyTokensError
from vinotap_service.chat.vocabulary import Vocabulary
from vinotap_service.engine.core import Engine
from vinotap_service.engine.guide import Guidance
from vinotap_service.engine.job import Job, Prompt
from vinotap_service.engine.sampling import Sampling
from vinotap_service.engine.scheduler import SchedulerConfig
from vinotap_service.errors import Reason, RequestError, invalid, over_limit
from vinotap_service.limits import MIB, Limits
from vinotap_service.media.addresses import AddressPolicy
from vinotap_service.media.fetching import Fetcher
from vinotap_service.media.tiling import Layout, PictureCutter, Tiler
from vinotap_service.models.families import family_of
from vinotap_service.models.loading import LoadedModel
from vinotap_service.models.runtime.devices import encode_sample
from vinotap_service.models.runtime.fallback.tiler import WholeImageTiler
from vinotap_service.models.runtime.runner import PagedRunner
from vinotap_service.models.variants import FULL_RANK, variant_of
from vinotap_service.models.variants.ranks import Figures
from vinotap_service.serving import suggestions
from vinotap_service.serving.builder import PromptBuilder
from vinotap_service.serving.entropy import DEFAULT_MIN_P, EntropyOptions, warnings_about
from vinotap_service.serving.exchange import Strand
from vinotap_service.serving.options import SamplingOptions, from_generation_config
from vinotap_service.serving.request import RawPrompt, Request, require_tokens
from vinotap_service.serving.shaping import Shaper, ThinkingOptions

Source = Chat | RawPrompt

log = logging.getLogger(__name__)

_ENTROPY = ":entropy"
_ENDING = re.compile(rf"(?:(?P<entropy>{_ENTROPY})|:rank(?P<rank>[0-9]{{1,2}}))+\Z")


@dataclass(frozen=True, slots=True)
class ServingOptions:
    name: str
    limits: Limits = field(default_factory=Limits)
    defaults: SamplingOptions = field(default_factory=SamplingOptions)
    budget: SchedulerConfig = field(default_factory=SchedulerConfig)
    thinking: ThinkingOptions = field(default_factory=ThinkingOptions)
    image_cache_mb: int = 64
    image_hosts: tuple[str, ...] = ()
    chat_template: str | None = None
    entropy: EntropyOptions = field(default_factory=EntropyOptions)
    suggestion_context: int = 1024
    min_rank: int = 8


@dataclass(frozen=True, slots=True)
class ModelCard:
    """Mirrors Model in status.proto."""

    id: str
    family: str
    context_length: int
    vision: bool
    weights: str
    device: str
    precision: str
    created: int
    thinking: bool
    tools: bool
    engine: str
    parameters: int
    size_bytes: int
    digest: str
    chat_template: str


class ServedModel:
    def __init__(self, model: LoadedModel, options: ServingOptions) -> None:
        folder, runner, tiler, limits = model.folder, model.runner, _tiler(model), options.limits
        half_of_image_cache = options.image_cache_mb * MIB // 2  # one for pixels and one for embeddings
        self.options = options
        self.paged = runner.engine == "paged"
        self.ranks = [rank for rank in range(FULL_RANK, 0, -1) if variant_of(rank) in runner.variants]
        self.rank_figures: dict[int, Figures] = {}
        self.costs = CostModel()
        self.engine = Engine(runner, runner.scheduler_config(options.budget), half_of_image_cache, self.costs)
        self._limits = limits
        self._defaults = options.defaults.over(from_generation_config(folder.generation_config))
        backend = folder.tokenizer.backend_tokenizer
        self._vocabulary = Vocabulary(backend, runner.vocabulary_size)
        self._longest_token = max(map(len, self._vocabulary.token_bytes))
        self.tokenizer = tokenizer = Tokenizer(backend)  # after Vocabulary, since it adds tokens
        template, handover = None, None
        if source := options.chat_template or folder.chat_template:
            template = ChatTemplate(
                source, folder.tokenizer.special_tokens_map, tokenizer, bool(tiler), limits.max_json_depth
            )
            handover = template.calls.handover and backend.token_to_id(template.calls.handover)
        self._end_tokens = frozenset(folder.end_tokens | ({handover} if handover else set()))
        cutter = PictureCutter(tiler, limits.max_image_megapixels, half_of_image_cache) if tiler else None
        fetcher = Fetcher(AddressPolicy(options.image_hosts), limits)
        self._prompts = PromptBuilder(tokenizer, template, cutter, fetcher, limits)
        self._grammars = grammars = GrammarCompiler(
            tokenizer, self._vocabulary.token_bytes, self._end_tokens, limits.max_json_depth
        )
        self.shaper = Shaper(template, tokenizer, self._vocabulary, grammars, options.thinking)
        if options.thinking.enable_thinking and not self.shaper.can_think:
            log.warning("--enable-thinking has no effect: the chat template of %s has no thinking", folder.name)
        self.card = _card(options.name, model, template)

    def probe_costs(self, model: LoadedModel) -> None:
        """Measures enough for the first request's forecast. It also spares that request each graph's slow first run."""
        self.costs.probe(model.runner, model.runner.variants)
        if isinstance(model.runner, PagedRunner):
            began = time.monotonic()
            if (rows := encode_sample(model.runner)) is not None:
                self.costs.observe_picture(len(rows), time.monotonic() - began)

    def cards(self) -> list[ModelCard]:
        endings = ["", *([_ENTROPY] if self.paged else []), *(f":rank{rank}" for rank in self.ranks if self.ranks[1:])]
        return [replace(self.card, id=self.card.id + ending) for ending in endings]

    def resolve(self, request: Request) -> Request:
        """Checks a request, and spells out what the ending of its model's name asks for."""
        request.check(self._limits, len(self._vocabulary))
        name = self.card.id
        if ending := _ENDING.search(request.model.removeprefix(name)[-32:]):
            name += ending[0]
            if ending["entropy"]:
                request = replace(request, entropy=request.entropy or EntropyOptions())
            if ending["rank"] and int(ending["rank"]) not in self.ranks:
                raise invalid("model", f"names a rank that is not loaded; these are: {', '.join(map(str, self.ranks))}")
            if ending["rank"] and not request.wishes.active_rank_override:
                request = replace(request, wishes=replace(request.wishes, active_rank_override=int(ending["rank"])))
        if request.entropy and not self.paged:
            message = "This model runs on the fallback engine, which cannot look ahead."
            raise RequestError(Reason.UNSUPPORTED, message, "future_entropy")
        if request.entropy and request.thinking is None:
            request = replace(request, enable_thinking=False)
        return replace(request, model=name)

    def accept(self, request: Request, prompt_tokens: int, choices: int) -> Accepted:
        warnings = warnings_about(request.entropy.rule(self.options.entropy)) if request.entropy else ()
        return Accepted(
            uuid.uuid4().hex, request.model, f"fp_{self.card.digest[:12]}", prompt_tokens, choices, warnings
        )

    async def with_files(self, messages: list[Message]) -> list[Message]:
        return await self._prompts.with_files(messages)

    async def fits(self, request: Request, share: float) -> bool:
        """Whether a chat stays within a share of each limit, and leaves room for a reply."""
        chat, context = self.shaper.chat(request), self.card.context_length
        if (
            len(chat.pictures) > share * self._limits.max_images
            or len(chat.messages) > share * self._limits.max_messages
        ):
            return False
        reserve = min(request.options.over(self._defaults).max_tokens or context, context // 4)
        try:
            return bool(await self._prompt(chat, int(share * (context - reserve))))
        except TooManyTokensError:
            return False

    async def plan(self, request: Request) -> list[Strand]:
        """Checks a request and builds its prompts. Whatever can be refused is refused here."""
        request.check(self._limits, len(self._vocabulary))
        if request.echo and request.logprobs and self.card.engine != "paged":
            message = "This model runs on the fallback engine, which cannot score a prompt."
            raise RequestError(Reason.UNSUPPORTED, message, "echo")
        options = request.options.over(self._defaults)
        entropy = request.entropy.rule(self.options.entropy) if request.entropy else None
        bias = dict(request.logit_bias)
        if entropy:
            options = options.over(SamplingOptions(min_p=DEFAULT_MIN_P))
            bias |= dict.fromkeys(() if request.thinking else self.shaper.thought_openers(), -math.inf)
        sampling = options.to_sampling(bias, request.seed)
        sources, grammar = self._sources(request), await self.shaper.grammar(request)
        prediction, strands = await self._prediction(request.prediction), []
        for index, source in enumerate(sources):
            prompt = await self._fitting_prompt(source, needs_room=options.max_tokens != 0)
            guidance, style = self.shaper.shape(request, prompt.tokens, grammar)
            room = self.card.context_length - len(prompt.tokens)
            job = Job(
                prompt,
                sampling,
                max_tokens=room if options.max_tokens is None else min(room, options.max_tokens),
                choices=request.n,
                end_tokens=frozenset() if request.ignore_eos else self._end_tokens,
                top_logprobs=request.top_logprobs if request.logprobs or (entropy and entropy.trace) else None,
                score_prompt=request.echo and request.logprobs,
                guidance=guidance,
                prediction=prediction,
                decoding=entropy,
                cache_scope=request.tenant.encode(),
                request_id=request.id,
            )
            choices = range(index * request.n, (index + 1) * request.n)
            writers = [ChoiceWriter(choice, self._vocabulary, style) for choice in choices]
            text = source.content if isinstance(source, RawPrompt) and isinstance(source.content, str) else None
            strands.append(Strand(job, writers, request.echo, text))
        return strands

    def plan_suggestion(self, context: str, max_tokens: int, request: Request) -> Strand:
        """Call it off the event loop."""
        start, tokenizer = self.tokenizer.encode("", 1, add_start=True), self.tokenizer
        window = max(min(self.options.suggestion_context, self.card.context_length // 2), 1)
        before, word = suggestions.split_last_word(context, window)
        tokens = tokenizer.encode_continuation(tokenizer.escape(before) or "\n")
        prompt = Prompt(start + suggestions.recent(tokens, window))
        job = Job(
            prompt,
            Sampling(temperature=0),
            min(max_tokens + len(word.encode()), self.card.context_length - len(prompt.tokens)),
            end_tokens=self._end_tokens,
            guidance=Guidance(self._grammars.compile(OutputFormat("regex", suggestions.pattern_after(word)), None)),
            priority=1,
            cache_scope=request.tenant.encode(),
            request_id=request.id,
        )
        return Strand(job, [suggestions.SuggestionWriter(self._vocabulary, context, word, max_tokens)], False, None)

    async def tokenize(self, request: Request) -> list[int]:
        request.check(self._limits, len(self._vocabulary))
        [source] = self._sources(request)
        try:
            return (await self._prompt(source, self._limits.max_tokenize_tokens)).tokens
        except TooManyTokensError as error:
            raise self._too_many_to_tokenize(_field_of(source), error.amount) from None

    async def detokenize(self, tokens: list[int]) -> str:
        if len(tokens) > self._limits.max_tokenize_tokens:
            raise self._too_many_to_tokenize("token_ids", str(len(tokens)))
        require_tokens("token_ids", tokens, len(self._vocabulary))
        return await asyncio.to_thread(self._vocabulary.decode, tokens)

    async def _prediction(self, text: str) -> list[int]:
        try:
            return await self._prompts.plain_tokens(text, self.card.context_length) if text else []
        except TooManyTokensError as error:
            raise invalid("prediction", f"has {error.amount} tokens, which no reply in this context can") from None

    def _sources(self, request: Request) -> list[Source]:
        return [self.shaper.chat(request)] if request.messages else list(request.prompts)

    def _too_many_to_tokenize(self, field: str, amount: str) -> RequestError:
        return over_limit(field, f"{amount} tokens", self._limits.max_tokenize_tokens, "--max-tokenize-tokens")

    async def _fitting_prompt(self, source: Source, needs_room: bool) -> Prompt:
        context, field = self.card.context_length, _field_of(source)
        try:
            prompt = await self._prompt(source, context - needs_room)
        except TooManyTokensError as error:
            # LangChain and LiteLLM recognise an overflow by these opening words.
            message = (
                f"This model's maximum context length is {context} tokens, for the prompt and the reply together. "
                f"However, your prompt has {error.amount} tokens. Please shorten it."
            )
            raise RequestError(Reason.CONTEXT_LENGTH_EXCEEDED, message, field) from None
        if not prompt.tokens:
            raise invalid(field, "is empty, and this model needs at least one token to go on from")
        require_tokens(field, prompt.tokens, len(self._vocabulary))
        return prompt

    async def _prompt(self, source: Source, max_length: int) -> Prompt:
        if not isinstance(source, RawPrompt):
            # Rendering a huge chat takes seconds, and no token is longer than the longest.
            asked = (part for one in source.messages if one.role == "user" for part in one.content)
            if sum(len(part.strip()) for part in asked if isinstance(part, str)) > max_length * self._longest_token:
                raise TooManyTokensError(max_length, exact=False)
            return await self._prompts.from_chat(source, max_length)
        if isinstance(source.content, str):
            return await self._prompts.from_text(source.content, max_length)
        if len(source.content) > max_length:
            raise TooManyTokensError(len(source.content), exact=True)
        return Prompt(source.content)


def _tiler(model: LoadedModel) -> Tiler | None:
    if isinstance(runner := model.runner, PagedRunner):
        return family_of(model.folder).new_tiler(model.folder)
    expand = runner.expand

    class Expanding(WholeImageTiler):
        def lay_out(self, image: Any, detail: Any) -> Layout:
            layout = super().lay_out(image, detail)
            return replace(layout, text=expand(layout.tiles[0][0]))

    return Expanding(runner.image_tokens.marker, runner.image_tokens.placeholder) if runner.image_tokens else None


def _field_of(source: Source) -> str:
    return source.field if isinstance(source, RawPrompt) else "messages"


def _card(name: str, model: LoadedModel, template: ChatTemplate | None) -> ModelCard:
    return ModelCard(
        id=name,
        family=model.folder.model_type,
        context_length=model.context_length,
        vision=model.runner.image_tokens is not None,
        weights=model.weights.format,
        device=model.runner.device,
        precision=model.runner.precision,
        created=int(time.time()),
        thinking=bool(template and template.can_think),
        tools=template is not None,
        engine=model.runner.engine,
        parameters=model.weights.count,
        size_bytes=model.size_bytes,
        digest=model.digest,
        chat_template=template.source if template else "",
    )
