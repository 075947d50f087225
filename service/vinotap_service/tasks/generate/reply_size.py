"""Refuses an unstreamed reply that is sure to be too large, before the model works on it."""

from vinotap_service.engine.job import Job
from vinotap_service.errors import Reason, RequestError
from vinotap_service.resources import MIB
from vinotap_service.tasks.generate.request import Request

_SCORED_TOKEN_BYTES = 17  # the least that a token of one byte takes with its log probability, as a ScoredToken


def require_room_for_reply(request: Request, jobs: list[Job], limit_mb: int) -> None:
    output = request.output
    size = sum(len(raw.content) for raw in request.prompts) if output.echo else 0
    if output.logprobs:
        # A prompt's first token has no log probability, and the one before it may be a start token.
        scored = sum(max(len(job.prompt.tokens) - 2, 0) for job in jobs) if output.echo else 0
        may_end = output.stop or request.budget.due or any(job.end_tokens for job in jobs)
        if request.prompts and not may_end:  # a chat's thoughts and calls have no log probabilities
            scored += sum(job.max_tokens for job in jobs)
        size += scored * (1 + output.top_logprobs) * _SCORED_TOKEN_BYTES
    if size * output.n > limit_mb * MIB:
        raise reply_too_large(limit_mb)


def reply_too_large(limit_mb: int) -> RequestError:
    message = f"The reply would be larger than {limit_mb} MiB (--max-reply-mb). Stream it, or ask for less."
    return RequestError(Reason.LIMIT_EXCEEDED, message)
