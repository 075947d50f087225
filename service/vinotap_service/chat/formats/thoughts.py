"""The tags around a thought."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class ThoughtTags:
    openings: tuple[str, ...]  # the usual one first
    closing: str
    gap: str  # what models write between the closing tag and the answer
    anywhere: bool  # False if the tags can also be words of an answer, so that they count only before it
    padding: str = "\n"  # inside each tag
    around_answer: tuple[str, ...] = ()  # tags that the model puts around an answer after a thought

    @property
    def tags(self) -> tuple[str, ...]:
        return *self.openings, self.closing


THINK = ThoughtTags(("<think>",), "</think>", "\n\n", anywhere=False)
CHANNEL = ThoughtTags(("<|channel>thought", "<|channel>"), "<channel|>", "", anywhere=True)
BRACKETS = ThoughtTags(("[THINK]",), "[/THINK]", "", anywhere=False, padding="")
COMMON = CHANNEL, THINK, BRACKETS

_GRANITE = replace(THINK, gap="", padding="", around_answer=("<response>", "</response>"))


def tags_in(template: str) -> ThoughtTags | None:
    """The tags that a reply is searched for. That a template has them does not show that its model can think."""
    found = next((tags for tags in COMMON if tags.closing in template or tags.openings[0] in template), None)
    return _GRANITE if found is THINK and all(tag in template for tag in _GRANITE.around_answer) else found
