"""The parser of scorers' names."""

from pathlib import Path

import pytest

from trueup.configs.scorers import ScorerName, parse_scorer


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("rewards.py:short", ScorerName("function", "rewards.py", function="short")),
        (r"C:\work\rewards.py:short", ScorerName("function", r"C:\work\rewards.py", function="short")),
        ("chat:org/model", ScorerName("chat_judge", "org/model")),
        (
            "chat:qwen:7b@http://localhost:1/v1",
            ScorerName("chat_judge", "qwen:7b", url="http://localhost:1/v1"),
        ),
        ("org/model", ScorerName("model", "org/model")),
        ("rewards.py", ScorerName("model", "rewards.py")),
    ],
)
def test_a_name_is_split_into_its_parts(name, parts):
    assert parse_scorer(name) == parts


def test_a_judge_whose_host_ends_in_py_is_not_a_function():
    url = "https://judge.example.py:8000/v1"
    assert parse_scorer(f"chat:model@{url}") == ScorerName("chat_judge", "model", url=url)


def test_only_a_judge_on_a_server_has_no_local_path():
    assert parse_scorer("rewards.py:short").local_path == Path("rewards.py")
    assert parse_scorer("chat:/models/judge").local_path == Path("/models/judge")
    assert parse_scorer("chat:/models/judge@http://localhost:1/v1").local_path is None
