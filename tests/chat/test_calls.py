import pytest

from vinotap_service.chat.formats.gemma import GemmaFormat
from vinotap_service.chat.formats.hermes import HermesFormat
from vinotap_service.chat.formats.lfm2 import Lfm2Format

AWKWARD = {"from": 'a "b", c: {d} (e=f) \\ \n é', "n": -1.5e3, "all": [True, None, {"x y": []}], "none": "None true"}


@pytest.mark.parametrize(
    ("syntax", "body", "calls"),
    [
        (HermesFormat(), '\n{"name": "f", "arguments": {"a": 1}}\n', [("f", {"a": 1})]),
        (HermesFormat(), '{"arguments": "{\\"a\\": 1}", "name": "f"}', [("f", {"a": 1})]),
        (HermesFormat(), '[{"name": "f"}, {"name": "g", "parameters": {"a": "\n"}}]', [("f", {}), ("g", {"a": "\n"})]),
        (GemmaFormat(), "call:get-time{}", [("get-time", {})]),
        (
            GemmaFormat(),
            'call:f{a:<|"|>x, y: "z" \\{<|"|>,b:[1,<|"|><|"|>,{c d:true}],e:None,<|"|>g<|"|>:-2.5}',
            [("f", {"a": 'x, y: "z" \\{', "b": [1, "", {"c d": True}], "e": None, "g": -2.5})],
        ),
        (Lfm2Format(), '[get_status(candidate_id="12345")]', [("get_status", {"candidate_id": "12345"})]),
        (
            Lfm2Format(),
            "[a.b-c(from='x=(1', ok=True, no=false, d={'k': [None, (1, 2)]}), g()]",
            [("a.b-c", {"from": "x=(1", "ok": True, "no": False, "d": {"k": [None, (1, 2)]}}), ("g", {})],
        ),
        (Lfm2Format(), r"""[f(q='it's', p="C:\Users")]""", [("f", {"q": "it's", "p": r"C:\Users"})]),
        (Lfm2Format(), "f(a='two\nlines')", [("f", {"a": "two\nlines"})]),
        (Lfm2Format(), '[{"name": "f", "arguments": {"a": 1}}]', [("f", {"a": 1})]),
    ],
)
def test_calls_as_the_makers_write_them(syntax, body, calls):
    assert syntax.read(body) == calls


@pytest.mark.parametrize("syntax", [HermesFormat(), GemmaFormat(), Lfm2Format()])
def test_what_is_written_reads_back(syntax):
    calls = [("f", AWKWARD), ("g", {})]
    assert [call for body in syntax.bodies(calls) for call in syntax.read(body)] == calls


@pytest.mark.parametrize("syntax", [HermesFormat(), GemmaFormat(), Lfm2Format()])
@pytest.mark.parametrize("body", ["", "[]", "5", '{"name": 1}', "call:f{a}", "[f(1)]", "[f(a=b)]", "[f(a=1]", ")"])
def test_anything_else_is_no_call(syntax, body):
    with pytest.raises(ValueError):  # noqa: PT011
        syntax.read(body)
