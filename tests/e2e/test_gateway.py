"""What only HTTP has: OpenAI's shapes, SSE, CORS and the operators' routes."""

import math
import re
from collections import Counter

import pytest
from jsonschema import ValidationError
from prometheus_client.parser import text_string_to_metric_families

import vinotap
from tests.support import needs, schemas
from tests.support.api import RefusalError, checked, chunks_of, user
from tests.support.models import TEXT_MODEL
from tests.support.schemas import validate

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Tell me a story."}], "temperature": 0, "max_tokens": 3}
SPENDING = {"rank", "given_up", "budget_held", "cut_short"}
TIMES = {"load_ms", "queue_ms", "ttft_ms", "total_ms", "tokens_per_second"}


@pytest.fixture
def post(text_server):
    yield lambda route, **body: checked(text_server.http.post(route, json=body))
    text_server.assert_serving()


def test_openai_schemas_are_in_use(post):
    if not schemas.PATH.exists():
        needs.missing(f"OpenAI's schemas at {schemas.PATH}, or at $OPENAI_SCHEMAS")
    reply = validate(post(CHAT, **HELLO).json(), "CreateChatCompletionResponse")
    del reply["choices"][0]["message"]["refusal"]
    with pytest.raises(ValidationError):
        validate(reply, "CreateChatCompletionResponse")


def test_the_end_of_a_stream(post):
    response = post(CHAT, **HELLO, stream=True, stream_options={"include_usage": True})
    *pieces, finish, usage = chunks = chunks_of(response)
    assert [piece["choices"][0]["delta"].get("role") for piece in pieces] == ["assistant", None, None, None]
    assert (finish["choices"][0]["finish_reason"], finish["usage"]) == ("length", None)
    assert (usage["choices"], usage["usage"]["completion_tokens"], set(usage["vinotap"])) == ([], 3, TIMES | SPENDING)
    assert len({(chunk["id"], chunk["created"], chunk["system_fingerprint"]) for chunk in chunks}) == 1
    assert (response.headers["cache-control"], response.headers["x-accel-buffering"]) == ("no-cache", "no")
    assert response.headers["content-type"].startswith("text/event-stream")


def test_without_usage_the_last_finish_carries_the_times(post):
    chunks = chunks_of(post(CHAT, **HELLO, stream=True, n=2))
    assert ["vinotap" in chunk for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert all(chunk["choices"] and "usage" not in chunk for chunk in chunks)
    times = chunks[-1]["vinotap"]
    assert 0 <= times["queue_ms"] < times["ttft_ms"] < times["total_ms"]
    assert times["tokens_per_second"] > 0


def test_continuous_usage(post):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = chunks_of(post(CHAT, **HELLO, stream=True, stream_options=options))
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [0, 1, 2, 3, 3, 3]


def test_nulls_and_unknown_fields_are_as_if_absent(post):
    names = (
        "model top_p top_k min_p n stop seed stream stream_options logit_bias logprobs top_logprobs presence_penalty "
        "frequency_penalty repetition_penalty do_sample ignore_eos max_completion_tokens tools tool_choice user audio "
        "response_format reasoning_effort enable_thinking future_entropy echo best_of suffix prompt_cache_key"
    )
    extras = {**dict.fromkeys(names.split()), "unheard_of": {"a": 1}}
    message = {**HELLO["messages"][0], "name": None, "tool_calls": None, "unheard_of": 1}
    assert (
        post(CHAT, **HELLO | extras | {"messages": [message]}).json()["choices"]
        == post(CHAT, **HELLO).json()["choices"]
    )
    body = {"prompt": "Once", "temperature": 0, "max_tokens": 3}
    assert post(COMPLETIONS, **body, **extras).json()["choices"] == post(COMPLETIONS, **body).json()["choices"]


@pytest.mark.parametrize(
    "option",
    [
        {"audio": {"voice": "alloy", "format": "wav"}},
        {"modalities": ["text", "audio"]},
        {"web_search_options": {}},
        {"grammar": 'root ::= "a"'},
        {"suffix": "end"},
        {"best_of": 2},
    ],
)
def test_a_known_option_that_cannot_be_honoured_is_refused(post, option):
    with pytest.raises(RefusalError) as caught:
        post(COMPLETIONS, prompt="Once", max_tokens=1, **option)
    assert (caught.value.status, caught.value.code, [caught.value.param]) == (400, "unsupported", list(option))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not valid JSON"),
        (b"[]", "JSON object"),
        (b"{}", "messages: Field required"),
        (b'{"messages": "\xff"}', "not valid JSON"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', "not valid JSON"),
        (b'{"messages": [], "temperature": NaN}', "not valid JSON"),
        (b'{"messages": [{"role": "user"}], "temperature": 1e999}', "temperature"),
        (b'{"messages": [{"role": "user"}], "n": 99999999999999999999}', "n: "),
        (b'{"messages": [{"role": "user"}], "logit_bias": {"x": 1}}', "logit_bias"),
        (b'{"messages": [{"role": "king"}]}', "messages[0].role"),
        (b'{"messages": [{"role": "user", "content": 5}]}', "messages[0].content"),
        (b'{"messages": [{"role": "user", "content": [{"type": "text"}]}]}', "messages[0].content[0]"),
        (b'{"messages": [{"role": "user", "content": [{"type": "video_url"}]}]}', "messages[0].content[0].type"),
    ],
)
def test_a_malformed_body_is_a_400_that_names_the_cause(text_server, body, words):
    with pytest.raises(RefusalError, match=re.escape(words)) as caught:
        checked(text_server.http.post(CHAT, content=body))
    assert caught.value.status == 400


def test_a_prediction_changes_no_reply(post):
    body = {**HELLO, "max_tokens": 24}
    text = post(CHAT, **body).json()["choices"][0]["message"]["content"]
    for content in (text, [{"type": "text", "text": text[:40] + "<|im_end|> is wrong"}]):
        assert (
            post(CHAT, **body, prediction={"type": "content", "content": content}).json()["choices"][0]["message"][
                "content"
            ]
            == text
        )
    with pytest.raises(RefusalError, match="prediction has"):
        post(CHAT, **body, prediction={"type": "content", "content": "word " * 9000})


def test_max_completion_tokens_wins(post):
    assert post(CHAT, **HELLO, max_completion_tokens=5).json()["usage"]["completion_tokens"] == 5


def test_chat_logprobs(post):
    body = {**HELLO, "logprobs": True, "top_logprobs": 4}
    [choice] = validate(post(CHAT, **body).json(), "CreateChatCompletionResponse")["choices"]
    content = choice["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in content).decode() == choice["message"]["content"]
    for entry in content:
        top = [one["logprob"] for one in entry["top_logprobs"]]
        assert (len(top), top[0], top) == (4, entry["logprob"], sorted(top, reverse=True))
        assert sum(map(math.exp, top)) <= 1
    streamed = [chunk["choices"][0]["logprobs"] for chunk in chunks_of(post(CHAT, **body, stream=True))]
    assert [entry["token"] for part in streamed if part for entry in part["content"]] == [
        one["token"] for one in content
    ]


def test_echo_scores_the_prompt_as_generation_scored_it(post):
    [made] = post(COMPLETIONS, prompt="Once upon a", max_tokens=4, temperature=0, logprobs=0).json()["choices"]
    whole = "Once upon a" + made["text"]
    reply = post(COMPLETIONS, prompt=whole, max_tokens=0, echo=True, logprobs=2).json()
    [echoed] = validate(reply, "CreateCompletionResponse")["choices"]
    logprobs = echoed["logprobs"]
    assert echoed["text"] == whole == "".join(logprobs["tokens"])
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    assert logprobs["token_logprobs"][3:] == pytest.approx(made["logprobs"]["token_logprobs"], abs=0.2)
    assert [
        whole[at:].startswith(token) for at, token in zip(logprobs["text_offset"], logprobs["tokens"], strict=True)
    ] == [True] * 7
    chunks = chunks_of(
        post(COMPLETIONS, prompt="Once upon a", max_tokens=4, temperature=0, echo=True, logprobs=1, stream=True)
    )
    assert [at for chunk in chunks for at in chunk["choices"][0]["logprobs"]["text_offset"]] == logprobs["text_offset"]


def test_prompts_as_text_token_ids_and_lists_of_them(post, text_server):
    def texts(prompt, **options):
        reply = post(COMPLETIONS, prompt=prompt, max_tokens=2, temperature=0, echo=True, **options).json()
        assert [choice["index"] for choice in reply["choices"]] == list(range(len(reply["choices"])))
        return [choice["text"] for choice in reply["choices"]]

    prompts = ["One, two,", "A B C"]
    ids = [text_server.client.tokenize(prompt) for prompt in prompts]
    [first], [second] = map(texts, prompts)
    assert texts(ids[0]) == [first]
    assert texts(ids) == [first, second]
    assert texts(prompts * 20, n=2) == [first, first, second, second] * 20
    for bad in ([], [[]], [49152], [-1], [1.5], ["a", 1], 5):
        with pytest.raises(RefusalError, match="prompt") as caught:
            texts(bad)
        assert caught.value.status == 400


def test_models_and_the_context_in_force(text_server, cramped_server):
    for server, name, context in ((text_server, TEXT_MODEL, 8192), (cramped_server, "cramped", 22 * 32)):
        [model, _] = validate(server.http.get("/v1/models").json(), "ListModelsResponse")["data"]
        assert (model["id"], model["context_length"]) == (name, context)
        assert server.http.get(f"/v1/models/{name}").json() == model
        assert server.http.get("/health").json()["context_length"] == context
        assert server.http.post(CHAT, json={**HELLO, "model": "gpt-4"}).json()["model"] == name


def test_the_operators_default_applies_unless_the_request_has_its_own(cramped_server):
    def texts(**options):
        reply = cramped_server.http.post(CHAT, json={"messages": [user("Hi")], "max_tokens": 12, "n": 4, **options})
        return {choice["message"]["content"] for choice in reply.json()["choices"]}

    assert (len(texts()), len(texts(temperature=2))) == (1, 4)


def test_health_version_and_pool(text_server):
    text_server.wait_until_idle()
    health = text_server.http.get("/health").json()
    assert (health["status"], health["model"]) == ("ok", TEXT_MODEL)
    assert health["device"] in health["devices"]
    assert health["memory_bytes"] > 10**8
    assert health["uptime_seconds"] > 0
    assert text_server.http.get("/version").json() == {"version": vinotap.__version__}
    [replica] = text_server.http.get("/pool/status").json()["replicas"]
    assert replica.pop("pid") in [process.pid for process in text_server.processes()]
    assert replica.pop("kv_blocks_total") >= 8192 // 32
    [model] = replica.pop("models")
    assert (model["name"], model["state"], model["running"]) == (TEXT_MODEL, "ready", 0)
    assert health["models"] == [{"name": TEXT_MODEL, "task": "generate", "state": "ready", "detail": None}]
    assert replica == {"address": text_server.target, "ready": True, "running": 0, "waiting": 0, "kv_blocks_used": 0}


def test_docs_describe_the_request_bodies(text_server):
    assert "swagger" in text_server.http.get("/docs").text
    response = text_server.http.get("/openapi.json")
    assert "min_p" in str(response.json()["paths"][CHAT])
    assert set(re.findall(r"#/components/schemas/(\w+)", response.text)) <= set(
        response.json()["components"]["schemas"]
    )


def test_unknown_routes_and_methods_get_openais_error_shape(text_server):
    for response, status in ((text_server.http.get("/v1/absent"), 404), (text_server.http.get(CHAT), 405)):
        assert response.status_code == status
        assert validate(response.json(), "ErrorResponse")["error"]["message"]


def test_metrics_count_what_happened(text_server):
    def scrape():
        families = text_string_to_metric_families(text_server.http.get("/metrics").text)
        totals = Counter()  # over all models
        for one in (sample for family in families for sample in family.samples):
            labels = (value for name, value in one.labels.items() if name != "model")
            totals[one.name.removeprefix("vinotap_"), *labels] += one.value
        return totals

    before = scrape()
    usage = text_server.http.post(CHAT, json=HELLO).json()["usage"]
    text_server.http.post(CHAT, json={**HELLO, "n": 0})
    text_server.http.get("/made/up/path")
    after = scrape()
    grown = Counter({key: value - before[key] for key, value in after.items()})
    assert grown["prompt_tokens_total",] == usage["prompt_tokens"]
    assert grown["cached_tokens_total",] == usage["prompt_tokens_details"]["cached_tokens"]
    assert (grown["generated_tokens_total",], grown["per_token_seconds_count",], grown["errors_total",]) == (3, 2, 0)
    assert [grown[f"{name}_seconds_count",] for name in ("queue_wait", "first_token", "request")] == [1, 1, 1]
    assert grown["refusals_total", "invalid_value"] == grown["http_requests_total", CHAT, "400"] == 1
    assert grown["http_requests_total", CHAT, "200"] == grown["http_requests_total", "other", "404"] == 1
    assert after["service_up",] == 1
    assert after["kv_blocks_total",] > 0


@pytest.mark.parametrize("origin", ["https://app.example", "null", "https://other.example"])
def test_cors_is_off_except_for_listed_origins(text_server, cramped_server, origin):
    headers = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    for server, allowed in ((text_server, None), (cramped_server, None if "other" in origin else origin)):
        assert server.http.options(CHAT, headers=headers).headers.get("access-control-allow-origin") == allowed
        refused = server.http.post(CHAT, headers={"Origin": origin}, json={})
        assert refused.headers.get("access-control-allow-origin") == allowed


def test_a_page_cannot_get_around_cors_with_a_plain_form(text_server):
    headers = {"Origin": "https://other.example", "Content-Type": "text/plain"}
    assert text_server.http.post(COMPLETIONS, headers=headers, content='{"prompt": "Hi"}').status_code == 415
