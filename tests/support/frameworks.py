"""Agent frameworks, each set up with only a base URL, a key and a model's name.

Each has `solve`, which runs its own tool loop and returns the answer, and `extract`, which returns a typed object.
"""

import asyncio
import os

os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}

import agents
import anthropic
import openai
import pydantic_ai
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

KEY = "unused"


class OpenAIAgents:
    def __init__(self, url, model):
        self._url, self._model = url, model

    def solve(self, question, tools, stream):
        return asyncio.run(self._run(question, stream, tools=[agents.function_tool(one) for one in tools]))

    def extract(self, question, kind, stream):
        return asyncio.run(self._run(question, stream, output_type=kind))

    async def _run(self, question, stream, **options):
        async with openai.AsyncOpenAI(base_url=f"{self._url}/v1", api_key=KEY) as client:
            agent = agents.Agent("assistant", model=agents.OpenAIResponsesModel(self._model, client), **options)
            if not stream:
                return (await agents.Runner.run(agent, question)).final_output
            result = agents.Runner.run_streamed(agent, question)
            async for _ in result.stream_events():
                pass
            return result.final_output


class PydanticAI:
    model_class = OpenAIResponsesModel

    def __init__(self, url, model):
        self._url, self._model = url, model

    def solve(self, question, tools, stream):
        return asyncio.run(self._run(question, stream, tools=tools))

    def extract(self, question, kind, stream):
        return asyncio.run(self._run(question, stream, output_type=kind))

    async def _run(self, question, stream, **options):
        provider = OpenAIProvider(base_url=f"{self._url}/v1", api_key=KEY)
        async with pydantic_ai.Agent(self.model_class(self._model, provider=provider), **options) as agent:
            if not stream:
                return (await agent.run(question)).output
            async with agent.run_stream(question) as result:
                return await result.get_output()


class PydanticAIChat(PydanticAI):
    model_class = OpenAIChatModel


class LangChain:
    def __init__(self, url, model):
        self._model = ChatOpenAI(base_url=f"{url}/v1", api_key=KEY, model=model)

    def solve(self, question, tools, stream):
        return self._run(question, stream, tools=tools)["messages"][-1].text

    def extract(self, question, kind, stream):
        return self._run(question, stream, response_format=kind)["structured_response"]

    def _run(self, question, stream, **options):
        agent, start = create_agent(self._model, **options), {"messages": [("user", question)]}
        if not stream:
            return agent.invoke(start)
        return [value for mode, value in agent.stream(start, stream_mode=["messages", "values"]) if mode == "values"][
            -1
        ]


class Anthropic:
    def __init__(self, url, model):
        self._client, self._request = (
            anthropic.Anthropic(base_url=url, api_key=KEY),
            {"model": model, "max_tokens": 512},
        )

    def solve(self, question, tools, stream):
        request = self._request | {"messages": [{"role": "user", "content": question}], "stream": stream}
        runner = self._client.beta.messages.tool_runner(tools=list(map(anthropic.beta_tool, tools)), **request)
        return "".join(block.text for block in runner.until_done().content)

    def extract(self, question, kind, stream):
        request = self._request | {"messages": [{"role": "user", "content": question}], "output_format": kind}
        if not stream:
            return self._client.messages.parse(**request).parsed_output
        with self._client.messages.stream(**request) as events:
            return events.get_final_message().parsed_output


FRAMEWORKS = {
    "openai-agents": OpenAIAgents,
    "pydantic-ai": PydanticAI,
    "pydantic-ai, chat completions": PydanticAIChat,
    "LangChain": LangChain,
    "anthropic": Anthropic,
}
