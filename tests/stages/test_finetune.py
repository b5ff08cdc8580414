import io
import json
import random

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

from trueup.data.formats.labelled import LabelledText
from trueup.data.formats.task_encoding import TASK_TOKENS, Task, encode_task_inputs, with_task_tokens
from trueup.stages.engine.metrics.classification import matthews_correlation
from trueup.stages.finetune import EncodedRecord, add_task_embeddings, task_loss

GOOD, BAD, OTHER = ("fox", "owl"), ("bear", "cat"), ("the", "is", "in", "what", "does", "and", "it", "of")


def records(kind, count=300, seed=0):
    rng = random.Random(seed)

    def text(good):
        return " ".join(rng.sample([rng.choice(GOOD if good else BAD), *rng.sample(OTHER, 3)], 4))

    def record():
        first, second, gold = rng.random() < 0.5, rng.random() < 0.5, rng.randrange(2)
        return {
            "classification": {"text": text(first), "label": "좋음" if first else "bad"},
            "entailment": {
                "premise": text(first),
                "hypothesis": text(second),
                "label": int(first and not second),
            },
            "similarity": {
                "sentence1": text(first),
                "sentence2": text(second),
                "score": 1 + 1.5 * (first + second),
            },
            "multiple-choice": {
                "query": text(first),
                "choices": [text(n == gold) for n in range(rng.choice([2, 3]))],
                "gold": gold,
            },
        }[kind]

    return [record() for _ in range(count)]


def finetune(folder, kind, *settings, architecture="gpt2"):
    model = tiny.save(folder / "model", architecture, tiny.tokenizer(False), initializer_range=0.05)
    data = tiny.write_jsonl(folder / "train.jsonl", records(kind))
    settings = [f"model={model}", f"finetune.data={data}", "finetune.learning_rate=5e-3", *settings]
    assert tiny.trueup("finetune", *settings, "--out", folder / "run") == 0
    return folder / "run"


def printed(capsys, *arguments):
    capsys.readouterr()
    assert tiny.trueup(*arguments) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("kind", ["classification", "entailment", "similarity", "multiple-choice"])
def test_each_kind_of_task_is_recognised_learned_measured_and_used(kind, tmp_path, capsys):
    run = finetune(tmp_path, kind, "finetune.epochs=24")
    manifest, metric = tiny.manifest(run / "finetune"), "pearson" if kind == "similarity" else "accuracy"
    assert manifest["config"]["task"] == kind and manifest["metrics"][metric] > 0.9
    test = tiny.write_jsonl(tmp_path / "test.jsonl", records(kind, 60, seed=1))
    assert (
        json.loads(printed(capsys, "eval", run, "--task", "labels", "--data", test, "--json"))[metric] > 0.9
    )

    good, bad = "the fox is in", "it does cat and"
    if kind == "similarity":
        grades = [float(printed(capsys, "predict", run, *texts)) for texts in ((good, bad), (bad, good))]
        assert grades[0] == grades[1] == pytest.approx(2.5, abs=0.5)
    else:
        texts, wanted = {"classification": ([good], "좋음"), "entailment": ([good, bad], "1")}.get(
            kind, ([bad, bad, good], good)
        )
        assert printed(capsys, "predict", run, *texts) == wanted + "\n"
    assert tiny.trueup("predict", run, *["a"] * (3 if kind != "multiple-choice" else 1)) == 2
    assert tiny.trueup("chat", run, "--prompt", "Hi") == 2


@pytest.mark.parametrize(
    ("architecture", "lora"), [("gpt2", True), ("qwen3", True), ("ctrl", False), ("opt", False)]
)
def test_the_export_gives_the_same_labels_in_plain_transformers(
    architecture, lora, tmp_path, capsys, monkeypatch
):
    run = finetune(
        tmp_path, "classification", f"finetune.lora={lora}", "finetune.epochs=6", architecture=architecture
    )
    assert tiny.trueup("export", run / "finetune", "--format", "hf", "--to", tmp_path / "export") == 0
    held_out = records("classification", 40, seed=1)
    texts = [record["text"] for record in held_out] + ["fox <|extract|>", "cat " * 400]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(["", *texts])))
    empty, *ours = printed(capsys, "predict", tmp_path / "export").splitlines()
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "export")
    classify = pipeline(
        "text-classification", model, tokenizer=AutoTokenizer.from_pretrained(tmp_path / "export")
    )
    assert [
        result["label"] for result in classify(texts, batch_size=8, truncation=True)
    ] == ours and not empty
    assert np.mean([label == record["label"] for label, record in zip(ours, held_out, strict=False)]) > 0.9


def test_the_loss_is_gpt_1s():
    network, task = tiny.network("gpt2"), Task("multiple-choice")
    words = with_task_tokens(network.codec.tokenizer, 64)
    network = add_task_embeddings(network, words)
    cases = [
        LabelledText(("the fox",), "1", ("is in it", "does")),
        LabelledText(("what",), "2", ("owl", "the cat", "the bear is")),
    ]
    network.model.score = torch.nn.Linear(network.hidden_size, 1, bias=False)
    inputs = encode_task_inputs(task, cases, words)
    encoded = list(map(EncodedRecord, inputs, map(task.target, cases), strict=True))
    sums = task_loss(network, encoded, task, 0.5)
    sums["loss"].backward()
    ours, expected = tiny.gradients(network.model), 0
    network.model.set_attn_implementation("eager")
    for record in encoded:
        rows = [torch.as_tensor(ids).long()[None] for ids in record.sequences]
        outputs = [network.model(ids, output_hidden_states=True) for ids in rows]
        scores = torch.cat([network.model.score(output.hidden_states[-1][0, -1]) for output in outputs])
        expected += F.cross_entropy(scores, torch.tensor(record.target))
        following = torch.cat([ids[0, 1:] for ids in rows])
        following[torch.isin(following, torch.tensor(words.convert_tokens_to_ids(TASK_TOKENS)))] = -100
        expected += 0.5 * F.cross_entropy(torch.cat([output.logits[0, :-1] for output in outputs]), following)
    expected.backward()
    assert sums["loss"].item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(ours, tiny.gradients(network.model), atol=1e-4, rtol=1e-4)


def test_the_ablations_leave_out_the_weights_and_the_auxiliary_loss(tmp_path):
    def start(name, *settings):
        (tmp_path / name).mkdir()
        run = finetune(
            tmp_path / name,
            "classification",
            "finetune.steps=1",
            "finetune.learning_rate=1e-9",
            "seed=1",
            *settings,
        )
        body = AutoModelForSequenceClassification.from_pretrained(run / "finetune").base_model
        return body.wpe.weight, tiny.read_jsonl(run / "finetune" / "metrics.jsonl")[0]

    given = tiny.model("gpt2", initializer_range=0.05).base_model.wpe.weight
    weights, line = start("no-lm", "finetune.lm_weight=0")
    assert torch.allclose(weights, given, atol=1e-6) and line["loss"] == pytest.approx(np.log(2))
    weights, line = start("blank", "finetune.pretrained=false")
    assert not torch.allclose(weights, given, atol=1e-2)
    assert line["loss"] == pytest.approx(np.log(2) + 0.5 * line["lm_loss"])


def test_it_branches_from_a_runs_own_model_and_leaves_the_chain_alone(run, tmp_path, capsys):
    data = tiny.write_jsonl(tmp_path / "train.jsonl", records("classification"))
    settings = [f"finetune.data={data}", "finetune.steps=12", "--out", run]
    assert tiny.trueup("run", *settings, "--dry-run") == 0
    stderr = capsys.readouterr().err
    assert (
        stderr.count("skip: up to date") == 5
        and "classification into" in stderr
        and "translate" not in stderr
    )
    copy = tiny.without(run, tmp_path / "copy")
    assert tiny.trueup("run", *settings) == 0
    assert list(tiny.manifest(run / "finetune")["parents"]) == ["sft"]
    assert tiny.stopped(10, "finetune", *settings[:-1], copy) > 128
    assert tiny.trueup("finetune", "--out", copy) == 0
    assert tiny.outcome(copy / "finetune") == tiny.outcome(run / "finetune")
    assert "held-out accuracy" in printed(capsys, "inspect", run)
    assert printed(capsys, "chat", run, "--prompt", "What does the fox eat?").strip()
    unknown = tiny.write_jsonl(tmp_path / "test.jsonl", [{"text": "a", "label": "so-so"}])
    assert tiny.trueup("eval", run, "--task", "labels", "--data", unknown) == 2


def test_matthews_correlation():
    rng = np.random.default_rng(0)
    ours, wanted = rng.integers(2, size=(2, 50))
    assert matthews_correlation(ours, wanted) == pytest.approx(np.corrcoef(ours, wanted)[0, 1])
    assert matthews_correlation(np.zeros(50, int), wanted) == 0 and matthews_correlation(
        np.arange(3), np.arange(3)
    ) == pytest.approx(1)
