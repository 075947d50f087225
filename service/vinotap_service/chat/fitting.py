"""Rewrites a chat's messages, so that a template which would refuse or drop a part of them shows it all."""

import hashlib
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from vinotap_service.chat.formats.calls import ToolCall
from vinotap_service.chat.messages import Message, Picture
from vinotap_service.chat.probing import Abilities

Step = tuple[Message, list[Message]]  # a message, and the results of its calls in their order


def steps_of(messages: list[Message], able: Abilities) -> Iterator[Step]:
    """Gives each call an id, and each result its call's id and name. Ollama's clients send neither."""
    steps: list[Step] = []
    for index, message in enumerate(messages):
        if message.role == "tool" and steps and steps[-1][0].tool_calls:
            steps[-1][1].append(message)
        else:
            calls = [replace(call, id=call.id or f"call{index}x{at}") for at, call in enumerate(message.tool_calls)]
            steps.append((replace(message, tool_calls=tuple(calls)), []))
    for message, results in steps:
        calls, answers = list(message.tool_calls), _paired(message.tool_calls, results)
        if not able.long_ids:  # Mistral's templates take only nine letters and digits
            calls = [replace(call, id=hashlib.sha256(call.id.encode()).hexdigest()[:9]) for call in calls]
        pairs = zip(calls, answers, strict=True)
        named = [[replace(one, tool_call_id=call.id, name=call.name) for one in own] for call, own in pairs]
        if not calls or able.parallel_calls or not able.calls:
            yield replace(message, tool_calls=tuple(calls)), [one for own in named for one in own]
            continue
        for call, own in zip(calls, named, strict=True):
            yield replace(message, tool_calls=(call,)), own
            message = Message("assistant", ())


def _paired(calls: tuple[ToolCall, ...], results: list[Message]) -> list[list[Message]]:
    """The results of each call, found by id, else by name, else by order."""
    answers: list[list[Message]] = [[] for _ in calls]
    places, unplaced = {call.id: at for at, call in reversed(list(enumerate(calls)))}, list[Message]()
    for result in results:
        at = places.get(result.tool_call_id)
        (unplaced if at is None or answers[at] else answers[at]).append(result)
    free, by_name = deque(range(len(calls))), defaultdict[str, deque[int]](deque)
    for at, call in enumerate(calls):
        by_name[call.name].append(at)

    def first_unanswered(queue: deque[int]) -> int | None:
        while queue and answers[queue[0]]:
            queue.popleft()
        return queue[0] if queue else None

    for result in unplaced:
        last_resort = places.get(result.tool_call_id, len(calls) - 1)
        found = first_unanswered(by_name[result.name]), first_unanswered(free), last_resort
        answers[next(at for at in found if at is not None)].append(result)
    return answers


def shown_results(results: list[Message], as_results: bool, able: Abilities) -> list[Message]:
    """What a template cannot show as results comes as one message of the user."""
    if not as_results:
        # In plain words: a small model answers tags by copying them.
        parts = [part for one in results for part in (f"The tool {one.name or 'unknown'} returned: ", *one.content)]
        return [Message("user", tuple(parts))] if results else []
    images = [part for one in results for part in one.content if isinstance(part, Picture)]
    if able.result_images or not images:
        return results
    texts = [one.map_images(lambda _: "[image, shown below]") for one in results]
    return [*texts, Message("user", ("The images of the tool results:", *images))]


def with_roles_shown(messages: list[Message], able: Abilities, has_tools: bool) -> list[Message]:
    """Merges messages, or turns a system message into the start of the user's next one."""
    leading = next((index for index, one in enumerate(messages) if one.role != "system"), len(messages))
    if leading > 1 and (has_tools or not able.later_system):  # Llama 3 would take a second one for the question
        messages = [_merged(messages[:leading]), *messages[leading:]]
    shows_first = able.system and (able.system_without_question or messages[-1].role == "user")
    shows_first = shows_first and (able.lone_system or any(one.role == "user" for one in messages))
    runs: list[list[Message]] = []
    folding = False
    for index, message in enumerate(messages):
        dropped = message.role == "system" and not (able.later_system if index else shows_first)
        if not (folding and (dropped or message.role == "user")):
            runs.append([])
        runs[-1].append(replace(message, role="user") if dropped else message)
        folding = dropped
    folded = [_merged(run) if len(run) > 1 else run[0] for run in runs]
    return _alternating(folded, able)


def _alternating(messages: list[Message], able: Abilities) -> list[Message]:
    fitted: list[Message] = []
    for role, group in groupby(messages, lambda message: message.role):
        before, run = fitted[-1].role if fitted else "system", list(group)
        is_mid_turn = before == "tool" or any(one.tool_calls for one in fitted[-1:])
        if is_mid_turn and role == "user" and not able.question_after_result:
            fitted.append(Message("assistant", ()))
        elif (before, role) == ("system", "assistant") and not able.opening_answer and len(fitted) < 2:
            fitted.append(Message("user", ()))
        stay_apart = able.repeated_roles and (role != "assistant" or able.repeated_answers)
        fitted += run if stay_apart or role in ("tool", "system") else [_merged(run)]
    return fitted


def _merged(messages: list[Message]) -> Message:
    parts = [part for message in messages if message.content for part in ("\n", *message.content)]
    calls = tuple(call for message in messages for call in message.tool_calls)
    reasoning = "\n".join(message.reasoning for message in messages if message.reasoning)
    return replace(messages[-1], content=tuple(parts[1:]), tool_calls=calls, reasoning=reasoning)
