"""Page selections, durations, data URIs, forms, schema patterns and the headers of files."""

import asyncio
import base64
import io
import math
import re
import textwrap
from contextlib import closing, suppress
from urllib.parse import quote_from_bytes

import gguf
import httpx
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer
from PIL import Image

from tests.fuzz.cases import damaged, fuzz, text
from tests.support import gguf_files
from vinotap_gateway.core import forms
from vinotap_gateway.core.bodies import Body
from vinotap_gateway.core.errors import ApiError
from vinotap_gateway.dialects.ollama.requests import seconds_of
from vinotap_service.chat.schemas import patterns
from vinotap_service.errors import Reason, RequestError, StartupError
from vinotap_service.media import fetching
from vinotap_service.media.documents.selection import choose, write_ranges
from vinotap_service.media.documents.tiff import TiffFile
from vinotap_service.models.store.gguf.reader import GgufModel

CONTENT_TYPE = f"{forms.MULTIPART}; boundary=edge"
BYTES = [b"\0", b"\1", b"\x08", b"\x09", b"\x7f", b"\xff", b"\xff" * 4, b"\xff" * 8, bytes(4), bytes(8)]


def test_a_selection_of_pages_is_the_union_of_its_ranges():
    def make(rng):
        ranges = [sorted(rng.choices(range(1, 13), k=2)) for _ in range(rng.randint(1, 4))]
        pages = ",".join(f"{first}{rng.choice(['-', ' - ', chr(0x2013)])}{last}" for first, last in ranges)
        return ranges, pages, damaged(rng, pages, [*"0-, 9\n\u0663\u00b2", "9" * 12])

    def check(case):
        ranges, pages, odd = case
        chosen = choose(pages, 12, "file")
        assert chosen == sorted({page for first, last in ranges for page in range(first, last + 1)})
        assert choose(write_ranges(chosen), 12, "file") == chosen
        with suppress(RequestError):
            chosen = choose(odd, 12, "file")
            assert chosen == sorted(set(chosen) & set(range(1, 13))) != []

    fuzz(1000, make, check)


def test_a_duration_is_the_sum_of_its_parts():
    units = {"ns": 1e-9, "\u00b5s": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}

    def make(rng):
        parts = [
            (rng.choice(["0", "12", "1.5", ".5", "3."]), rng.choice(list(units))) for _ in range(rng.randint(1, 4))
        ]
        duration = "".join(map("".join, parts))
        return parts, duration, damaged(rng, duration, [*".e-+1 \n\u0663", "9" * 400])

    def check(case):
        parts, duration, odd = case
        assert seconds_of(f"-{duration}") == pytest.approx(-sum(float(count) * units[unit] for count, unit in parts))
        assert math.isfinite(seconds_of(odd) or 0)

    fuzz(1000, make, check)


def test_a_data_uri_gives_its_bytes_however_they_are_spelled(monkeypatch):
    def make(rng):
        data = rng.randbytes(rng.randrange(40))
        plain = rng.choice([base64.b64encode, base64.urlsafe_b64encode])(data).decode()
        spellings = [plain, plain.rstrip("="), "\r\n".join(textwrap.wrap(plain, 8)), quote_from_bytes(plain.encode())]
        uri = rng.choice([f"data:a/b;base64,{rng.choice(spellings)}", f"data:,{quote_from_bytes(data)}"])
        return data, uri, damaged(rng, uri, [*"=%,; é\0", "%f"])

    def check(case):
        data, uri, odd = case
        assert loop.run_until_complete(fetching._read_data_uri(uri, "image", Reason.INVALID_IMAGE)) == data
        with suppress(RequestError):
            loop.run_until_complete(fetching._read_data_uri(odd, "image", Reason.INVALID_IMAGE))

    monkeypatch.setattr(fetching, "_PIECE", 7)  # so that escapes fall on the pieces' borders
    with closing(asyncio.new_event_loop()) as loop:
        fuzz(500, make, check)


def test_a_form_gives_what_httpx_put_into_it():
    class Form(Body):
        file: bytes
        prompt: str
        include: list[str]

    def make(rng):
        file = damaged(rng, rng.randbytes(20), [b"\r\n", b"\r\n--edg", b"--", b"\r\n\r\n"]).replace(b"edge", b"")
        sent = {"file": file, "prompt": text(rng) + ".", "include": [text(rng) + "." for _ in range(rng.randint(1, 3))]}
        fields, headers = {"prompt": sent["prompt"], "include[]": sent["include"]}, {"content-type": CONTENT_TYPE}
        body = httpx.Request("POST", "/", data=fields, files={"file": (text(rng) + ".", file)}, headers=headers).read()
        encodings = [
            b"\r\nContent-Transfer-Encoding: %b\r\n" % name for name in (b"base64", b"quoted-printable", b"\xff")
        ]
        return sent, body, damaged(rng, body, [*BYTES, *encodings, b"\r\n", b"--edge", b'"', b";", b"*=", b"*0*="])

    def check(case):
        sent, body, odd = case
        assert forms._as_object(forms._parts(body, b"edge"), Form) == sent
        with suppress(ApiError):
            forms._as_object(forms._parts(odd, b"edge"), Form)

    fuzz(400, make, check)


@pytest.mark.filterwarnings("ignore::FutureWarning")  # of `&&` and `~~`, which Rust reads as operators
def test_a_respelled_pattern_matches_in_llguidance_what_it_does_in_python():
    """For the patterns that mean the same in JavaScript and in Python."""
    letters, tokenizer = "ab1 -&[]{}.^~_", LLTokenizer("byte")
    members = [*"ab1 &~{.", "a-b", r"\]", r"\[", r"\-", r"\^", r"\d", r"\w", r"\x61", r"\&", " -1"]

    def pattern(rng, depth=2):
        def atom():
            inside = "".join(rng.choices(members, k=rng.randint(1, 3)))
            kinds = [rng.choice([*"ab1 -&~_.]}"]), "\\" + rng.choice("-&[]{}.^~_ dwsW"), f"[{inside}]", f"[^{inside}]"]
            return rng.choice([*kinds, f"({pattern(rng, depth - 1)}|{pattern(rng, depth - 1)})"] if depth else kinds)

        return "".join(atom() + rng.choice(["", "", "*", "?", "{2}", "{0,2}"]) for _ in range(rng.randint(1, 2)))

    def matches(regex, strings):
        matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_regex(regex), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        tries = [(matcher.deep_copy(), list(one.encode())) for one in strings]
        return [copy.try_consume_tokens(tokens) == len(tokens) and copy.is_accepting() for copy, tokens in tries]

    def check(case):
        regex, strings = case
        expected = [bool(re.fullmatch(regex, one)) for one in strings]
        assert matches(patterns.translate(regex), strings) == expected
        others = patterns.other_than(strings[:5]).removeprefix("^").removesuffix("$")
        assert matches(others, strings) == [one not in strings[:5] for one in strings]
        return sum(expected)

    def make(rng):
        return pattern(rng), ["".join(rng.choices(letters, k=rng.randint(1, 3))) for _ in range(20)]

    assert sum(fuzz(100, make, check)) > 20


@pytest.mark.timeout(60)  # it took hours
@pytest.mark.parametrize("unit", ["[", "[:a", r"\p{"])
def test_a_long_pattern_that_never_closes_its_brackets_is_respelled(unit):
    assert LLMatcher.validate_grammar(LLMatcher.grammar_from_regex(patterns.translate(unit * 300_000)[:50]))


def test_a_gguf_tensor_with_no_values_is_a_damaged_header(tmp_path):
    path = gguf_files.write(tmp_path / "model.gguf", {"general.architecture": "llama"}, {"a": np.ones((0, 2), "f4")})
    with pytest.raises(StartupError, match="damaged header"):
        GgufModel(path, "model")


def test_a_damaged_gguf_file_is_refused_or_all_its_tensors_can_be_read(tmp_path):
    metadata = {"general.architecture": "llama", "general.alignment": 32, "split.count": 1, "a": [1.5], "b": ["x", "y"]}
    tensors = {"one": np.arange(6, dtype=np.float32).reshape(2, 3), "two": np.ones(4, np.float16)}
    sound = gguf_files.write(path := tmp_path / "model.gguf", metadata, tensors).read_bytes()
    theirs, ours = gguf.GGUFReader(path), GgufModel(path, "model")
    assert ours.metadata == {name: one.contents() for name, one in theirs.fields.items() if "GGUF." not in name}
    assert all(np.array_equal(ours.tensors[one.name].dequantize(), one.data) for one in theirs.tensors)
    del theirs

    def make(rng):
        at, new = rng.randrange(len(sound)), rng.choice([*BYTES, bytes([rng.randrange(16)])])
        return rng.choice([damaged(rng, sound, BYTES), sound[:at] + new + sound[at + len(new) :]])

    def check(data):
        path.write_bytes(data)
        try:
            model = GgufModel(path, "model")
        except StartupError:
            return False
        with np.errstate(all="ignore"):
            assert all(one.dequantize().size == math.prod(one.shape) for one in model.tensors.values())
        return True

    assert set(fuzz(500, make, check)) == {True, False}


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
def test_a_damaged_tiff_is_refused_or_counted():
    def make(rng):
        count, file, page = rng.randint(1, 4), io.BytesIO(), Image.new("L", (2, 2))
        page.save(file, "TIFF", save_all=True, append_images=[page] * (count - 1), big_tiff=rng.random() < 0.3)
        return count, file.getvalue(), damaged(rng, file.getvalue(), BYTES)

    def check(case):
        count, sound, odd = case
        assert TiffFile(sound, "file", 1).count == count
        with suppress(RequestError):
            tiff = TiffFile(odd, "file", 1)
            tiff.read(tiff.count, "auto")

    fuzz(150, make, check)
