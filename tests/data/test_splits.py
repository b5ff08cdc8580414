import random
from collections import Counter

import pytest
import tiny
from tiny import assistant, user

from trueup.configs.recipe import build_recipe
from trueup.data.decontaminate import unseen_test_examples
from trueup.data.formats.load import read_examples
from trueup.data.splits import split_of, split_pairs, split_train_held_out
from trueup.data.types import Example


def test_weights_repeat_or_thin_out_training_records_and_never_held_out_ones():
    def sizes(weight):
        return tuple(
            map(
                len, split_train_held_out([Example([user(f"Q{n}")], weight=weight) for n in range(2000)], 0.1)
            )
        )

    train, unseen = sizes(1)
    assert sizes(3) == (3 * train, unseen)
    assert sizes(0.25) == (pytest.approx(train / 4, rel=0.15), unseen)


def test_pairs_without_a_prompt_are_split_too():
    assert (
        150
        < len(split_train_held_out([Example([user("")], (f"a{n}", "b")) for n in range(2000)], 0.1)[1])
        < 250
    )


def test_a_test_prompt_that_a_later_turn_or_the_corpus_holds_is_not_used(tmp_path):
    prompts = [[user(f"What do you make of the number {n}, my friend?")] for n in range(200)]
    asked, quoted, *clean = (prompt for prompt in prompts if split_of(Example(prompt), 0.1) == "test")
    opening = next(prompt for prompt in prompts if split_of(Example(prompt), 0.1) == "train")
    chats = tiny.write_jsonl(
        tmp_path / "a.jsonl", [{"messages": [*opening, assistant("a"), *asked, assistant("b")]}]
    )
    (tmp_path / "a.txt").write_text(f'She said: "{quoted[0]["content"].upper()}" and left.', encoding="utf-8")
    recipe, counts = (
        build_recipe({"sft.data": str(chats), "pretrain.data": str(tmp_path / "a.txt")}),
        Counter(),
    )
    assert (
        [e.prompt for e in unseen_test_examples(recipe, "ppo", list(map(Example, prompts)), counts)]
        == clean
        != []
    )
    assert counts == {"test records seen in training": 2}


def test_a_prompts_split_ignores_order_spelling_and_later_turns():
    examples = [Example([user(f"Question {n} 한글")]) for n in range(2000)]
    train, unseen = split_train_held_out(examples, 0.1)
    assert len(unseen) == pytest.approx(200, abs=40) and len(train) + len(unseen) == 2000
    assert split_train_held_out(random.Random(0).sample(examples, 2000), 0.1)[1] == unseen
    for example in unseen:
        typed = " " + example.prompt[0]["content"].upper().replace("한", "\u1112\u1161\u11ab")
        assert (
            split_of(Example([user(typed), assistant("a"), user("b")]), 0.1)
            == split_of(example, 0.1)
            != "train"
        )


SHOTS = [user("What is 1 + 1?"), assistant("2"), user("What is 2 + 2?"), assistant("4")]


def few_shot_file(tmp_path):
    rows = [{"messages": [*SHOTS, user(f"What is {n} + 9?"), assistant(str(n + 9))]} for n in range(200)]
    return tiny.write_jsonl(tmp_path / "shots.jsonl", rows)


def test_prompts_that_share_few_shot_turns_are_split_by_their_own_question(tmp_path):
    examples = read_examples(few_shot_file(tmp_path), "prompts")[0]
    assert len(split_train_held_out(examples, 0.3)[1]) == pytest.approx(60, abs=15)
    assert [split_of(e, 0.3) for e in examples] == [split_of(Example(e.prompt[-1:]), 0.3) for e in examples]


def test_a_chat_saved_once_for_each_of_its_turns_stays_on_one_side(tmp_path):
    turns = [turn for n in range(30) for turn in (user(f"Step {n}?"), assistant(f"Done {n}."))]
    rows = [{"messages": turns[:end]} for end in range(2, 61, 2)]
    examples = read_examples(tiny.write_jsonl(tmp_path / "a.jsonl", rows), "sft")[0]
    assert len({split_of(example, 0.5) for example in examples}) == 1


def test_what_a_stage_split_by_its_first_turn_trained_on_is_no_test_prompt(tmp_path):
    path = few_shot_file(tmp_path)
    recipe, examples = build_recipe({"sft.data": str(path)}), read_examples(path, "prompts")[0]
    assert split_of(Example(SHOTS[:1]), 0.1) == "train"  # so that stage trained on every record
    assert unseen_test_examples(recipe, "ppo", examples, Counter())
    assert not unseen_test_examples(recipe, "ppo", examples, Counter(), ["sft"])


def test_a_short_test_prompt_that_the_corpus_quotes_is_not_used(tmp_path):
    texts = [" ".join([f"fox{n}", *["runs"] * (n % 7)]) + "?" for n in range(400)]
    test = [text for text in texts if split_of(Example([user(text)]), 0.5) == "test"]
    near_misses = [text.replace(" ", " never ", 1) for text in test[1::2] if " " in text]
    tiny.write_lines(tmp_path / "a.txt", [f'"{text.upper()}" she said.' for text in test[::2] + near_misses])
    recipe = build_recipe({"pretrain.data": str(tmp_path / "a.txt"), "held_out": 0.5})
    kept = unseen_test_examples(recipe, "ppo", [Example([user(text)]) for text in texts], Counter())
    assert [example.question for example in kept] == test[1::2]


@pytest.mark.parametrize(("texts", "pairs"), [(60, 600), (3000, 600), (600, 900)])
def test_no_text_of_pairs_without_a_prompt_is_on_both_sides(texts, pairs):
    rng, counts = random.Random(texts), Counter()
    examples = [
        Example([user("")], tuple(f"t{n}" for n in rng.sample(range(texts), 2))) for _ in range(pairs)
    ]
    sides = split_pairs(examples, 0.1, counts)
    train, unseen = ({text for pair in side for text in pair.answers} for side in sides)
    assert unseen and not train & unseen
    assert len(sides[0]) > pairs / 2 and sum(map(len, sides)) + counts.total() == pairs


def test_pairs_that_all_share_one_text_are_all_trained_on():
    examples = [Example([user("")], (f"a{n}", "I do not know.")) for n in range(100)]
    assert split_pairs(examples, 0.45, Counter()) == (examples, [])
