import random
from compression import bz2, gzip, lzma, zstd

import pytest

from trueup.configs.errors import UserError
from trueup.configs.files import DETECTED_BYTES, open_text
from trueup.configs.recipe import read_settings
from trueup.configs.sources import Source
from trueup.data.corpus.documents import read_documents
from trueup.data.formats.load import read_examples

COMPRESSORS = {".gz": gzip.compress, ".zst": zstd.compress, ".xz": lzma.compress, ".bz2": bz2.compress}
ENGLISH = "The fox lives in the forest, and when the night comes it goes out to look for something to eat.\n"
KOREAN = "여우는 숲에 살고 있으며, 밤이 되면 먹을 것을 찾으러 밖으로 나갑니다.\n"
MANY_LINES = DETECTED_BYTES // len(ENGLISH) + 10


def read(path, content, encoding=None):
    path.write_bytes(content)
    with open_text(path, encoding) as file:
        return file.read()


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("case", [str.lower, str.upper])
def test_compressed_files_are_found_and_read(tmp_path, suffix, case):
    compress = COMPRESSORS[suffix]
    (tmp_path / case(f"a.csv{suffix}")).write_bytes(compress(b"Q,A\none,1\n") + compress(b"two,2\n"))
    (tmp_path / case(f"b.jsonl{suffix}")).write_bytes(compress(b'{"Q": "three", "A": "3"}\n'))
    for source in (tmp_path, tmp_path / case(f"*{suffix}")):
        examples, _ = read_examples([Source(path=str(source))], "sft")
        assert [example.answers for example in examples] == [("1",), ("2",), ("3",)]
    book = tmp_path / case(f"c.txt{suffix}")
    book.write_bytes(compress(KOREAN.encode("cp949")))
    assert list(read_documents(book)) == [(KOREAN.strip(), 1.0)]


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("encoding", [None, "utf-8"])
def test_a_damaged_compressed_file_gets_one_message(tmp_path, suffix, encoding):
    whole = COMPRESSORS[suffix](ENGLISH.encode() * 50)
    for content in (whole[:-9], whole[:6] + b"\xff" * 40 + whole[46:], ENGLISH.encode()):
        with pytest.raises(UserError, match=f"a.txt{suffix} is damaged, cut short, or not a {suffix} file"):
            read(tmp_path / f"a.txt{suffix}", content, encoding)


def test_a_missing_compressed_file_is_not_called_damaged(tmp_path):
    with pytest.raises(UserError, match="Cannot read"), open_text(tmp_path / "a.zst"):
        pass


@pytest.mark.parametrize(
    "text",
    [
        "",
        "네",
        "🦊",
        "\x1b[0m\x1b[1m",
        "a ~{<:Ky2;S{#,NpJ)l6HK!#~} b",
        "%PDF- starts a café's menu",
        ENGLISH * MANY_LINES + "café",
        "a" * (DETECTED_BYTES - 1) + "네",
    ],
    ids=range(8),
)
def test_valid_utf8_always_reads(tmp_path, text):
    assert read(tmp_path / "a.txt", text.encode()) == text


@pytest.mark.parametrize("lines", [3, 300, MANY_LINES])
@pytest.mark.parametrize("many", [False, True])
@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("stray", [b"\x92", b"\xe9"])
def test_a_stray_byte_in_utf8_is_refused_with_its_line(tmp_path, lines, many, early, stray):
    good = (KOREAN * lines if many else ENGLISH * (lines - 1) + "A café.\n").encode()
    bad = b"It" + stray + b"s me.\n"
    content = b"Title\n" + (bad + good if early else good + bad)
    line = 2 if early else lines + 2
    with pytest.raises(UserError, match=f"a.txt:{line}: the byte 0x{stray.hex().upper()} is not utf-8"):
        read(tmp_path / "a.txt", content)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (ENGLISH * 30 + "It’s the “red” one.\n", "cp1252"),
        ("A café, à la carte.\n" + ENGLISH * 30, "cp1252"),
        (ENGLISH * 5000 + "It’s red.\n", "cp1252"),
        (ENGLISH * 30 + "Add ½ cup.\n", "cp1252"),
        (KOREAN * 3, "cp949"),
        (ENGLISH * 5000 + KOREAN * 300, "cp949"),
        (ENGLISH + "니", "utf-16"),
        ("狐狸住在森林里，天黑以后就出来找东西吃。\n" * 3, "gbk"),
        (
            "Lis mieszka w lesie, a kiedy przychodzi noc, wychodzi szukać czegoś do jedzenia.\n" * 3,
            "iso8859-2",
        ),
        ("Лиса живёт в лесу, и когда наступает ночь, она выходит искать еду.\n" * 3, "cp1251"),
    ],
    ids=range(10),
)
def test_legacy_files_of_ordinary_size_read(tmp_path, text, encoding):
    assert read(tmp_path / "a.txt", text.encode(encoding)) == text


def test_an_unsure_guess_is_shown_and_not_used(tmp_path):
    content = "Q,A\nyes,네\n".encode("cp949")
    with pytest.raises(
        UserError, match=r"a.csv:2: .* best guess is \S+, with a confidence of \d%.*encoding key"
    ):
        read(tmp_path / "a.csv", content)
    assert read(tmp_path / "a.csv", content, "cp949") == "Q,A\nyes,네\n"


def test_a_recipe_is_told_to_be_saved_as_utf8(tmp_path):
    (tmp_path / "r.yaml").write_bytes("# да\nseed: 1\n".encode("cp1251"))
    with pytest.raises(UserError, match=r"r\.yaml:1: .*Save it as UTF-8 or, if it is a data file"):
        read_settings(tmp_path / "r.yaml")


def test_what_no_encoding_fits_is_refused(tmp_path):
    with pytest.raises(UserError, match="does not look like text"):
        read(tmp_path / "a.txt", random.Random(0).randbytes(9000))
    with pytest.raises(UserError, match="is not utf-16 text throughout"):
        read(tmp_path / "a.txt", "text".encode("utf-16")[:-1], "utf-16")


@pytest.mark.parametrize("korean_rows", [1, 15])
def test_a_few_korean_rows_among_many_english_ones_read_as_cp949(tmp_path, korean_rows):
    english = [f"What is the colour of house number {n}?,It is red with a green door.\n" for n in range(300)]
    text = "".join(english + ["오늘 날씨가 어때요?,하루 종일 맑겠습니다.\n"] * korean_rows)
    (tmp_path / "a.csv").write_bytes(text.encode("cp949"))
    with open_text(tmp_path / "a.csv") as file:
        assert file.read() == text
