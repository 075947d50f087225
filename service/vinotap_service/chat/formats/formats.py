"""Finds the format in which a model calls tools."""

from collections.abc import Callable

from vinotap_service.chat.formats.calls import HermesCalls
from vinotap_service.chat.formats.gemma import GemmaCalls
from vinotap_service.chat.formats.lfm2 import Lfm2Calls
from vinotap_service.chat.formats.thoughts import CHANNEL, THINK

# These steer a model as control tokens do, though tokenizers such as Qwen's do not mark them as special.
STEERING_TAGS = frozenset(
    {
        *THINK.openings,
        THINK.closing,
        *CHANNEL.openings,
        CHANNEL.closing,
        *GemmaCalls.inner_tags,
        "<tool_response>",
        "</tool_response>",
    }
    | {tag for syntax in (HermesCalls, GemmaCalls, Lfm2Calls) for tag in (syntax.opening, syntax.closing)}
)


def native_calls(template: str, is_token: Callable[[str], bool]) -> HermesCalls | None:
    """None if the model has no format, or one that we cannot read."""
    if GemmaCalls.opening in template:
        return GemmaCalls()
    # Some of LFM2's templates never mention the tags that the model writes.
    if Lfm2Calls.opening in template or is_token(Lfm2Calls.opening):
        return Lfm2Calls()
    # Other families put XML between the same tags.
    if HermesCalls.opening in template and not any(tag in template for tag in ("<function=", "<arg_key>")):
        return HermesCalls()
    return None
