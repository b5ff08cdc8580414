import json

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from trueup.stages.engine.generation.sampler import Sampler
from trueup.stages.engine.metrics.text import answer_scores, summary_scores

WORDS = {"fox": "여우", "owl": "부엉이", "bear": "곰", "cat": "고양이", "dog": "강아지"}
SUMMARY = "One is. Two is! Three is. Four is."


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has seen each of GPT-2's patterns, and goes on after the line that answers one."""
    folder = tmp_path_factory.mktemp("patterns")
    texts = [f"{a} = {WORDS[a]}\n{b} = {WORDS[b]}\nmore" for a in WORDS for b in WORDS]
    texts += [f"Q: {word}?\nA: The {word}.\nQ: more" for word in WORDS] + [f"A story.\nTL;DR: {SUMMARY}"]
    data = tiny.write_jsonl(folder / "text.jsonl", texts * 8)
    settings = [
        f"pretrain.data={data}",
        "pretrain.size=2",
        "pretrain.steps=120",
        "pretrain.deduplicate=false",
    ]
    assert tiny.trueup("pretrain", *settings, "held_out=0", "--out", folder / "run") == 0
    return folder / "run"


@pytest.fixture
def prompts(monkeypatch):
    seen, submit = [], Sampler.submit

    def recording(self, request):
        seen.append(self.network.codec.tokenizer.decode(request.prompt[1:]))
        return submit(self, request)

    monkeypatch.setattr(Sampler, "submit", recording)
    return seen


def measured(capsys, model, task, records, folder, *options):
    capsys.readouterr()
    data = tiny.write_jsonl(folder / "data.jsonl", records)
    assert tiny.trueup("eval", model, "--task", task, "--data", data, *options, "--json") == 0
    return json.loads(capsys.readouterr().out)


def test_translating_from_examples_that_are_never_the_tested_ones(model, prompts, tmp_path, capsys):
    records = [{"source": source, "target": target} for source, target in WORDS.items()]
    examples = tiny.write_jsonl(tmp_path / "examples.jsonl", records)
    assert (
        measured(capsys, model, "translation", records[1:], tmp_path, "--examples", examples)["chrf"] == 100
    )
    assert sorted(prompts) == sorted(f"fox = 여우\n{word} =" for word in list(WORDS)[1:])
    for options in ([], ["--examples", examples]):
        assert tiny.trueup("eval", model, "--task", "translation", "--data", examples, *options) == 2


def test_an_answer_is_the_first_greedy_line(model, tmp_path, capsys):
    assert tiny.trueup("predict", model, "owl?", "--task", "answer") == 0
    plain = AutoModelForCausalLM.from_pretrained(model / "pretrain")
    tokenizer = AutoTokenizer.from_pretrained(model / "pretrain")
    ids = torch.tensor([tokenizer("<|endoftext|>Q: owl?\nA:")["input_ids"]])
    written = tokenizer.decode(plain.generate(ids, max_new_tokens=32)[0, ids.shape[1] :])
    assert capsys.readouterr().out == written.strip().partition("\n")[0] + "\n" == "The owl.\n"
    records = [{"question": "owl?", "answer": "an Owl"}, {"question": "fox?", "answer": "a hen"}]
    assert measured(capsys, model, "answer", records, tmp_path)["accuracy"] == 0.5


def test_a_long_article_is_cut_before_its_cue_and_a_long_question_refused(model, prompts, capsys):
    assert tiny.trueup("predict", model, "A story. " * 2000, "--task", "summary") == 0
    assert prompts[0].startswith("A story. A") and prompts[0].endswith("\nTL;DR:")
    assert tiny.trueup("predict", model, "A story. " * 2000, "--task", "answer") == 2
    assert tiny.trueup("predict", model, "A story.") == 2 and "--task" in capsys.readouterr().err


def test_rouge_and_exact_match_by_hand():
    scores = summary_scores(
        ["The cat, the cat sat", "여우가 달린다", ""], ["the cat ran", "여우가 달린다.", "a"]
    )
    assert scores == pytest.approx({"rouge_1": (4 / 8 + 1) / 3, "rouge_2": (2 / 6 + 1) / 3})
    assert answer_scores(["The Fox.", "", "서울"], ["a fox", "A", "서울!"])["accuracy"] == pytest.approx(
        2 / 3
    )
