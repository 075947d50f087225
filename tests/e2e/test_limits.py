"""Each limit is refused by name: at its default, and where a flag has moved it."""

import base64
import socket

import grpc
import pytest
from PIL import Image

import vinotap
from tests.support.api import RefusalError, checked, picture, tool, user
from tests.support.pictures import encode, png_claiming
from tests.support.servers import Server, wait_for

DOT = picture(encode(Image.new("RGB", (8, 8))))


def assert_names(refusal, flag, status=400):
    assert refusal.status == status
    assert flag in refusal.message


def test_the_size_of_a_request(vision, cramped):
    assert_names(vision.refusal("a" * (64 * 2**20 + 1)), "--max-request-mb", 413)
    assert_names(cramped.refusal("a" * (2**20 + 1)), "--max-request-mb", 413)


def test_the_size_of_its_text(vision):
    half = "a " * (2**21 + 1)
    assert vision.refusal(half).code == "context_length_exceeded"
    assert_names(vision.refusal(half * 15), "--max-text-mb")
    assert_names(vision.refusal([{"role": "system", "content": half}, user(half)]), "--max-text-mb")
    assert_names(vision.refusal([user(half)], tools=[tool("a", half)]), "--max-text-mb")
    assert_names(vision.refusal("é" * (2**22 + 1)), "--max-text-mb")


def test_a_picture_is_not_text(vision_server):
    file = base64.b64encode(encode(Image.new("RGB", (8, 8))) + bytes(7 * 2**20)).decode()
    url = f"data:image/png;base64,{file}"
    for route, body in (
        ("/v1/chat/completions", {"messages": [user(picture(url))], "max_tokens": 1}),
        ("/v1/chat/completions", {"messages": [user({"type": "image_url", "image_url": url})], "max_tokens": 1}),
        ("/api/generate", {"images": [file], "options": {"num_predict": 1}}),
        ("/chat", {"message": "", "images": [url], "max_new_tokens": 1}),
    ):
        assert vision_server.http.post(route, json=body).status_code == 200


def test_large_requests_share_a_bound_and_small_ones_pass(cramped_server):
    def post(padding):
        return cramped_server.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1, "x": " " * padding})

    def refusal_beside_an_unfinished_request():
        """If the two bodies arrive at once, the unfinished one may be refused instead, so it is worth another try."""
        with socket.create_connection(("127.0.0.1", cramped_server.http_port)) as unfinished:
            unfinished.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999\r\n\r\n")
            assert post(600_000).status_code == 200
            unfinished.sendall(b" " * 600_000)
            assert post(0).status_code == 200
            refused = post(600_000)
            assert post(0).status_code == 200
            return refused.status_code == 429 and refused

    refused = wait_for(refusal_beside_an_unfinished_request)
    assert "--max-buffered-mb" in refused.text
    assert refused.headers["retry-after"] == "1"
    wait_for(lambda: post(600_000).status_code == 200)


def test_a_body_of_unknown_length_is_bounded_too(cramped_server):
    assert cramped_server.http.post("/v1/completions", content=(b" " * 2**16 for _ in range(17))).status_code == 413


def test_pictures(vision):
    assert_names(vision.refusal([user(*[DOT] * 17)]), "--max-images")
    assert_names(vision.refusal([user(picture(png_claiming(16_000, 8001)))]), "--max-image-megapixels")
    assert vision.ask([user(*[DOT] * 16)], max_tokens=1).prompt_tokens > 16 * 64
    # These have no pixels to decode, so the refusal came from their headers.
    assert vision.refusal([user(*[picture(png_claiming(4000, 4000))] * 8)]).code == "context_length_exceeded"


def test_messages(text, cramped):
    assert_names(text.refusal([user("")] * 4097), "--max-messages")
    assert text.refusal([user("")] * 4096).code == "context_length_exceeded"
    assert_names(cramped.refusal([user("")] * 6), "--max-messages")


def test_stop_strings(text, cramped):
    stops = [f"stop {index}" for index in range(65)]
    assert_names(text.refusal("Hi", stop=stops), "--max-stop-strings")
    assert text.ask("Hi", stop=stops[:64], max_tokens=1).finish == "length"
    assert_names(cramped.refusal("Hi", stop=stops[:3]), "--max-stop-strings")


def test_tools(cramped):
    assert_names(cramped.refusal([user("Hi")], tools=[tool("a"), tool("b")]), "--max-tools")


def test_choices(text, cramped):
    assert_names(text.refusal("Hi", n=17), "--max-n")
    assert_names(cramped.refusal("Hi", n=5), "--max-n")


def post_nested(server, depth):
    body = '{"prompt": "Hi", "max_tokens": 1, "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"
    return checked(server.http.post("/v1/completions", content=body))


def test_json_depth(text_server, cramped_server):
    post_nested(text_server, 64)
    for server, depth in ((text_server, 65), (text_server, 500_000), (cramped_server, 9)):
        with pytest.raises(RefusalError, match="--max-json-depth"):
            post_nested(server, depth)


def test_prompts_and_tokenizing(cramped_server):
    with pytest.raises(RefusalError, match="--max-prompts"):
        checked(cramped_server.http.post("/v1/completions", json={"prompt": ["a"] * 10}))
    with pytest.raises(Exception, match="--max-tokenize-tokens"):
        cramped_server.client.tokenize(" a" * 101)
    with pytest.raises(Exception, match="--max-tokenize-tokens"):
        cramped_server.client.detokenize([5] * 101)


@pytest.mark.slow
def test_time_without_progress():
    # Encoding a tile takes far longer than this limit.
    with Server("--progress-timeout", 0.05) as server:
        body = {"messages": [user(DOT)], "max_tokens": 1}
        whole = server.ready().http.post("/v1/chat/completions", json=body)
        assert (whole.status_code, whole.json()["error"]["code"]) == (504, "no_progress")
        assert "--progress-timeout" in whole.text
        assert server.metric("timeouts_total") == 1
        server.wait_until_idle()
        with socket.create_connection(("127.0.0.1", server.http_port)) as stalled:
            stalled.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
            assert stalled.recv(100).startswith(b"HTTP/1.1 408")


def test_a_caller_who_stops_reading_loses_its_place(tiny_export):
    unbuffered = {"grpc.http2.bdp_probe": 0, "grpc.http2.lookahead_bytes": 1024}
    with (
        Server(tiny_export, "--progress-timeout", 1) as server,
        vinotap.Client(server.target, grpc_options=unbuffered) as client,
    ):
        server.ready()
        events = client.generate("Hi", n=16, ignore_eos=True, logprobs=True, top_logprobs=20)
        next(events)
        wait_for(lambda: server.metric("timeouts_total"))
        server.assert_serving()


def test_a_flood_of_tiny_values_is_refused_before_it_is_parsed(text_server):
    for filler in ("0,", "{},", "[[]],"):
        with pytest.raises(RefusalError, match="--max-values"):
            checked(text_server.http.post("/v1/completions", content=f'{{"prompt": [{filler * 1_000_000}0]}}'))
    floods = {"--max-values": b"\x0a\x00" * 30_000_000, "not a valid protobuf": b"\xff" * 100_000}
    with grpc.insecure_channel(text_server.target) as channel:
        for words, payload in floods.items():
            with pytest.raises(grpc.RpcError, match=words):
                list(channel.unary_stream("/vinotap.v1.GenerationService/Generate")(payload))
    text_server.assert_serving()
