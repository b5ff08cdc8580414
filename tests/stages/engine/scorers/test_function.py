"""Reward functions: what they import, and how they fail."""

import json
import subprocess
import sys

import pytest
import tiny

import trueup
from trueup.configs.errors import UserError
from trueup.stages.engine.scorers.function import load_function
from trueup.stages.engine.scorers.imports import imports_hash

CHAT = [[tiny.user("Hi"), tiny.assistant("Hello")]]


def write(folder, sources):
    for name, source in sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source + "\n", encoding="utf-8")


@pytest.mark.parametrize(
    ("statement", "value", "edited", "others"),
    [
        ("import utils", "utils.VALUE", "utils.py", {}),
        ("lazy import utils", "utils.VALUE", "utils.py", {}),
        ("lazy from utils import VALUE", "VALUE", "utils.py", {}),
        ("lazy import kit.deep", "kit.deep.VALUE", "kit/deep.py", {"kit/__init__.py": ""}),
        ("def late():\n    from utils import VALUE\n    return VALUE", "late()", "utils.py", {}),
        ("from .utils import VALUE", "VALUE", "utils.py", {}),
        ("from ..utils import VALUE", "VALUE", "../utils.py", {"__init__.py": "", "../__init__.py": ""}),
        ("from first import VALUE", "VALUE", "second.py", {"first.py": "import first\nfrom second import *"}),
        ("import kit", "kit.VALUE", "kit/deep.py", {"kit/__init__.py": "from .deep import VALUE"}),
        ("from kit import *", "deep.VALUE", "kit/deep.py", {"kit/__init__.py": "__all__ = ['deep']"}),
        ("from kit import deep", "deep.VALUE", "kit/deep.py", {}),
        ("import importlib", "importlib.import_module('utils').VALUE", "utils.py", {}),
    ],
)
def test_an_edited_import_changes_the_hash_and_is_loaded_again(tmp_path, statement, value, edited, others):
    folder = tmp_path / "project" / "rewards"
    scorer = f"{statement}\ndef score(conversations):\n    return [{value}]"
    write(folder, {"scorer.py": scorer, edited: "VALUE = 1"} | others)
    first = imports_hash(folder / "scorer.py")
    assert load_function(f"{folder}/scorer.py:score")(CHAT) == [1]
    write(folder, {"unused.py": "raise ValueError"})
    assert imports_hash(folder / "scorer.py") == first
    write(folder, {edited: "VALUE = 2"})
    assert imports_hash(folder / "scorer.py") != first
    assert load_function(f"{folder}/scorer.py:score")(CHAT) == [2]


def test_imports_are_found_without_running_them_and_wherever_the_folder_is(tmp_path):
    write(tmp_path / "a", {"scorer.py": "import utils, json, numpy", "utils.py": "raise SystemExit"})
    before = imports_hash(tmp_path / "a" / "scorer.py")
    moved = (tmp_path / "a").rename(tmp_path / "b")
    write(moved, {"json.py": "", "numpy.py": ""})  # the libraries win
    assert imports_hash(moved / "scorer.py") == before


def test_two_scorers_keep_their_own_modules_as_they_were_when_loaded(tmp_path):
    scorer = "def score(conversations):\n    import utils\n    return [utils.VALUE]"
    write(tmp_path, {"a/scorer.py": scorer, "a/utils.py": "VALUE = 1"})
    write(tmp_path, {"b/scorer.py": scorer, "b/utils.py": "VALUE = 2"})
    first = load_function(f"{tmp_path}/a/scorer.py:score")
    second = load_function(f"{tmp_path}/b/scorer.py:score")
    write(tmp_path, {"a/utils.py": "VALUE = 3"})
    assert [first(CHAT), second(CHAT), first(CHAT)] == [[1], [2], [1]]
    assert "utils" not in sys.modules
    assert not list(tmp_path.rglob("__pycache__"))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def score(c):\n    return {0: 1.0}", "returned {0: 1.0}"),
        ("def score(c):\n    return [{'score': 1.0}]", "returned [{'score': 1.0}]"),
        ("def score(c):\n    return '7'", "returned '7'"),
        ("def score(c):\n    pass", "returned None"),
        ("import sys\ndef score(c):\n    sys.exit(0)", "scorer.py:3: the scorer called exit(0)"),
        ("import sys\nsys.exit()", "scorer.py:2: the scorer called exit(None)"),
        ("def score(c):\n    yield 1 / 0", "scorer.py:2: the scorer raised ZeroDivisionError"),
        ("import utils\ndef score(c):\n    utils.fail()", "utils.py:2, called from "),
        ("import gone", "scorer.py:1: the scorer raised ModuleNotFoundError"),
        ("import unfinished", "unfinished.py:1: "),
    ],
)
def test_a_scorer_that_fails_is_one_message(tmp_path, source, message):
    write(tmp_path, {"scorer.py": source, "utils.py": "def fail():\n    {}['a']", "unfinished.py": "def"})
    with pytest.raises(UserError) as caught:
        trueup.score(f"{tmp_path}/scorer.py:score", CHAT)
    assert message in str(caught.value)


def test_what_a_scorer_prints_goes_to_standard_error(tmp_path, capfd):
    lines = ["import os", "print('loading')", "def score(c):", "    print('scoring')"]
    lines += ["    os.system('echo a program')", "    return [1] * len(c)"]
    scorer = tiny.write_lines(tmp_path / "scorer.py", lines)
    data = tiny.write_jsonl(tmp_path / "chats.jsonl", tiny.chats(2))
    assert tiny.trueup("score", f"{scorer}:score", "--data", data, "--json") == 0
    printed = capfd.readouterr()
    assert json.loads(printed.out)["scores"] == [1, 1]
    assert all(text in printed.err for text in ("loading", "scoring\n", "a program"))


def test_a_function_says_whether_it_takes_the_record(files):
    assert load_function(f"{files}/rewards.py:bonus").takes_record
    assert not load_function(f"{files}/rewards.py:short").takes_record


def test_a_function_that_needs_a_column_is_told_that_a_typed_prompt_has_none(files):
    with pytest.raises(
        UserError, match=r"^\S+ reads the column 'Bonus', but these prompts come from no file"
    ):
        load_function(f"{files}/rewards.py:bonus")(CHAT)


def test_a_module_from_elsewhere_is_used_and_said_to_be_uncovered(tmp_path, monkeypatch, capsys):
    scorer = "import far_away\ndef score(conversations):\n    return [far_away.VALUE]"
    write(tmp_path, {"a/scorer.py": scorer, "a/far_away/notes.txt": "", "b/far_away.py": "VALUE = 5"})
    monkeypatch.syspath_prepend(tmp_path / "b")
    assert load_function(f"{tmp_path}/a/scorer.py:score")(CHAT) == [5]
    assert "far_away.py is not a module of the scorer's folder" in capsys.readouterr().err


def test_a_function_is_called_and_its_result_checked(files):
    short = load_function(f"{files}/rewards.py:short")
    assert short([[tiny.user("Q"), tiny.assistant("four")]]) == [-4]
    with pytest.raises(UserError, match="finite number"):
        load_function(f"{files}/rewards.py:broken")(CHAT * 20)


def test_a_function_may_be_annotated_with_a_name_that_only_type_checkers_import(tmp_path):
    tiny.write_lines(
        tmp_path / "typed.py",
        [
            "from typing import TYPE_CHECKING",
            "if TYPE_CHECKING:",
            "    from elsewhere import Chat, Record",
            "def gold(conversations: list[Chat], record: list[Record]) -> list[float]:",
            "    return [row['gold'] for row in record]",
        ],
    )
    assert load_function(f"{tmp_path}/typed.py:gold")(CHAT, [{"gold": 2}]) == [2.0]


def test_importing_the_scorers_loads_no_torch_and_draws_no_random_number():
    program = """
import random, sys
state = random.getstate()
import trueup.stages.engine.scorers.loading
assert random.getstate() == state
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
