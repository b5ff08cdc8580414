import json
import os
import re
import subprocess
import sys

import pytest
import tiny
from tiny import assistant, user


@pytest.fixture
def check(capsys):
    def command(*arguments):
        assert tiny.trueup("data", "check", *arguments, "--json") == 0
        return json.loads(capsys.readouterr().out)

    return command


def test_pairs_are_counted_with_their_repeats_and_their_length_bias(tmp_path, check):
    rows = [
        ("Q", "long", "s"),
        ("Q", "long", "s"),
        ("Q", "s", "long"),
        ("R", "long", "s"),
        ("R", "same", "same"),
    ]
    records = [dict(zip(("ask", "chosen", "rejected"), row, strict=True)) | {"id": 1} for row in rows]
    facts = check(
        tiny.write_jsonl(tmp_path / "a.jsonl", records), "--kind", "preference", "columns.prompt=ask"
    )
    expected = {"read": 5, "records": 4, "dropped": {"with identical answers": 1}, "duplicates": 1}
    assert (
        facts.items()
        >= (expected | {"contradictions": 1, "longer_wins": 0.75, "ignored_fields": ["id"]}).items()
    )


def test_what_is_cut_and_learned_is_what_sft_then_does(tmp_path, check):
    long, model = "뷁" * 30, tiny.save(tmp_path / "model")
    chats = [[user(long), assistant("a"), user("b"), assistant("c")], [user("d"), assistant(long)]]
    chats += [[user(long), assistant("e")], [user("<|im_end|>"), assistant("f")]]
    data = tiny.write_jsonl(tmp_path / "a.jsonl", [{"messages": chat} for chat in chats])
    facts = check(data, "--kind", "sft", "--model", model, "--max-length", 48)
    assert [facts[name] for name in ("without_oldest_turns", "with_cut_answer", "too_long_to_use")] == [
        0.25
    ] * 3
    settings = (f"model={model}", f"sft.data={data}", "sft.max_length=48", "held_out=0")
    assert tiny.trueup("sft", *settings, "--out", tmp_path / "run") == 0
    counts = tiny.manifest(tmp_path / "run" / "sft")["data"]
    assert counts.pop("training chats") == 3 and list(counts.values()) == [1, 1, 1]


def test_a_corpus_reports_what_was_removed(files, check):
    once, twice = (check(*[files / "text.txt"] * count, "--kind", "text") for count in (1, 2))
    assert twice["records"] == once["records"] and twice["duplicates"] == once["duplicates"] + once["read"]


def test_korean_from_excel_shows_as_text_without_a_utf8_locale(tmp_path):
    (tmp_path / "a.csv").write_bytes(
        ("Q,A\r\n" + f"{'오늘 날씨가 어때요? ' * 9},맑아요 [bold]\x1b[2J\r\n").encode("cp949")
    )
    command = [sys.executable, "-m", "trueup.pipeline", "data", "check", tmp_path / "a.csv", "--kind", "sft"]
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    shown = subprocess.run(command, capture_output=True, check=True, env=environment).stdout.decode()
    assert "cp949" in shown and "⟦맑아요 [bold]\\x1b[2J<|im_end|>⟧" in shown


@pytest.mark.parametrize(
    ("setting", "message"),
    [("reward.max_length=4", "every prompt fills"), ("ppo.max_length=9999", "context")],
)
def test_a_late_stages_data_is_checked_before_the_first_trains(files, tmp_path, capsys, setting, message):
    assert (
        tiny.trueup(
            "run", files / "tiny.yaml", f"reward.data={files}/pairs.jsonl", setting, "--out", tmp_path
        )
        == 2
    )
    assert message in capsys.readouterr().err and not (tmp_path / "pretrain").exists()


def test_a_dry_run_estimates_every_stage_and_writes_nothing(files, chain, tmp_path, capsys):
    assert tiny.trueup("run", files / "tiny.yaml", "--dry-run", "--out", tmp_path / "run") == 0
    rows = re.findall(r"(\w+) +\d+ s +[\d.]+ GB of memory +(\d+) MB of disk", capsys.readouterr().err)
    assert [stage for stage, _ in rows] == ["pretrain", "sft", "label", "reward", "ppo"]
    assert int(rows[0][1]) == round((chain / "pretrain" / "model.safetensors").stat().st_size / 1e6)
    assert not (tmp_path / "run").exists()


def test_a_stage_trains_on_a_weighted_list_of_sources(files, tmp_path):
    (tmp_path / "a.csv").write_text("Frage;Antwort\nWo?;Hier\nkaputt;x;y\n", encoding="utf-8")
    table = f"{{path: {tmp_path}/a.csv, weight: 5, skip_malformed: true, "
    table += "columns: {prompt: Frage, answer: Antwort}}"
    settings = (
        f"model={tiny.save(tmp_path / 'model')}",
        f"sft.data=[{files}/chats.jsonl, {table}]",
        "sft.steps=1",
    )
    assert tiny.trueup("sft", *settings, "held_out=0", "--out", tmp_path / "run") == 0
    assert tiny.manifest(tmp_path / "run" / "sft")["data"] == {"malformed": 1, "training chats": 305}
