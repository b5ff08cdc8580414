import random

import numpy as np
import pytest
import tiny

from trueup.configs.errors import UserError
from trueup.configs.sources import Source
from trueup.data.corpus import corpus as corpus_module
from trueup.data.corpus import documents, ngrams
from trueup.data.corpus.corpus import Corpus
from trueup.data.corpus.token_windows import corpus_tokenizer, corpus_windows


def read(path):
    return [document for document, _ in documents.read_documents(path)]


def stories(count, seed=0, words=150):
    rng = random.Random(seed)
    return [" ".join(f"Word{rng.randrange(500)}" for _ in range(words)) + "." for _ in range(count)]


def test_documents_end_at_markers_or_else_at_blank_lines(tmp_path):
    paragraph = "가나다 " * 599 + "끝"
    path = tmp_path / "a.txt"
    path.write_text(f"{paragraph}\n\nmore\n<|endoftext|>\ntwo<|endoftext|>three", encoding="utf-8")
    assert read(path) == [f"{paragraph}\n\nmore", "two", "three"]
    path.write_text(f"{paragraph}\n\nshort\n\n{paragraph}\n", encoding="utf-8-sig")
    assert read(path) == [paragraph, f"short\n\n{paragraph}"]
    assert read(tiny.write_jsonl(tmp_path / "a.jsonl", [{"text": "one<|endoftext|>two"}])) == ["one", "two"]


def test_markdown_keeps_a_heading_with_its_text_and_a_code_block_whole(tmp_path):
    start = "word " * 398 + "\n\n# A heading\n\n```\none\n\ntwo\n```"
    (tmp_path / "a.md").write_text(f"{start}\n\nNext", encoding="utf-8")
    assert read(tmp_path / "a.md") == [start, "Next"]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_an_endless_line_is_cut_between_words(tmp_path, name):
    (text,) = stories(1, words=90_000)
    (tmp_path / name).write_text(text if name == "a.txt" else f'{{"text": "{text}"}}', encoding="utf-8")
    pieces = read(tmp_path / name)
    assert " ".join(pieces) == text and max(map(len, pieces)) <= 2 * documents.MAX_CHARACTERS


@pytest.mark.parametrize("encoding", ["cp949", "utf-16", "utf-8-sig"])
def test_text_reads_in_the_encodings_that_windows_writes(tmp_path, encoding):
    text = "The fox lives in the forest.\n여우는 숲에 살고 있습니다."
    (tmp_path / "a.txt").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read(tmp_path / "a.txt") == [text]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", random.Random(0).randbytes(9000)),
        ("a.txt", "text".encode("utf-16-le")),
        ("a.gz", b"no"),
        ("a.txt", b" "),
        ("a.pdf", b"%PDF"),
    ],
    ids=range(5),
)
def test_what_is_not_text_is_refused(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=name):
        Corpus.open(tmp_path / name, 0)


@pytest.mark.parametrize("batch", [3000, 10**6])
def test_repeats_of_each_kind_go_and_distinct_documents_stay(tmp_path, monkeypatch, batch):
    monkeypatch.setattr(corpus_module, "in_batches", lambda texts: ngrams.in_batches(texts, batch))
    distinct = stories(200, seed=batch)
    recut = f"{distinct[7][500:]}\n{distinct[8]}\n{distinct[9][:500]}".lower()
    repeats = [distinct[0].upper(), distinct[1] + " The end.", recut]
    path = tiny.write_jsonl(tmp_path / "a.jsonl", distinct + repeats)
    corpus = Corpus.open(path, 0)
    assert list(corpus.documents(held_out=False)) == distinct
    assert +corpus.stats.dropped == {
        "exact duplicates": 1,
        "near duplicates": 1,
        "repeating earlier text": 1,
    }
    assert len(list(Corpus.open(path, 0, deduplicate=False).documents(held_out=False))) == 203


def test_eight_words_of_an_evaluation_file_remove_a_document_and_seven_do_not(tmp_path):
    texts = stories(5)
    quotes = [
        " ".join(text.split()[20 : 20 + count]).lower() + "?"
        for text, count in zip(texts, (8, 7), strict=False)
    ]
    test = tiny.write_jsonl(tmp_path / "test.jsonl", [{"any": {"layout": quotes}}])
    corpus = Corpus.open(tiny.write_jsonl(tmp_path / "a.jsonl", texts), 0, exclude=test)
    assert list(corpus.documents(held_out=False)) == texts[1:]
    assert +corpus.stats.dropped == {"overlapping evaluation text": 1}


def test_a_second_preparation_reads_no_text_and_another_tokenizer_gets_its_own_tokens(tmp_path, monkeypatch):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", stories(30, seed=5))

    def prepare(tokenizer=None):
        corpus = Corpus.open(path, 0.2)
        return np.concatenate(
            list(corpus_windows(corpus, tokenizer or corpus_tokenizer(corpus, 400, 256), 64)[0])
        )

    first = prepare()
    assert not np.array_equal(prepare(tiny.tokenizer(vocab_size=400)), first)
    monkeypatch.setattr(corpus_module, "read_documents", None)
    assert np.array_equal(prepare(), first)


def test_a_weight_repeats_a_sources_windows(tmp_path):
    paths = [tiny.write_jsonl(tmp_path / f"{text}.jsonl", [text]) for text in ("one", "two")]
    words = tiny.tokenizer()
    corpus = Corpus.open([Source(path=str(paths[0]), weight=3), Source(path=str(paths[1]))], 0)
    windows = corpus_windows(corpus, words, 64)[0]
    assert [words.decode(ids, skip_special_tokens=True) for ids in windows] == ["one"] * 3 + ["two"]
