import io
import json
import random

import pytest
import tiny
import torch
import torch.nn.functional as F
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from trueup.configs.recipe import build_recipe
from trueup.data.formats.labelled import LabelledText
from trueup.stages import translate
from trueup.stages.engine.generation import translation
from trueup.stages.engine.generation.beam_search import beam_search
from trueup.stages.engine.metrics.text import translation_scores
from trueup.stages.engine.modeling.inference_copy import inference_copy
from trueup.stages.engine.modeling.loading import as_translator, load_pretrained

WORDS = {
    "fox": "여우",
    "owl": "부엉이",
    "bear": "곰",
    "cat": "고양이",
    "red": "빨간",
    "big": "큰",
    "old": "늙은",
    "runs": "달린다",
}
SMALL = ["translate.size=1", "translate.width=64", "translate.batch_size=32", "translate.warmup=20"]


def pairs(count, seed=0):
    rng = random.Random(seed)
    sentences = [rng.sample(list(WORDS), rng.randint(4, 6)) for _ in range(count)]
    return [(" ".join(words), " ".join(map(WORDS.get, words))) for words in sentences]


def aligned(folder, name, rows):
    files = [
        tiny.write_lines(folder / f"{name}.{side}", lines)
        for side, lines in zip(("en", "ko"), zip(*rows, strict=True), strict=True)
    ]
    return f"[{files[0]},{files[1]}]"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("translator")
    data = aligned(folder, "train", [*pairs(1500), ("fox " * 300, "여우")])
    settings = [
        f"translate.data={data}",
        *SMALL,
        "translate.dropout=0.05",
        "translate.epochs=10",
        "held_out=0.04",
    ]
    assert tiny.trueup("run", "translate", *settings, "--out", folder / "run") == 0
    return folder / "run"


def test_it_learns_to_translate_sentences_that_it_has_not_seen(trained, tmp_path, capsys):
    manifest = tiny.manifest(trained / "translate")
    assert manifest["metrics"]["bleu"] > 80 and manifest["data"]["dropped: longer than max_length"] == 1
    rates = [line["learning_rate"] for line in tiny.read_jsonl(trained / "translate" / "metrics.jsonl")]
    assert [rates[step - 1] / max(rates) for step in (10, 20, 80, 320)] == pytest.approx([0.5, 1, 0.5, 0.25])
    rows = [{"source": s, "target": t} for s, t in [*pairs(40, seed=1), ("fox", "")]]
    test = tiny.write_jsonl(tmp_path / "test.jsonl", rows)
    assert tiny.trueup("eval", trained, "--task", "translation", "--data", test, "--json") == 0
    output = capsys.readouterr()
    assert json.loads(output.out)["bleu"] > 80 and "1 with an empty field" in output.err


def test_predict_and_plain_transformers_give_the_same_translations(trained, tmp_path, capsys, monkeypatch):
    assert tiny.trueup("export", trained, "--format", "hf", "--to", tmp_path / "export") == 0
    texts = [source for source, _ in pairs(12, seed=2)]
    capsys.readouterr()
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(texts)))
    assert tiny.trueup("predict", trained) == 0
    ours = capsys.readouterr().out.splitlines()
    model, words = (
        kind.from_pretrained(tmp_path / "export") for kind in (AutoModelForSeq2SeqLM, AutoTokenizer)
    )
    generated = model.generate(**words(texts, padding=True, return_tensors="pt"))
    assert (
        words.batch_decode(generated, skip_special_tokens=True) == ours
        and model.generation_config.num_beams == 4
    )
    assert (
        tiny.trueup("predict", tmp_path / "export", texts[0]) == 0
        and capsys.readouterr().out == ours[0] + "\n"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predict", "RUN", "fox " * 300], "a sentence at a time"),
        (["predict", "RUN", "big", "fox"], "Put it in quotes"),
        (["predict", "RUN", "fox", "--shots", "2"], "Leave them out"),
        (["predict", "RUN", "fox", "--task", "labels"], "trueup finetune"),
        (["chat", "RUN", "--prompt", "fox"], "trueup predict"),
        (["translate", "model=some/model", "--out", "RUN"], "trains a new model"),
    ],
)
def test_a_misuse_is_told_what_to_do(trained, arguments, message, capsys):
    assert tiny.trueup(*(trained if argument == "RUN" else argument for argument in arguments)) == 2
    assert message in capsys.readouterr().err


def test_the_loss_is_pytorchs_smoothed_cross_entropy_whatever_the_padding():
    recipe, cases = (
        build_recipe({"translate.size": 1, "translate.width": 64}),
        [LabelledText((s,), t) for s, t in pairs(5)],
    )
    words = translate.new_tokenizer(recipe, cases)
    network = as_translator(translate.new_model(recipe, words), words, tiny.CPU, "fp32")
    sentences = translate.encode(cases, words, 64)
    loss = translate.smoothed_loss(network, sentences, 0.1)["loss"]
    loss.backward()
    ours, expected = tiny.gradients(network.model), 0
    for sentence in sentences:
        source, target = (torch.as_tensor(ids).long()[None] for ids in sentence.sequences)
        logits = network.model(source, labels=target).logits[0]
        expected += F.cross_entropy(logits, target[0], label_smoothing=0.1, reduction="sum")
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(ours, tiny.gradients(network.model), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_the_search_finds_what_generate_does_for_each_sentence_alone(seed):
    torch.manual_seed(seed)
    recipe = build_recipe({"translate.size": 2, "translate.width": 128})
    cases = [LabelledText((s[: 3 + 2 * n],), t) for n, (s, t) in enumerate(pairs(14, seed))]
    words = translate.new_tokenizer(recipe, cases)
    model = translate.new_model(recipe, words)
    # Strong layers make each token depend on those before it. The bias ends some texts before their limit.
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight") or "fc" in name:
            torch.nn.init.normal_(weight, std=0.15)
    model.final_logits_bias[0, words.eos_token_id] = 2.5
    network = as_translator(model, words, tiny.CPU, "fp32")
    sources = [sentence.source for sentence in translate.encode(cases, words, 64)]
    limits = [4 + number for number in range(len(sources))]
    cut = set()
    for beams in (1, 2, 4, 9):
        expected = [
            model.generate(torch.tensor([ids.tolist()]), max_length=limit + 1, num_beams=beams)[
                0, 1:-1
            ].tolist()
            for ids, limit in zip(sources, limits, strict=True)
        ]
        assert beam_search(inference_copy(network), sources, limits, beams) == expected
        cut |= {len(ids) + 1 == limit for ids, limit in zip(expected, limits, strict=True)}
    assert cut == {True, False}


def test_preparing_the_same_data_again_does_not_train_the_tokenizer_again(monkeypatch):
    recipe = build_recipe({"held_out": 0.3})
    cases = [LabelledText((source,), target) for source, target in pairs(30, seed=4)]
    first = translate.prepare_data(recipe, cases)
    monkeypatch.setattr(translate, "train_tokenizer", None)
    second = translate.prepare_data(recipe, cases)
    assert second.tokenizer.get_vocab() == first.tokenizer.get_vocab()
    assert second.tokenizer("fox")["input_ids"][-1] == second.tokenizer.eos_token_id
    assert first.held_out and len(first.train) + len(first.held_out) == len(cases)


def test_bf16_translates_as_well(trained):
    sources, references = zip(*pairs(40, seed=3), strict=True)
    network = as_translator(*load_pretrained(AutoModelForSeq2SeqLM, trained / "translate"), tiny.CPU, "bf16")
    written = translation.translator(network)(sources)
    assert translation_scores(written, list(references))["bleu"] > 80


def test_a_run_stopped_in_its_second_epoch_ends_the_same_despite_dropout(tmp_path, capsys):
    settings = [
        "translate",
        f"translate.data={aligned(tmp_path, 'train', pairs(200))}",
        *SMALL,
        "translate.steps=12",
    ]
    assert tiny.trueup("run", *settings[1:], "--dry-run", "--out", tmp_path / "whole") == 0
    stderr = capsys.readouterr().err
    assert "MB of disk" in stderr and "pretrain" not in stderr
    assert tiny.trueup(*settings, "--out", tmp_path / "whole") == 0
    assert tiny.stopped(9, *settings, "--out", tmp_path / "broken") > 128
    assert tiny.trueup(*settings, "--out", tmp_path / "broken") == 0
    assert tiny.outcome(tmp_path / "broken" / "translate") == tiny.outcome(tmp_path / "whole" / "translate")


def test_the_report_shows_the_result_and_samples(trained):
    assert tiny.trueup("report", trained) == 0
    page, metrics = (
        (trained / "report.html").read_text(encoding="utf-8"),
        tiny.manifest(trained / "translate")["metrics"],
    )
    assert f"BLEU {metrics['bleu']:.1f}" in page and metrics["samples"][0]["translation"] in page
    assert "No verdict" not in page
