import pytest
import tiny

from trueup.configs.errors import UserError
from trueup.configs.sources import Source
from trueup.data.formats.benchmarks import Problem, read_multiple_choice, read_problems

PROBLEM = Problem([("The fox", " flew."), ("The fox", " ran.")], right=1)


def read(tmp_path, record, columns=None):
    path = tiny.write_jsonl(tmp_path / "task.jsonl", [record])
    return read_problems([Source(path=str(path), columns=columns)], read_multiple_choice)


@pytest.mark.parametrize(
    "record",
    [
        {"query": "The fox ", "choices": [" flew.", "ran."], "gold": 1},
        {"query": "The fox", "choices": ["flew.", "ran."], "gold": 1, "text": "A title", "label": "B"},
        {"ctx": "The fox", "endings": ["flew.", "ran."], "label": "1"},
        {"premise": "The fox", "choice1": "flew.", "choice2": "ran.", "label": 1},
    ],
)
def test_eval_reads_the_multiple_choice_layouts_of_finetune(record, tmp_path):
    assert read(tmp_path, record) == [PROBLEM]


def test_other_fields_can_be_mapped(tmp_path):
    record = {"stem": "The fox", "x": "flew.", "y": "ran.", "answer": 1}
    assert read(tmp_path, record, {"text": "stem", "choices": ["x", "y"], "label": "answer"}) == [PROBLEM]


def test_a_winograd_schema_has_several_contexts_and_one_continuation(tmp_path):
    record = {"context_options": ["The fox", "The owl"], "continuation": "flew.", "gold": 1}
    assert read(tmp_path, record) == [Problem([("The fox", " flew."), ("The owl", " flew.")], right=1)]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "The fox", "label": 1}, "it has no choices"),
        ({"query": "The fox", "choices": ["flew.", "ran."], "gold": ""}, "must be a number"),
        ({"query": "The fox", "choices": ["flew.", " "], "gold": 0}, "a continuation is empty"),
    ],
)
def test_a_record_that_is_no_problem_is_refused_with_its_line(record, message, tmp_path):
    with pytest.raises(UserError, match=rf"task\.jsonl:1: .*{message}"):
        read(tmp_path, record)
