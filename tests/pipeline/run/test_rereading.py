"""Which stages of earlier releases have to run again, because their input is now read differently."""

import pytest
import templates
import tiny
from tiny import assistant, user
from transformers import AutoModelForCausalLM

from trueup.configs.recipe import build_recipe
from trueup.pipeline.run.rereading import reading_change

CHAT = {"prompt": "Fox?", "completion": "Red."}
TWO_TURNS = {"messages": [user("a"), assistant("b"), user("c"), assistant("d")]}
WITH_SYSTEM = CHAT | {"system": "Be brief."}
FEW_SHOT = [{"messages": [user("a"), assistant("b"), user(f"{n}?"), assistant("d")]} for n in range(9)]
FINISHED = {"metrics": {}, "data": {}}


@pytest.fixture
def change(tmp_path):
    def of(rows, start=None, stage="sft", manifest=FINISHED, **settings):
        recipe = build_recipe({f"{stage}.data": str(tiny.write_jsonl(tmp_path / "a.jsonl", rows))} | settings)
        return reading_change(recipe, stage, manifest, start and str(start), recipe.data_of(stage))

    return of


def test_records_that_read_as_before_change_nothing(change):
    weighted = {"messages": [user("a"), assistant("b") | {"weight": 0}, user("c"), assistant("d")]}
    assert change([weighted, TWO_TURNS]) is None
    assert change([CHAT | {"label": topic} for topic in range(3)]) is None
    counted = FINISHED | {"data": {"with a low score": 1}}
    assert change([CHAT | {"label": good} for good in (True, False)], manifest=counted) is None


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([CHAT | {"label": 1}, CHAT | {"label": 0}], "1 with a low score"),
        ([CHAT | {"thinking": "Why."}], "reasoning"),
        ([CHAT | {"rating": 1}, CHAT | {"rating": 5}], "no longer accepted"),
    ],
)
def test_records_that_now_read_differently_give_the_cause(change, rows, cause):
    assert cause in change(rows)


def test_a_new_split_keeps_a_finished_stage_and_not_a_checkpoint(change):
    assert change(FEW_SHOT) is None
    assert "split differently" in change(FEW_SHOT, manifest={})


@pytest.mark.parametrize(
    ("name", "right_before", "wrong_before"),
    [("mistral_nemo", TWO_TURNS, WITH_SYSTEM), ("gptoss", WITH_SYSTEM, TWO_TURNS)],
)
def test_only_chats_that_the_template_got_wrong_rerun(change, tmp_path, name, right_before, wrong_before):
    start = tiny.save(tmp_path / "model", words=templates.tokenizer(name))
    assert change([right_before], start, **{"sft.lora": False}) is None
    assert "as at inference" in change([wrong_before], start)


def test_an_added_token_that_was_spelled_out_reruns(change, tmp_path):
    words = tiny.tokenizer()
    words.add_tokens(["<answer>"], special_tokens=True)
    start = tiny.save(tmp_path / "model", words=words)
    assert "<answer>" in change([CHAT | {"completion": "<answer>Red."}], start)
    assert change([CHAT | {"completion": "<|im_start|>Red."}], start, **{"sft.lora": False}) is None


def test_adapters_on_a_base_model_with_a_template_rerun(change, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(start := tiny.save(tmp_path / "model", "phi"))
    model.lm_head.bias.data[0] = 20  # it ends everything with the end of the text
    model.save_pretrained(start)
    assert "end-of-turn token" in change([CHAT], start)
    assert change([CHAT], start, **{"sft.lora": False}) is None


def test_a_repeated_prompt_reruns_only_for_a_function_that_reads_its_record(change, files):
    rows = [{"prompt": "Fox?", "Bonus": bonus} for bonus in (1, 2)]
    assert "each record" in change(rows, stage="ppo", **{"ppo.reward": f"{files}/rewards.py:bonus"})
    assert change(rows, stage="ppo", **{"ppo.reward": f"{files}/rewards.py:short"}) is None
