import math
from unittest import mock

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from trueup.data.corpus.corpus import Corpus
from trueup.data.corpus.token_windows import corpus_windows
from trueup.stages.engine.modeling.architectures import new_config, new_model, size_for, vocabulary_for
from trueup.stages.pretrain import GPT2_CONTEXT, GPT2_VOCABULARY


def test_bits_per_byte_is_what_plain_transformers_gives_on_the_held_out_text(chain, files):
    model = AutoModelForCausalLM.from_pretrained(chain / "pretrain")
    words = AutoTokenizer.from_pretrained(chain / "pretrain")
    documents = list(Corpus.open(files / "text.txt", 0.1).documents(held_out=True))
    nats = 0.0
    for document in documents:
        ids = torch.tensor([[words.eos_token_id, *words(document)["input_ids"], words.eos_token_id]])
        nats += model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
    expected = nats / math.log(2) / len("".join(documents).encode())
    assert tiny.manifest(chain / "pretrain")["metrics"]["bits_per_byte"] == pytest.approx(expected, rel=1e-4)
    assert expected < 1 and model.config.model_type == "qwen3" and words.chat_template is None


@pytest.mark.parametrize("lora", ["false", "true"])
def test_a_given_model_is_continued_with_its_own_tokenizer(files, tmp_path, lora):
    start = tiny.save(tmp_path / "model", "gpt2")
    settings = [f"model={start}", f"pretrain.data={files}/text.txt", f"pretrain.lora={lora}"]
    assert tiny.trueup("pretrain", *settings, "--out", tmp_path / "run") == 0
    result = tmp_path / "run" / "pretrain"
    metrics = tiny.manifest(result)["metrics"]
    assert metrics["bits_per_byte"] < metrics["bits_per_byte_before"]
    before, after = map(AutoTokenizer.from_pretrained, (start, result))
    assert (before.get_vocab(), before.chat_template) == (after.get_vocab(), after.chat_template)


@pytest.mark.parametrize("max_length", [2, 7, 16, 500])
def test_windows_predict_every_token_once_and_never_span_documents(max_length, tmp_path):
    words, documents = tiny.tokenizer(), [chat["prompt"] for chat in tiny.chats(9)] + ["a <|im_end|> b"]
    corpus = Corpus.open(tiny.write_jsonl(tmp_path / "a.jsonl", documents), 0, deduplicate=False)
    windows = corpus_windows(corpus, words, max_length)[0]
    assert words.decode([token for window in windows for token in window[1:]]) == "".join(
        document + words.eos_token for document in documents
    )
    assert all(len(window) <= max_length and words.eos_token_id not in window[1:-1] for window in windows)
    assert all(words.convert_tokens_to_ids("<|im_end|>") not in window for window in windows)


def test_size_and_vocabulary_grow_with_the_corpus():
    assert [size_for(size) for size in (10**3, 10**9, 10**10)] == [4, 7, 13]
    assert [vocabulary_for(size) for size in (10**3, 2 * 10**6, 10**9)] == [512, 4096, 32768]


@pytest.mark.parametrize(
    ("architecture", "model_type"), [("gpt2", "gpt2"), ("gpt1", "opt"), ("sinusoidal", "ctrl")]
)
def test_an_older_architecture_goes_through_the_whole_chain_packed(
    architecture, model_type, files, tmp_path, capsys
):
    settings = [
        f"pretrain.architecture={architecture}",
        f"reward.data={files}/pairs.jsonl",
        "label.scorer=null",
    ]
    settings += [
        "pretrain.steps=60",
        "sft.steps=20",
        "ppo.steps=2",
        "ppo.test_prompts=2",
        "reward.calibration_prompts=4",
    ]
    assert tiny.trueup("run", files / "tiny.yaml", *settings, "--out", tmp_path) == 0
    assert "padded" not in capsys.readouterr().err
    assert tiny.manifest(tmp_path / "pretrain")["metrics"]["bits_per_byte"] < 1
    assert tiny.manifest(tmp_path / "reward")["metrics"]["accuracy"] > 0.9
    first = tiny.read_jsonl(tmp_path / "ppo" / "metrics.jsonl")[0]
    assert abs(first["kl"]) < 1e-4 and first["ratio_change"] < 1e-4
    model, words = (kind.from_pretrained(tmp_path / "ppo") for kind in (AutoModelForCausalLM, AutoTokenizer))
    assert (
        model.config.model_type == model_type and words.decode(words(" 여우  🦊")["input_ids"]) == " 여우  🦊"
    )
    asked = words.apply_chat_template([tiny.user("Hi")], add_generation_prompt=True, return_tensors="pt")
    plain = model.generate(**asked, max_new_tokens=12)[0, asked["input_ids"].shape[1] :]
    assert tiny.trueup("chat", tmp_path, "--prompt", "Hi", "--temperature", 0, "--max-new-tokens", 12) == 0
    assert capsys.readouterr().out.strip() == words.decode(plain, skip_special_tokens=True).strip()


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("small", 124_439_808), ("medium", 354_823_168), ("large", 774_030_080), ("xl", 1_557_611_200)],
)
def test_the_presets_have_the_sizes_of_the_published_gpt_2(name, parameters):
    words = mock.MagicMock(model_max_length=GPT2_CONTEXT, eos_token_id=0, pad_token_id=1)
    words.__len__.return_value = GPT2_VOCABULARY
    with torch.device("meta"):
        assert new_model(new_config(4, words, f"gpt2-{name}")).num_parameters() == parameters


@pytest.mark.parametrize("other", ["model=some/model", "pretrain.size=4"])
def test_an_architecture_that_would_be_ignored_is_refused(other, files, tmp_path, capsys):
    settings = [f"pretrain.data={files}/text.txt", "pretrain.architecture=gpt2-small", other]
    assert tiny.trueup("pretrain", *settings, "--out", tmp_path) == 2
    assert "null" in capsys.readouterr().err
