"""The built-in checks, and reward functions that were written for TRL or verl."""

import pytest
import tiny

from trueup.configs.errors import UserError
from trueup.configs.scorers import terms_of
from trueup.stages.engine.metrics.text import answer_scores
from trueup.stages.engine.scorers.base import Group
from trueup.stages.engine.scorers.loading import open_scorer

QUESTION = "A crate holds 300 pears. How many are in 4 crates?"
SCHEMA = '{"type": "object", "required": ["name"], "properties": {"name": {"type": "string"}}}'


def score(scorer, reply, record, **more):
    group = Group([[tiny.user(QUESTION), tiny.assistant(reply)]], record, **more)
    return open_scorer(terms_of(scorer))([group])[0][0]


@pytest.mark.parametrize(
    ("kind", "gold", "right", "wrong"),
    [
        (
            "number",
            "Each has 300, so 4 * 300 = <<4*300=1200>>1200\n#### 1,200",
            [
                "1200",
                "It is 1,200.0.",
                "300 x 4 = 1200. Enjoy!",
                "There are 1200 pears in 4 crates.",
                "#### Step 1\nMultiply.\n#### 1200",
                r"So $\boxed{1{,}200}$, from 2 steps.",
                "The answer is **1200**. It took 2 steps.",
                "정답은 1200개입니다.",
                "<think>Is it 900?</think>1200",
            ],
            [
                "-1200",
                "1.200",
                "12000",
                "It is 1200 or 1300.",
                "1100, 1200",
                r"\boxed{900} or \boxed{1200}",
                "<think>It is 1200",
                "<think>It is 1200</think>I do not know.",
                "9" * 5000,
                "",
            ],
        ),
        ("number", -7, ["-7", "3 - 10 = −7", "It costs -$7."], ["7", "10-7"]),
        ("number", 0.1 + 0.1 + 0.3, ["1/2", r"\boxed{\frac{1}{2}}", ".5"], ["1.2", "5", "1/0"]),
        ("exact", "New York", ["new york.", "Well. The answer is New York."], ["York", "New York or Boston"]),
        ("exact", ["서울", "Seoul"], ["서울!", "SEOUL"], ["부산", ""]),
        (
            "choice",
            "B",
            ["b", "(B) Blue", "I think B.", "A fox is red, so B.", "Not A. Answer: B", "정답은 B입니다."],
            ["A", "A or B", "B, C", "Blue", ""],
        ),
        ("regex", r"\d+ pears\.?", ["1200 pears.", "<think>Hm.</think> 3 pears"], ["About 3 pears"]),
        ("json", SCHEMA, ['{"name": "A"}', '```json\n{"name": "A"}\n```'], ['{"name": 1}', "{", "[" * 9999]),
    ],
)
def test_a_check_finds_the_one_final_answer(kind, gold, right, wrong):
    scores = {reply: score(f"check:{kind}", reply, {"Answer": gold}) for reply in right + wrong}
    assert scores == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


def test_the_gold_answer_is_in_a_usual_column_or_a_named_one():
    assert score("check:number", "0", {"reward_model": {"ground_truth": 0}}) == 1
    assert score("check:number:total", "5", {"answer": 4, "total": 5}) == 1


@pytest.mark.parametrize(
    ("scorer", "record", "words"),
    [
        ("check:numbers", {}, "Choose from exact, number"),
        ("check:number", {"result": 3}, "the record has result"),
        ("check:number", {"answer": "many"}, "needs one number in the column 'answer'"),
        ("check:choice", {"answer": 2}, "one letter"),
        ("check:regex", {"answer": "("}, "a regular expression"),
        ("check:json", {"answer": '{"name": "an example"}'}, "a JSON Schema"),
        ("check:json", {"answer": {"$ref": "other.json"}}, "refers to no other file"),
    ],
)
def test_an_unusable_gold_answer_is_explained(scorer, record, words):
    with pytest.raises(UserError, match=words):
        score(scorer, "{}", record)


def test_exact_match_in_eval_compares_numbers_by_their_value():
    cases = [("7", "-7", 0), ("1/5", "1.5", 0), ("1200", "1,200", 1), ("24", "4 * 6 = 24\n#### 24", 1)]
    assert [answer_scores([reply], [gold])["accuracy"] for reply, gold, _ in cases] == [c[2] for c in cases]


FUNCTIONS = """
import asyncio
from trl.rewards import get_soft_overlong_punishment, think_format_reward
overlong = get_soft_overlong_punishment(4, 2)
def texts(prompts, completions, solution, **kwargs):
    return [len(c) + s + p.startswith("A crate") for p, c, s in zip(prompts, completions, solution)]
def messages(completions, **kwargs):
    return [len(completion[0]["content"]) for completion in completions]
def named_alike(completions):
    return [len(turns) for turns in completions]
async def later(completions, **kwargs):
    await asyncio.sleep(0)
    return [5]
async def leaving(conversations):
    raise SystemExit(3)
def not_here(conversations):
    return [None]
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": len(data_source) + (solution_str == ground_truth) + extra_info["index"]}
"""


def test_functions_written_for_trl_and_verl_work_unchanged(tmp_path):
    file = tiny.write_lines(tmp_path / "theirs.py", [FUNCTIONS])
    in_messages = {"prompt": [tiny.user(QUESTION)]}
    verl = {"data_source": "zoo", "reward_model": {"ground_truth": "fox"}, "extra_info": {"index": 10}}
    assert score(f"{file}:texts", "fox", {"prompt": QUESTION, "solution": 10}) == 14
    assert score(f"{file}:messages", "fox", in_messages) == score(f"{file}:messages", "fox", None) == 3
    assert score(f"{file}:think_format_reward", "<think>\nHm.\n</think>\nFox", in_messages) == 1
    assert score(f"{file}:overlong", "fox", None, token_ids=[[1, 2, 3]]) == -0.5
    assert score(f"{file}:named_alike", "fox", None) == 2
    assert score(f"{file}:compute_score", "fox", verl) == 14
    assert score([f"{file}:later", f"{file}:not_here"], "fox", None) == 5
    with pytest.raises(UserError, match="called exit"):
        score(f"{file}:leaving", "fox", None)


def test_grpo_against_a_check_leaves_room_to_answer_and_logs_each_part(chain, files, tmp_path, capsys):
    rows = [{"question": chat["prompt"], "answer": "12"} for chat in tiny.chats(40)]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [*rows, {"question": "And?", "answer": "many"}])
    command = ("grpo", f"model={chain}/sft", f"grpo.data={data}", "grpo.steps=1", "grpo.test_prompts=0")
    command += (f"grpo.reward=[check:number, {files}/rewards.py:long]", "--out", tmp_path / "run")
    assert tiny.trueup(*command) == 2 and "needs one number" in capsys.readouterr().err
    tiny.write_jsonl(data, rows)
    assert tiny.trueup(*command) == 0
    limit = tiny.manifest(tmp_path / "run" / "grpo")["config"]["max_new_tokens"]
    assert limit > 16 and f"may have {limit} tokens" in capsys.readouterr().err
    line = tiny.read_jsonl(tmp_path / "run" / "grpo" / "metrics.jsonl")[0]
    assert line["reward/check:number"] == 0 and line["reward/long"] == line["reward"] > 0
