import unicodedata

import pytest

from trueup.data.scripts import script_of
from trueup.data.sentences import repeats_sentence


@pytest.mark.parametrize(
    "text",
    [
        "The fox is red. The fox is red.",
        "The fox is red. It eats berries.\nthe fox is RED",
        "여우는 빨간색이에요. 여우는 빨간색이에요.",
        "여우는 빨간색이에요 여우는 빨간색이에요",
        "여우는 빨간색이에요. " + unicodedata.normalize("NFD", "여우는 빨간색이에요."),
        "狐狸是红色的。狐狸是红色的。",
        "狐狸是红色的，狐狸是红色的",
        "Yes. Yes.",
    ],
)
def test_a_sentence_that_is_said_twice_counts(text):
    assert repeats_sentence(text)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "The fox is red. The fox eats berries.",
        "여우는 빨간색이에요. 여우는 딸기를 먹어요.",
        "狐狸是红色的。狐狸吃草莓。",
        "Is it red? Yes. Is it blue? Yes.",
        "1. Mix.\n1. Bake.\n---\n---",
        "Both return early:\n```\nreturn default_value\nreturn default_value\n```",
        "It is 1000000000000000000000000000000 grams.",
    ],
)
def test_other_answers_do_not(text):
    assert not repeats_sentence(text)


@pytest.mark.parametrize(
    ("text", "script"),
    [
        ("What colour is the 여우?", "Latin-script"),
        ("Python으로 정렬하는 법", "Korean"),
        (unicodedata.normalize("NFD", "여우"), "Korean"),
        ("狐狸是什么颜色？", "Chinese"),
        ("狐は何色ですか", "Japanese"),
        ("Какого цвета лиса?", "Cyrillic-script"),
        ("12 + 7 = ?", None),
    ],
)
def test_a_texts_script_is_that_of_most_of_it(text, script):
    assert script_of(text) == script
