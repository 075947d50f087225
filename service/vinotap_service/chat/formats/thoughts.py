"""The tags around a thought."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ThoughtTags:
    openings: tuple[str, ...]  # the usual one first
    closing: str
    gap: str  # the newlines that models write between the closing tag and the answer
    anywhere: bool  # False if the tags can also be words of an answer, so that they count only before it

    @property
    def tags(self) -> tuple[str, ...]:
        return *self.openings, self.closing


THINK = ThoughtTags(("<think>",), "</think>", "\n\n", anywhere=False)
CHANNEL = ThoughtTags(("<|channel>thought", "<|channel>"), "<channel|>", "", anywhere=True)


def tags_in(template: str) -> ThoughtTags | None:
    return next((tags for tags in (CHANNEL, THINK) if tags.closing in template or tags.openings[0] in template), None)
