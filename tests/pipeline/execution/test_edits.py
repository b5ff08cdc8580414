"""Inputs that are edited between runs, or while one is under way."""

import pytest
import tiny

from trueup.configs.errors import UserError
from trueup.configs.sources import Source
from trueup.data.corpus.corpus import Corpus
from trueup.data.corpus.token_windows import corpus_windows
from trueup.data.io.cache import cache_entries
from trueup.pipeline.inspect.status import survey
from trueup.pipeline.run import run_folder
from trueup.pipeline.run.fingerprints import data_inputs
from trueup.stages import sft
from trueup.stages.engine.runtime.checkpoint import Checkpoints

QUICK_PPO = ("ppo.steps=1", "ppo.batch_size=4", "ppo.test_prompts=2", "ppo.max_new_tokens=4")
SCORER = "def score(conversations):\n    import utils\n    return [utils.VALUE] * len(conversations)\n"


@pytest.fixture
def inputs(tmp_path):
    """A model, a folder of chats and a scorer with a module of its own, all free to be edited."""
    folder = tmp_path / "inputs"
    tiny.save(folder / "model")
    (folder / "chats").mkdir()
    tiny.write_jsonl(folder / "chats" / "a.jsonl", tiny.chats(30))
    tiny.write_jsonl(folder / "prompts.jsonl", tiny.chats(40))  # enough to have test prompts
    (folder / "scorer.py").write_text(SCORER, encoding="utf-8")
    (folder / "utils.py").write_text("VALUE = 1\n", encoding="utf-8")
    return folder


def sft_command(inputs):
    settings = [f"model={inputs}/model", f"sft.data={inputs}/chats", "sft.steps=2", "held_out=0.3"]
    return ["run", *settings, "--out", inputs.parent / "run"]


def ppo_command(inputs):
    settings = [f"ppo.data={inputs}/prompts.jsonl", f"ppo.reward={inputs}/scorer.py:score", *QUICK_PPO]
    return [*sft_command(inputs), *settings]


def append(path, text="\n"):
    with path.open("a", encoding="utf-8") as file:
        file.write(text)


def edit_before(monkeypatch, owner, name, edit):
    original = getattr(owner, name)

    def edited(*arguments, **options):
        edit()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, edited)


def error_in(capsys):
    _, error = capsys.readouterr().err.split("Error: ")
    return error


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("prompts.jsonl", "ppo.data changed"),
        ("scorer.py", "ppo.reward changed"),
        ("utils.py", "a module that ppo.reward imports changed"),
        ("chats/a.jsonl", "sft.data changed"),  # the verdict reads it again
    ],
)
def test_an_edit_during_an_earlier_stage_stops_the_stage_that_would_read_it(
    inputs, name, change, monkeypatch, capsys
):
    edit_before(monkeypatch, run_folder, "finish_work", lambda: append(inputs / name))
    assert tiny.trueup(*ppo_command(inputs)) == 2
    assert f"{change}, so ppo was stopped" in error_in(capsys)
    run = inputs.parent / "run"
    assert list(run_folder.finished_stages(run)) == ["sft"]
    assert not list(run.glob(".work/ppo-*"))
    assert "prompts.jsonl" in (run / "recipe.yaml").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chats/a.jsonl", '{"prompt": "New?", "completion": "Yes."}\n'),
        ("chats/a.jsonl", '{"prompt": "Half writ'),
        ("chats/b.jsonl", '{"prompt": "New?", "completion": "Yes."}\n'),
        ("model/tokenizer_config.json", "\n"),
    ],
)
def test_an_edit_while_the_stage_reads_leaves_no_result_or_checkpoint(
    inputs, name, text, monkeypatch, capsys
):
    edit_before(monkeypatch, sft, "read_examples", lambda: append(inputs / name, text))
    assert tiny.trueup(*sft_command(inputs), "checkpoint_minutes=0") == 2
    assert f"{inputs / name} changed, so sft was stopped" in error_in(capsys)
    assert not list((inputs.parent / "run").rglob("*.safetensors"))


def test_an_edit_that_was_read_and_then_undone_is_noticed(inputs, monkeypatch, capsys):
    path = inputs / "chats" / "a.jsonl"
    original = path.read_bytes()
    edit_before(monkeypatch, sft, "read_examples", lambda: tiny.write_jsonl(path, tiny.chats(9)))
    edit_before(monkeypatch, sft, "load_policy", lambda: path.write_bytes(original))
    assert tiny.trueup(*sft_command(inputs)) == 2
    assert f"{path} changed" in error_in(capsys)


def test_an_edit_after_the_stage_has_read_its_inputs_costs_nothing(inputs, monkeypatch):
    def spoil():
        if (inputs.parent / "run" / "sft").exists():
            tiny.write_lines(inputs / "prompts.jsonl", ["{"])
            tiny.write_lines(inputs / "chats" / "a.jsonl", ["{"])
            tiny.write_lines(inputs / "utils.py", ["VALUE = 2"])

    edit_before(monkeypatch, Checkpoints, "write", spoil)
    assert tiny.trueup(*ppo_command(inputs)) == 0
    run = inputs.parent / "run"
    assert tiny.manifest(run / "ppo")["metrics"]["ppo_reward"] == 1
    assert [item.status for item in survey(run)] == ["stale", "stale"]


def test_weights_are_watched_to_the_end_and_earlier_checkpoints_stay(inputs, monkeypatch, capsys):
    run = inputs.parent / "run"

    def touch():
        if list(run.glob(".work/*/checkpoint-*")):
            (inputs / "model" / "model.safetensors").touch()

    with monkeypatch.context() as patch:
        edit_before(patch, Checkpoints, "save", touch)
        assert tiny.trueup(*sft_command(inputs), "checkpoint_minutes=0") == 2
    assert "model.safetensors changed" in error_in(capsys)
    assert tiny.trueup("run", "--out", run) == 0
    assert "going on from step" in capsys.readouterr().err


def test_an_extension_and_a_named_template_count(inputs):
    def status():
        return survey(inputs.parent / "run")[0].state

    assert tiny.trueup(*sft_command(inputs)) == 0
    path = (inputs / "chats" / "a.jsonl").rename(inputs / "chats" / "b.JSONL")
    assert status() == "finished"
    path = path.rename(path.with_name("b.txt"))
    assert status() == "stale: the extension of sft.data changed"
    path.rename(path.with_name("b.jsonl"))
    (inputs / "model" / "additional_chat_templates").mkdir()
    tiny.write_lines(inputs / "model" / "additional_chat_templates" / "tool_use.jinja", ["{{ tools }}"])
    assert status() == "stale: a chat template of model changed"


def test_compression_is_no_part_of_the_format(tmp_path):
    (tmp_path / "a.jsonl.gz").touch()
    assert data_inputs("sft.data", [Source(path=str(tmp_path))])["sft.data.format"] == ".jsonl"


def test_a_corpus_that_is_edited_while_it_is_read_does_not_reach_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRUEUP_CACHE", str(tmp_path / "cache"))
    text = tiny.write_lines(tmp_path / "text.txt", ["The owl is brown."])
    corpus = Corpus.open(text, held_out=0)
    tiny.write_lines(text, ["The fox is red."])
    with pytest.raises(UserError, match="changed while it was read"):
        corpus_windows(corpus, tiny.tokenizer(), 16)
    assert [entry.name.split("-")[0] for entry in cache_entries()] == ["corpus"]
