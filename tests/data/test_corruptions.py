import random

import pytest
from tiny import user

from trueup.data.corruptions import TRAINED, UNSEEN, corrupt, kinds_that_labels_prefer
from trueup.data.sentences import repeats_sentence
from trueup.data.types import Example

ANSWERS = [
    "The fox is red. It eats berries, and lives in the forest.",
    "여우는 빨간색이에요. 여우는 딸기를 먹어요.",
    "狐狸是红色的。狐狸吃草莓。",
]


def spoiled(kind, answer, seed=0):
    return corrupt(kind, answer, "Tell me about it.", "Owls sing. They sleep by day.", random.Random(seed))


@pytest.mark.parametrize("answer", ANSWERS)
def test_each_corruption_is_what_its_name_says_in_any_script(answer):
    for seed in range(20):
        made = {kind: spoiled(kind, answer, seed) for kind in TRAINED | UNSEEN}
        assert answer not in made.values() and made["empty"] == ""
        assert answer.startswith(made["cut_off"]) and made["cut_off"][-1].isalnum()
        assert made["doubled"].count(answer) == 2 and repeats_sentence(made["repeated_sentence"])
        assert made["padded"].removeprefix(answer).strip() in ("Owls sing.", "They sleep by day.")
        assert sorted(made["shuffled"].replace(" ", "")) == sorted(answer.replace(" ", ""))
        assert len(made["stuttering"]) > len(answer) and made["echo"] == "Tell me about it."


def test_reasoning_stays_whole_and_what_cannot_be_spoiled_is_not():
    reasoning = "<think>\nIt is a fox.\n</think>\n\n"
    assert spoiled("doubled", reasoning + "Red.") == reasoning + "Red. Red."
    assert spoiled("cut_off", "Red.") is spoiled("shuffled", "Red.") is spoiled("doubled", " ") is None
    assert spoiled("off_topic", "Owls sing. They sleep by day.") is None


def pairs(chosen, rejected, count=10):
    return [Example([user("Well?")], (chosen, rejected))] * count


def test_the_users_labels_overrule_a_kind_that_they_clearly_prefer():
    right, doubled = "The fox is red.", "The fox is red. The fox is red."
    assert kinds_that_labels_prefer(pairs("", right)) == ["empty"]
    assert kinds_that_labels_prefer(pairs("The fox is", right)) == ["cut_off"]
    assert kinds_that_labels_prefer(pairs(doubled, right)) == ["doubled", "repeated_sentence"]
    # These are a few noisy labels, a split vote, and a right answer that beats a wrong one despite its fault.
    for evidence in (pairs("", right, 3), pairs("", right) + pairs(right, "", 6), pairs(doubled, "No idea.")):
        assert kinds_that_labels_prefer(evidence) == []
