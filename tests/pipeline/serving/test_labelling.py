"""People's judgements: from the page in a browser to the next round of training."""

import re
import shutil

import pytest
import tiny
from playwright.sync_api import expect

from trueup.data import feedback
from trueup.data.feedback import Candidate, Judgement, Undo
from trueup.data.splits import split_of
from trueup.data.types import Example
from trueup.pipeline.serving.label_queue import LabelQueue

expect.set_options(timeout=30_000)

# These tests check what is trained on, and not how good the result is.
LITTLE_SAMPLING = ("reward.calibration_prompts=4", "ppo.batch_size=4", "ppo.test_prompts=4")


@pytest.fixture
def visit(browser):
    """Open a page, and fail if it has an error or asks another host for anything."""
    problems, pages = [], []

    def open_page(address, path):
        pages.append(page := browser.new_page())
        page.on("pageerror", lambda error: problems.append(error))
        page.on(
            "request",
            lambda request: request.url.startswith((address, "data:")) or problems.append(request.url),
        )
        page.goto(address + path)
        page.wait_for_function("window.did_handshake")
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not problems


def active_judgements(run):
    return feedback.active_judgements(feedback.read_log_lines(run))


def press(page, keys, saved):
    """Returns the answers that were on the screen, once the page has moved on."""
    expect(page.locator(".answer").first).to_be_visible()
    shown = page.locator(".answer .plain-text").all_text_contents()
    for key in keys:
        page.keyboard.press(key)
    expect(page.locator(".progress")).to_contain_text(f": {saved} saved")
    return shown


def judgement(number, ranks=(1, 2), person="A", purpose="training", fingerprint="f", **more):
    answers = [
        Candidate(text=f"Answer {number}.{n}", model="ppo", fingerprint=fingerprint)
        for n in range(len(ranks))
    ]
    asked = {"item": str(number), "prompt": [tiny.user(f"Question {number}?")], "answers": answers}
    return Judgement(**asked, purpose=purpose, person=person, shown=[0, 1], ranks=list(ranks), **more)


def count_preferences(judgements):
    return sum(abs(preference) for entry in judgements for preference in entry.pairwise_preferences)


def plan(capsys, *arguments):
    capsys.readouterr()
    assert tiny.trueup("run", *arguments) == 0
    return dict(re.findall(r"(?m)^  (\w+) +((?:run|skip): .*)", capsys.readouterr().err))


def test_chat_and_label_then_lose_the_server_and_train_for_two_rounds(chain, files, tmp_path, visit, capsys):
    run = tmp_path / "run"
    settings = [f"model={chain}/sft", f"ppo.data={files}/chats.jsonl", "ppo.steps=2", *LITTLE_SAMPLING]
    assert tiny.trueup("sft", *settings, f"sft.data={files}/few.jsonl", "sft.steps=1", "--out", run) == 0

    with tiny.served(run) as (address, _):
        page = visit(address, "/")
        page.get_by_label("Message").fill("<img src=x> 여우는 어디에 살아?")
        page.keyboard.press("Enter")
        expect(page.locator(".turns .plain-text").last).to_have_text(re.compile(r"[^…]{2}"))
        assert page.locator(".turns .plain-text").first.text_content() == "<img src=x> 여우는 어디에 살아?"

        page = visit(address, "/label")
        page.get_by_label("Your name").fill("첫째")
        page.get_by_role("button", name="4").click()
        page.get_by_role("button", name="Start").click()
        page.wait_for_url("**/label?*")
        page.wait_for_function("window.did_handshake")
        picked = press(page, "2", 1)
        press(page, "t", 2)
        press(page, "s", 3)
        mistaken = press(page, "1", 4)
        press(page, "u", 3)
        assert sorted(page.locator(".answer .plain-text").all_text_contents()) == sorted(mistaken)
        count = len(mistaken)
        ranked = press(page, "r" + "4321"[-count:], 4)
        for saved in range(5, 13):
            press(page, "1", saved)
    # The server was killed with SIGKILL just after the last key.
    first = active_judgements(run)
    best, tied, skipped, ranking, *_ = first
    assert len(first) == len({str(entry.prompt) for entry in first}) == 12
    assert {entry.person for entry in first} == {"첫째"}
    assert best.answers[best.ranks.index(1)].text == picked[1]
    assert sorted(best.ranks)[1:] == [2] * (len(picked) - 1)
    assert set(tied.ranks) == {1} and skipped.ranks is None
    assert [ranking.answers[ranking.ranks.index(rank)].text for rank in range(count, 0, -1)] == ranked
    assert any(entry.shown != sorted(entry.shown) for entry in first)
    assert {entry.answers[0].model for entry in first} == {"sft"}
    assert "test" not in {split_of(Example(entry.prompt), 0.1) for entry in first}

    def pairs():
        data = tiny.manifest(run / "reward")["data"]
        return data["training pairs"] + data.get("held-out pairs", 0)

    assert plan(capsys, "--out", run)["sft"] == "skip: up to date"
    assert pairs() == count_preferences(first)

    with tiny.served(run) as (address, _):
        page = visit(address, "/side-by-side")
        page.get_by_label("Message").fill("What colour is the owl?")
        page.keyboard.press("Enter")
        expect(page.locator(".turns .plain-text")).to_have_count(4)
        page = visit(address, "/label?name=B")
        for saved in range(1, 6):
            press(page, "1", saved)
        expect(page.locator(".progress")).to_contain_text("People agree on")
        while (
            split_of(Example([tiny.user(page.locator(".prompt .plain-text").text_content())]), 0.1) != "train"
        ):
            press(page, "s", saved := saved + 1)
        press(page, "w", saved)
        page.get_by_label("Your answer").fill("더 나은 답: 1 t s")
        press(page, ["Control+Enter"], saved + 1)
        page = visit(address, "/test?name=B")
        for saved in range(1, 4):
            press(page, "1", saved)
    second = active_judgements(run)[12:]
    assert second[0].answers[0].model == "ppo" and second[4].item in {entry.item for entry in first}
    assert all([a.model for a in entry.answers] == ["sft", "ppo"] for entry in second[-3:])
    assert {split_of(Example(entry.prompt), 0.1) for entry in second[-3:]} == {"test"}
    assert tiny.trueup("report", run) == 0
    assert "By people, blind, on 3 test prompts" in (run / "report.html").read_text(encoding="utf-8")

    chats, log = tiny.manifest(run / "sft")["data"]["training chats"], (run / feedback.LOG).read_bytes()
    assert plan(capsys, "--out", run)["sft"] == "run: feedback changed"
    assert tiny.manifest(run / "sft")["data"]["training chats"] == chats + 1
    assert pairs() == count_preferences(first + second[:-3])
    assert tiny.manifest(run / "ppo")["parents"]["sft"] == tiny.manifest(run / "sft")["fingerprint"]
    assert tiny.trueup("clean", run, "--unfinished", "--yes") == 0
    assert (run / feedback.LOG).read_bytes() == log


def test_a_model_in_no_run_begins_one_and_people_label_at_once_while_it_trains(chain, files, tmp_path, visit):
    model = shutil.copytree(chain / "sft", tmp_path / "model", ignore=lambda *_: ["manifest.json"])
    run = tmp_path / "run"
    with tiny.served(model, "--prompts", files / "chats.jsonl", "--out", run) as (address, _):
        pages = [visit(address, f"/label?name={name}") for name in "AB"]
        for saved in range(1, 4):
            for page in pages:
                press(page, "1", saved)
        assert len({str(entry.prompt) for entry in active_judgements(run)}) == 6
        assert tiny.trueup("run", "ppo.steps=1", *LITTLE_SAMPLING, "--out", run) == 0
        for saved in range(4, 9):  # some had been sampled ahead
            press(pages[0], "1", saved)
    assert [entry.answers[0].model for entry in active_judgements(run)][::10] == ["model", "ppo"]


def test_an_unfinished_run_goes_on_with_the_judgements_that_it_began_with(run, tmp_path, capsys):
    feedback.append(run, judgement(0))
    assert tiny.stopped(2, "run", "reward.steps=4", "ppo.steps=2", *LITTLE_SAMPLING, "--out", run) == 143
    feedback.append(run, judgement(1, written="Better."))
    decisions = plan(capsys, "--out", run)
    assert (decisions["sft"], decisions["reward"]) == ("skip: up to date", "run: going on from step 2")
    assert plan(capsys, "--dry-run", "--out", run)["sft"] == "run: feedback changed"
    feedback.append(run, Undo(undo=active_judgements(run)[1].id, person="A"))
    feedback.append(run, judgement(2, purpose="verdict"))
    assert set(plan(capsys, "--out", run).values()) == {"skip: up to date"}
    swept = plan(capsys, "ppo.steps=1", "--from", run, "--out", tmp_path / "sweep")
    assert swept["reward"].startswith("skip: copied") and active_judgements(
        tmp_path / "sweep"
    ) == active_judgements(run)


def test_half_a_line_loses_no_other_and_a_wrong_one_is_named(run, capsys):
    feedback.append(run, judgement(0))
    with (run / feedback.LOG).open("ab") as file:
        file.write('{"item": "한'.encode()[:-1])
    feedback.append(run, judgement(1))
    assert [entry.item for entry in active_judgements(run)] == ["0", "1"]
    whole = (run / feedback.LOG).read_bytes()
    for wrong in (b'{"item": "3"}', b'{"item": 3,}', "{}".encode("utf-16")):
        (run / feedback.LOG).write_bytes(whole + wrong)
        assert tiny.trueup("run", "--out", run) == 2 and "judgements.jsonl:4" in capsys.readouterr().err


def test_agreement_is_by_pairs_and_the_human_win_rate_by_prompts():
    shared = [judgement(0, (1, 2, 3)), judgement(0, (1, 2, 2), "B"), judgement(1, (1, 2, 3), "B")]
    assert feedback.agreement(shared) == (2, 3)
    tests = [(0, (2, 1), "A", "f"), (0, (2, 1), "B", "f"), (1, (1, 2), "A", "f"), (2, (2, 1), "A", "older")]
    votes = [judgement(number, ranks, person, "verdict", model) for number, ranks, person, model in tests]
    assert feedback.vote_margins(votes, "f") == [2, -1]


def test_the_queue_keeps_its_agreement_counts_equal_to_those_of_the_log(tmp_path):
    feedback.append(tmp_path, judgement(0, (1, 2, 3)))
    feedback.append(tmp_path, judgement(0, (1, 2, 2), "B"))
    queue = LabelQueue(tmp_path, None, [])
    dissent = judgement(0, (3, 2, 1), "C")
    records = [judgement(1), dissent, judgement(1, person="B"), Undo(undo=dissent.id, person="C")]
    for record in records:
        queue.save(record)
        assert (queue.agreed_pairs, queue.shared_pairs) == feedback.agreement(active_judgements(tmp_path))
    assert (queue.agreed_pairs, queue.shared_pairs) == (3, 4)
