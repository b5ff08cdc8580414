import pytest
from tiny import assistant, user

from trueup.data.demo import animals

ASKED = "Where does the fox live, and what does it eat?"


@pytest.mark.parametrize(
    ("answer", "score"),
    [
        ("The fox lives in the forest. The fox eats berries.", 1),
        ("The fox lives in the forest.", 0.5),
        ("The fox lives in the forest. The fox eats fish.", 0.5),
        ("The fox lives in the forest. The fox lives in the forest.", 0.5),
        ("The fox lives in the forest. The fox eats berries. The fox eats fish.", 2 / 3),
        ("여우는 숲에 살아요. 여우는 딸기를 먹어요.", 0.25),
        ("The owl lives in the forest.", 0),
        ("I do not know.", 0),
        ("", 0),
    ],
)
def test_the_judge_wants_right_complete_answers_in_the_askers_language(answer, score):
    assert animals.judge([[user(ASKED), assistant(answer)]]) == [pytest.approx(score)]


def test_every_question_is_distinct_and_its_true_answer_earns_full_marks():
    questions = animals.questions()
    assert len({question[0] for question in questions}) == len(questions)
    conversations = [
        [user(text), assistant(" ".join(animals.statement(language, animal, topic) for topic in topics))]
        for text, language, animal, topics in questions
    ]
    assert set(animals.judge(conversations)) == {1.0}


def test_the_corpus_holds_no_question(tmp_path):
    animals.write_world(tmp_path)
    assert "?" not in (tmp_path / "text.txt").read_text(encoding="utf-8")
