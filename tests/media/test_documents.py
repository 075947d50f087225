"""What is read from PDFs, TIFFs and text files."""

import io
import struct
import zipfile
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin
from pypdf.generic import BooleanObject, NameObject, NumberObject, RectangleObject, TextStringObject
from reportlab.lib.pagesizes import A4
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase import cidfonts, pdfmetrics, ttfonts

from tests.support.documents import encrypted, pdf, pdf_without_pages, rewritten, scan, tiff
from tests.support.pictures import draw_text, encode, number_png
from vinotap_service.chat.messages import Document, Page
from vinotap_service.errors import Reason, RequestError
from vinotap_service.media.documents.contents import Allowance
from vinotap_service.media.documents.reader import DocumentReader
from vinotap_service.media.documents.selection import choose, write_ranges

READER = DocumentReader(max_megapixels=128, owns_process=False)
CARDS = [draw_text(number, (192, 128), "L") for number in (11, 47, 80)]
WORDS = pdf("One.", "Two.", "Three.")


def read(data, pages="", reader=READER, **limits):
    return reader.read(Document(data, field="file 2", pages=pages), Allowance(**limits)).pages


def texts(data, **options):
    return [page.text for page in read(data, **options)]


def rendered(data, **options):
    files = READER.render(data, [Page(b"", page.index, page.size) for page in read(data, **options)], "file 2")
    return [Image.open(io.BytesIO(file)) for file in files]


def assert_shows(images, expected, tolerance=3):
    for image, card in zip(images, expected, strict=True):
        assert image.width / image.height == pytest.approx(card.width / card.height, rel=0.01)
        small = image.convert("L").resize(card.size, Image.Resampling.BOX)
        assert np.abs(np.asarray(small, float) - np.asarray(card, float)).mean() < tolerance


def refusal(data, **options):
    with pytest.raises(RequestError, match="file 2") as caught:
        read(data, **options)
    assert caught.value.field.startswith("file 2")
    return caught.value


@pytest.mark.parametrize(
    ("pages", "chosen"),
    [("", "1-9"), ("2", "2"), ("1-3,7,8-", "1-3,7-9"), (" 5, 2 \u2013 3 ,2-2", "2-3,5"), ("8-20", "8-9")],
)
def test_a_choice_of_pages(pages, chosen):
    assert write_ranges(choose(pages, 9, "file")) == chosen


@pytest.mark.parametrize("pages", ["0", "3-2", "-1", "1,,2", "two", "1.5", "4", "4-", "1," * 600 + "1"])
def test_a_bad_choice_of_pages(pages):
    assert (refusal(WORDS, pages=pages).reason, refusal(WORDS, pages=pages).field) == (
        Reason.INVALID_VALUE,
        "file 2.pages",
    )


SAME_PDFS = {
    "clean": lambda: WORDS,
    "with only an owner's password": lambda: encrypted(WORDS, ""),
    "padded": lambda: WORDS + bytes(5000),
    "after a mail's header": lambda: b"Content-Type: application/pdf\r\n\r\n" + WORDS,
    "with a wrong index": lambda: WORDS[: WORDS.rindex(b"startxref")] + b"startxref\n7\n%%EOF",
    "before a web page's footer": lambda: WORDS + b"<p>An object</p><script>var obj</script>",
}


@pytest.mark.parametrize("kind", SAME_PDFS)
def test_the_text_of_each_page(kind):
    assert texts(SAME_PDFS[kind]()) == ["One.", "Two.", "Three."]
    assert texts(SAME_PDFS[kind](), pages="3,1") == ["One.", "Three."]


@pytest.mark.parametrize("drawn", [0, 90, 180, 270])
@pytest.mark.parametrize("shown", [0, 90, 180, 270])
def test_lines_keep_their_order_and_their_breaks_on_a_turned_page(drawn, shown):
    def draw(canvas):
        canvas.translate(A4[0] / 2, A4[1] / 2)
        canvas.rotate(drawn)
        for index, row in enumerate(rows):
            canvas.drawString(-280, -200 - 14 * index, row)
        canvas.drawString(-2000, 0, "Off the page")

    rows = [f"{year} revenue {year % 7}50" for year in range(2021, 2026)]
    assert texts(rewritten(pdf(draw), lambda writer: writer.pages[0].rotate(shown))) == ["\n".join(rows)]


def test_lines_and_hyphens_are_kept_as_printed():
    assert texts(pdf("A well-\nknown inter-\nnational\nfirm.")) == ["A well-\nknown inter-\nnational\nfirm."]


def test_japanese_text():
    pdfmetrics.registerFont(cidfonts.UnicodeCIDFont("HeiseiMin-W3"))
    words = "\u8acb\u6c42\u66f8\u306e\u5408\u8a08"
    assert texts(pdf(words, font="HeiseiMin-W3")) == [words]


def test_a_font_that_hides_its_letters_makes_a_picture():
    def without_map(writer):
        for font in writer.pages[0]["/Resources"]["/Font"].values():
            font.get_object().pop("/ToUnicode", None)

    pdfmetrics.registerFont(ttfonts.TTFont("Vera", "Vera.ttf", asciiReadable=False))
    data = pdf("The total is due in March.", font="Vera")
    assert texts(data) == ["The total is due in March."]
    assert [(page.kind, page.text) for page in read(rewritten(data, without_map))] == [("picture", "")]


def test_pages_are_told_apart():
    def white_ground(canvas):
        canvas.setFillGray(1)
        canvas.rect(0, 0, *A4, stroke=0, fill=1)

    def scan_with(words):
        def draw(canvas):
            canvas.beginForm(name := f"scan{len(words)}")
            canvas.drawImage(ImageReader(CARDS[0]), 0, 0, 10, 14)
            canvas.endForm()
            canvas.drawString(20, 20, words)
            canvas.scale(59, 59)
            canvas.doForm(name)

        return draw

    pages = {
        "text": ["Hi.", scan_with("What OCR found. " * 8)],
        "blank": [None, white_ground],
        "picture": [scan(1), lambda canvas: canvas.circle(300, 400, 100)],
        "captioned": [scan_with("Scanned with a phone")],
    }
    found = read(pdf(*(page for some in pages.values() for page in some)))
    assert [page.kind for page in found] == [kind for kind, some in pages.items() for _ in some]

    def pasted(canvas):
        canvas.drawImage(ImageReader(CARDS[0]), 90, 130, 410, 570)
        canvas.drawString(300, 40, "2")

    found = read(pdf("Hi.", scan_with("Downloaded from a library. " * 4), pasted))
    assert [(page.kind, page.is_illustrated) for page in found] == [("text", False), ("text", True), ("text", True)]


def form(canvas):
    canvas.drawString(72, 750, "Application")
    canvas.acroForm.textfield(name="f1", tooltip="Surname", value="Okafor", x=72, y=600, width=400, fontSize=24)
    canvas.acroForm.textfield(name="Empty", x=72, y=550)
    canvas.acroForm.textfield(name="Secret", value="unseen", x=72, y=500, annotationFlags="hidden")
    canvas.acroForm.checkbox(name="Member", checked=True, x=72, y=450)
    for index, value in enumerate(["cash", "card"]):
        canvas.acroForm.radio(name="Pays", value=value, selected=value == "card", x=72 + 50 * index, y=400)
    canvas.textAnnotation("Check this", Rect=(72, 300, 92, 320))


def test_a_filled_form_gives_its_values():
    assert texts(pdf(form)) == ["Application\nSurname: Okafor\nMember: Yes\nPays: card\nNote: Check this"]
    merged = rewritten(pdf(form), lambda writer: writer.root_object.pop("/AcroForm"))
    assert "Okafor" in texts(merged)[0]


def test_a_value_is_drawn_though_its_filler_left_that_to_the_viewer():
    def filled(value):
        def change(writer):
            field = writer.pages[0]["/Annots"][0].get_object()
            field.pop("/AP")
            field[NameObject("/V")] = TextStringObject(value)

        return np.asarray(rendered(rewritten(pdf(form), change))[0].convert("L")) < 100

    assert (filled("Okafor") != filled("")).sum() > 300


def test_a_page_is_rendered_upright():
    assert_shows(rendered(pdf(*CARDS, size=(192, 128)), pages="2-"), CARDS[1:])
    sideways = pdf(CARDS[1].transpose(Image.Transpose.ROTATE_90), size=(128, 192))
    assert_shows(rendered(rewritten(sideways, lambda writer: writer.pages[0].rotate(90))), CARDS[1:2])
    assert rendered(pdf(Image.new("RGB", (8, 8), "red")))[0].getpixel((500, 500)) == (255, 0, 0)


@pytest.mark.parametrize("size", [(14_400, 14_400), (1e9, 1e9), (1e7, 3), (0.5, 0.5)])
def test_a_page_of_any_size_takes_the_same_memory(size):
    def resize(writer):
        writer.pages[0].mediabox = RectangleObject((0, 0, *size))

    [image] = rendered(rewritten(pdf("Hi"), resize))
    assert image.width * image.height < 1.81e6


def test_an_enormous_picture_on_a_page_is_refused_before_it_is_decoded():
    def enlarge(writer):
        [image] = writer.pages[1]["/Resources"]["/XObject"].values()
        image.get_object().update({NameObject(side): NumberObject(60_000) for side in ("/Width", "/Height")})

    error = refusal(rewritten(pdf("Hi", CARDS[0]), enlarge))
    assert "3600 megapixels (60000x60000) on page 2" in str(error)
    assert error.reason is Reason.LIMIT_EXCEEDED


def docx():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("word/document.xml", "<w:document/>")
    return buffer.getvalue()


def dynamic_form(writer):
    writer.root_object["/AcroForm"][NameObject("/XFA")] = RectangleObject((0, 0, 0, 0))
    writer.root_object[NameObject("/NeedsRendering")] = BooleanObject(True)


UNREADABLE = {
    "encrypted": lambda: encrypted(WORDS),
    "cut off": lambda: WORDS[: len(WORDS) * 9 // 10],
    "cut off;": lambda: WORDS + WORDS[100:900],  # within an update
    "no pages": pdf_without_pages,
    "damaged": lambda: b"%PDF-1.7\nnonsense\n%%EOF",
    "XFA": lambda: rewritten(pdf(form), dynamic_form),
    "empty": lambda: b"",
    "office document": docx,
    "UTF-8": lambda: "Caf\u00e9 au lait".encode("cp1252"),
    "NUL bytes": lambda: "No byte order mark".encode("utf-16-le"),
    "whole picture": lambda: number_png(1)[:20],
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_an_unreadable_file_is_refused_with_its_cause(cause):
    error = refusal(UNREADABLE[cause]())
    assert (error.reason, cause in str(error)) == (Reason.INVALID_DOCUMENT, True)


def test_the_limits_count_what_is_chosen():
    assert "3 pages to read, and the limit is 2 (--max-pages)" in str(refusal(WORDS, max_pages=2))
    assert texts(WORDS, pages="2-", max_pages=2) == ["Two.", "Three."]
    for data in WORDS, b"One. Two. Three.":
        assert "--max-text-mb" in str(refusal(data, max_text_mb=1e-5))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["BMW, Caf\u00e9\n  \U0001f422", "A PDF starts with %PDF-1.7\nand so on"])
def test_a_text_file(encoding, text):
    assert texts(f"{text}\n".replace("\n", "\r\n").encode(encoding)) == [text]


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}, {"big_tiff": True}])
def test_every_page_of_a_tiff(options):
    cards = [CARDS[0], CARDS[1].transpose(Image.Transpose.ROTATE_90), CARDS[2]]
    data = tiff(cards[0].convert("1"), cards[1].convert("RGB"), cards[2].convert("P"), **options)
    assert_shows(rendered(data), cards)
    assert_shows(rendered(data, pages="3"), cards[2:])


def test_thumbnails_are_not_pages():
    with TiffImagePlugin.AppendingTiffWriter(buffer := io.BytesIO()) as file:
        for card in CARDS[:2]:
            for image, kind in (card.reduce(4), 1), (card, 2):
                image.save(file, "TIFF", tiffinfo={254: kind})
                file.newFrame()
    assert_shows(rendered(buffer.getvalue()), CARDS[:2])


@pytest.mark.parametrize("count", [1, 2])
def test_a_fax_is_not_squashed(count):
    lines = [card.resize((192, 64)).convert("1", dither=Image.Dither.NONE) for card in CARDS[:count]]
    assert_shows(rendered(tiff(*lines, compression="group3", dpi=(204, 102))), CARDS[:count])


def test_a_tiff_page_that_was_scanned_sideways_is_upright():
    sideways = [card.transpose(Image.Transpose.ROTATE_90) for card in CARDS]
    assert_shows(rendered(tiff(*sideways, tiffinfo={274: 6})), CARDS)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_a_cut_off_tiff_never_passes_for_a_shorter_one(compression):
    cards = [card.reduce(8) for card in CARDS]
    data = tiff(*cards, compression=compression)
    for length in range(4, len(data.rstrip(b"\0")), 3):
        with suppress(RequestError):
            assert_shows(rendered(data[:length]), cards)


def test_a_tiff_whose_pages_form_a_ring_ends():
    data = bytearray(encode(CARDS[0], "TIFF"))
    [first] = struct.unpack_from("<I", data, 4)
    struct.pack_into("<I", data, first + 2 + 12 * struct.unpack_from("<H", data, first)[0], first)
    assert len(read(bytes(data))) == 1


def test_each_page_of_a_tiff_is_held_to_the_size_limit():
    error = refusal(tiff(CARDS[0], scan(1)), reader=DocumentReader(0.5, False))
    assert "on page 2" in str(error)
    assert "--max-image-megapixels" in str(error)
