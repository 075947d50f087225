"""How often a tool loop ends with the right answer, here and with transformers' `generate`."""

import itertools
import json
import re
from collections import Counter
from contextlib import suppress

import openai
import pydantic
import torch
import transformers

from tests.benchmarks.report import note, section
from tests.support.frameworks import FRAMEWORKS
from tests.support.models import LARGE_MODEL, checkpoint
from tests.support.servers import Server
from tests.support.tool_tasks import TASKS, TOOLS, Rivers

MOST_STEPS, MOST_TOKENS = 4, 100
_SEEDS = itertools.count()
_FUNCTIONS = {tool.__name__: tool for tool in TOOLS}


def describe(tool):
    parameters = pydantic.TypeAdapter(tool).json_schema()
    return {
        "type": "function",
        "function": {"name": tool.__name__, "description": tool.__doc__, "parameters": parameters},
    }


def outcome(task, reply):
    """`reply` takes the messages and the tools, and gives the next message. One that still calls at the end loops."""
    messages, tools = [{"role": "user", "content": task.question}], list(map(describe, task.tools))
    for _ in range(MOST_STEPS):
        messages.append(message := reply(messages, tools))
        if not message.get("tool_calls"):
            return "right" if task.is_right(message.get("content") or "") else "wrong"
        for call in message["tool_calls"]:
            try:
                run = pydantic.validate_call(_FUNCTIONS[call["function"]["name"]])
                result = run(**json.loads(call["function"]["arguments"]))
            except (KeyError, pydantic.ValidationError):
                result = "There is no such tool, or it takes other arguments."
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return "loops"


def through(server, **options):
    """Each request has its own seed. One for all would repeat the first draw, which decides whether to call."""
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")

    def reply(messages, tools):
        request = {
            "model": "any",
            "messages": messages,
            "tools": tools,
            "max_tokens": MOST_TOKENS,
            "seed": next(_SEEDS),
        }
        return client.chat.completions.create(**request, **options).choices[0].message.model_dump(exclude_none=True)

    return reply


def with_transformers(prompt_of=None):
    """Greedy, in float32. `prompt_of` stands in for the model's own template."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint(LARGE_MODEL))
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(LARGE_MODEL), dtype=torch.float32)

    def own(messages, tools):
        return tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)

    def reply(messages, tools):
        inputs = tokenizer((prompt_of or own)(messages, tools), return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=MOST_TOKENS, do_sample=False)[0, inputs.input_ids.shape[1] :]
        message = {"role": "assistant", "content": tokenizer.decode(tokens, skip_special_tokens=True)}
        with suppress(ValueError, KeyError, TypeError):
            calls = json.loads(re.search("<tool_call>(.*)</tool_call>", message["content"], re.DOTALL)[1])
            functions = [{"name": one["name"], "arguments": json.dumps(one["arguments"])} for one in calls]
            message["tool_calls"] = [{"id": str(at), "function": one} for at, one in enumerate(functions)]
        return message

    return reply


def tally(label, outcomes):
    counts = Counter(outcomes)
    note(label, f"{counts['right']} of {counts.total()} right, {counts['loops']} loop")


def tool_tasks(rounds):
    section(f"{LARGE_MODEL}: {len(TASKS)} tasks that need a tool")
    with Server(LARGE_MODEL) as server:
        tally("greedy", [outcome(task, through(server.ready(), temperature=0)) for task in TASKS])
        for label, options in (("default sampling", {}), ("temperature 1", {"temperature": 1})):
            tally(label, [outcome(task, through(server, **options)) for task in TASKS for _ in range(rounds)])
    reply = with_transformers()
    tally("transformers, with the model's own template", [outcome(task, reply) for task in TASKS])


def frameworks(rounds):
    """Unlike the tests, which decode greedily, this leaves the server at its default sampling."""
    section(f"{LARGE_MODEL}: each framework, streamed and not")
    with Server(LARGE_MODEL) as server:
        for name, kind in FRAMEWORKS.items():
            framework, runs = kind(server.ready().url, LARGE_MODEL), range(2 * rounds)
            solved = [
                TASKS[0].is_right(framework.solve(TASKS[0].question, TASKS[0].tools, run % 2 == 1)) for run in runs
            ]
            listed = [bool(framework.extract(Rivers.QUESTION, Rivers, run % 2 == 1).rivers) for run in runs]
            note(name, f"of {len(runs)} runs, {sum(solved)} right answers and {sum(listed)} lists with items")
