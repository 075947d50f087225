"""What Ollama's clients send and read, in front of a stand-in service."""

import json

import jinja2
import ollama
import pytest

from tests.client.standins import StandIn, hosted
from tests.gateway.running import OPTIONS, Rig
from vinotap.v1 import generation_pb2 as pb
from vinotap.v1.message_pb2 import ROLE_ASSISTANT, ROLE_SYSTEM, ROLE_USER, ToolCall

HI = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def gateway():
    with Rig() as rig, pytest.MonkeyPatch.context() as patch:
        patch.setitem(OPTIONS, "max_messages", 9)
        coder = hosted("org/coder", infill=True, license="mit", chat_template="{{ 1 + 1 }}")
        started = rig.serve("a", coder), rig.gateway()
        patch.undo()
        yield started


@pytest.fixture
def http(gateway):
    return gateway[1]


@pytest.fixture
def send(gateway):
    """Gives the request that the service got, and the reply's last line."""

    def send(route, **body):
        response = gateway[1].post(f"/api/{route}", json=body)
        assert response.status_code == 200, response.text
        return gateway[0].seen("Generate")[-1][0], json.loads(response.text.splitlines()[-1])

    return send


def said(request):
    return [(one.role, one.content[-1].text) for one in request.messages]


def test_what_copilot_and_continue_probe(http):
    assert tuple(map(int, http.get("/api/version").json()["version"].split("."))) >= (0, 6, 4)
    assert [http.head(path).status_code for path in ("/", "/api/tags", "/api/version")] == [200] * 3
    plain, coder = map(ollama.Client(str(http.base_url)).show, ("a", "org/coder"))
    assert (coder.modelinfo["general.basename"], coder.license) == ("coder", "mit")
    assert [("insert" in one.capabilities, ".Suffix" in one.template) for one in (plain, coder)] == [
        (False, False),
        (True, True),
    ]
    assert jinja2.Template(coder.template).render() == "2"
    assert plain.modelfile == "FROM a\nPARAMETER num_ctx 512\n"
    assert coder.modelfile.endswith(f'TEMPLATE """{coder.template}"""\nLICENSE """mit"""\n')


def test_roles_have_any_case_and_a_thought_joins_its_reply(send):
    roles = "User", "thinking", "ASSISTANT", "user"
    request, last = send("chat", messages=[{"role": role, "content": role} for role in roles])
    assert said(request) == [(ROLE_USER, "User"), (ROLE_ASSISTANT, "ASSISTANT"), (ROLE_USER, "user")]
    assert [one.reasoning for one in request.messages] == ["", "thinking", ""]
    assert "warnings" not in last["vinotap"]
    request, last = send("chat", messages=[HI, {"role": "thinking", "content": "Hm"}, HI])
    assert (len(request.messages), "thinking" in last["vinotap"]["warnings"][0]) == (2, True)


def test_a_last_reply_is_continued_where_that_can_be_done(send):
    begun, calls = {"role": "assistant", "content": "2, 3,"}, [{"function": {"name": "f"}}]
    chats = [HI], [HI, begun], [HI, {**begun, "tool_calls": calls}], [HI, {**begun, "content": ""}]
    assert [send("chat", messages=chat)[0].continue_final_message for chat in chats] == [False, True, False, False]
    for fields in ({"format": "json"}, {"tool_choice": "required"}, {"messages": [begun]}):
        assert not send("chat", **{"messages": [HI, begun], **fields})[0].continue_final_message


def test_options(send):
    request, last = send("chat", messages=[HI], think="high", options={"repeat_last_n": 7, "num_ctx": 9, "stop": "ab"})
    assert (request.repetition_window, request.stop, request.truncate) == (7, ["ab"], True)
    assert (request.reasoning_effort, request.HasField("enable_thinking")) == (pb.REASONING_EFFORT_HIGH, False)
    assert ["num_ctx" in one for one in last["vinotap"]["warnings"]] == [True]
    assert not send("chat", messages=[HI], truncate=False)[0].truncate
    assert [send("generate", prompt="Hi", truncate=given)[0].truncate for given in (None, False)] == [True, False]


@pytest.mark.parametrize(
    "body", [{"prompt": "a", "suffix": "b"}, {"prompt": "", "suffix": "b"}, {"prompt": "a", "template": "{{.Prompt}}"}]
)
def test_a_suffix_or_a_bare_template_makes_the_prompt_raw(send, body):
    request, last = send("generate", **body)
    assert (request.HasField("prompt"), request.prompt, request.suffix) == (
        True,
        body["prompt"],
        body.get("suffix", ""),
    )
    assert ("context" in last, last["done_reason"], len(request.messages)) == (False, "stop", 0)


@pytest.mark.parametrize("stream", [True, False])
def test_the_context_of_a_reply_carries_the_chat_on(send, stream):
    for question in ("🐢", "🐢 ", '🐢 "'):  # one for each length of the padding
        context = send("generate", prompt=question, system="Be brief.", stream=stream)[1]["context"]
        assert said(send("generate", prompt="Why?", context=context)[0]) == [
            (ROLE_SYSTEM, "Be brief."),
            (ROLE_USER, question),
            (ROLE_ASSISTANT, "a"),
            (ROLE_USER, "Why?"),
        ]
    request, _ = send("generate", prompt="Why?", context=context, system="Be long.")
    assert [text for role, text in said(request) if role == ROLE_SYSTEM] == ["Be long."]


@pytest.mark.parametrize(
    "fields",
    [
        {"context": [1, 2, 3]},
        {"context": [-1]},
        {"context": [2**70]},
        {"template": "{{ .System }} {{ .Prompt }}"},
        {"suffix": "b", "system": "Be brief."},
        {"_debug_render_only": True},
    ],
)
def test_what_cannot_be_done_is_refused_by_name(http, fields):
    response = http.post("/api/generate", json={"prompt": "a", **fields})
    assert (response.status_code, response.json()["error"].split()[0]) == (400, next(iter(fields)))


def test_calls_are_numbered_and_the_load_is_no_part_of_the_prompts_time(rig, monkeypatch):
    def generate(self, request, context):
        yield pb.GenerateResponse(accepted=pb.Accepted(model="a", choices=1, warnings=["Careful."]))
        for index, name in enumerate("fg"):
            yield pb.GenerateResponse(tool_call_piece=pb.ToolCallPiece(index=index, name=name, arguments="{}"))
            yield pb.GenerateResponse(tool_call=ToolCall(name=name, arguments="{}"))
        timing = pb.Timing(load_ms=60_000, queue_ms=1, ttft_ms=60_004, total_ms=60_009)
        yield pb.GenerateResponse(done=pb.Summary(timing=timing))

    monkeypatch.setattr(StandIn, "Generate", generate)
    rig.serve("a")
    *lines, last = map(json.loads, rig.gateway().post("/api/chat", json={"messages": [HI]}).text.splitlines())
    assert [call["function"]["index"] for line in lines for call in line["message"]["tool_calls"]] == [0, 1]
    assert (last["prompt_eval_duration"], last["eval_duration"]) == (3e6, 5e6)
    assert 60e9 < last["load_duration"] == pytest.approx(last["total_duration"] - 9e6, abs=2)
    assert last["vinotap"]["warnings"] == ["Careful."]
