"""Text to tokens and back, exactly as generation would do it."""

from collections.abc import Sequence

from vinotap_service.chat.tokenizer import TooManyTokensError
from vinotap_service.errors import RequestError, over_limit
from vinotap_service.processes.threads import on_thread
from vinotap_service.tasks.generate.documents import with_documents_read
from vinotap_service.tasks.generate.prepare import chat_of
from vinotap_service.tasks.generate.request import Request
from vinotap_service.tasks.generate.resolve import resolve
from vinotap_service.tasks.model import Caller, Lease, ServedModel


async def tokenize(request: Request, lease: Lease, caller: Caller) -> list[int]:
    processor, limit = lease.model.processor, lease.model.limits.max_tokenize_tokens
    async with resolve(request, lease, caller) as resolved:
        try:
            if request.prompts:
                return (await processor.raw_prompt(request.prompts[0].content, limit)).tokens
            read, _ = await with_documents_read(resolved, lease.model)
            return (await processor.chat_prompts(chat_of(read.messages, read, processor), limit))[0].tokens
        except TooManyTokensError as error:
            raise _too_many("prompt" if request.prompts else "messages", error.amount, limit) from None


async def detokenize(tokens: Sequence[int], model: ServedModel) -> str:
    if len(tokens) > (limit := model.limits.max_tokenize_tokens):
        raise _too_many("token_ids", str(len(tokens)), limit)
    return await on_thread(_decode, tokens, model)


def _decode(given: Sequence[int], model: ServedModel) -> str:
    model.require_tokens("token_ids", tokens := list(given))
    return model.processor.vocabulary.decode(tokens)


def _too_many(field: str, amount: str, limit: int) -> RequestError:
    return over_limit(field, f"{amount} tokens", limit, "--max-tokenize-tokens")
