"""Chat models as judges, on a mock server and in this process."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import tiny
from transformers import AutoModelForCausalLM, AutoTokenizer

import trueup
from trueup.stages.engine.scorers.llm_judge import DEFAULT_QUESTION, Comparison
from trueup.stages.engine.scorers.server_judge import parse_letter


def shorter(first, second):
    return "A" if len(first) <= len(second) else "**B** is better."


@pytest.fixture
def server():
    """An OpenAI-compatible API on loopback, whose `choose` gives the reply or an HTTP status."""
    state = SimpleNamespace(choose=shorter, requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state.requests.append((self.path, self.headers, body))
            reply = state.choose(*re.findall(r"<answer .>\n(.*?)\n</", body["messages"][0]["content"], re.S))
            content = json.dumps({"choices": [{"message": {"role": "assistant", "content": reply}}]}).encode()
            self.send_response(reply if isinstance(reply, int) else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        state.name = f"chat:judge-1@http://127.0.0.1:{running.server_port}/v1"
        yield state
        running.shutdown()


@pytest.fixture
def ranking(tmp_path):
    record = {"prompt": "질문?", "answers": ["a long answer", "짧다", "middle"], "scores": [1, 2, 3]}
    return tiny.write_jsonl(tmp_path / "ranking.jsonl", [record])


def test_a_server_judges_every_two_answers_in_both_orders(server, ranking, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(name, "private")
    monkeypatch.setenv("TRUEUP_JUDGE_API_KEY", "meant")
    assert trueup.score({"path": server.name, "question": "Which is shorter?"}, ranking) == [[0, 1, 0.5]]
    assert len(server.requests) == 6
    path, headers, body = server.requests[0]
    assert (path, body["model"], headers["Authorization"]) == (
        "/v1/chat/completions",
        "judge-1",
        "Bearer meant",
    )
    assert "private" not in str(headers) and "Which is shorter?" in body["messages"][0]["content"]


def test_position_bias_cancels(server, ranking):
    server.choose = lambda *_: "A"
    assert trueup.score(server.name, ranking) == [[0.5] * 3]


def test_a_transient_failure_is_retried(server, ranking):
    failures = iter([503])
    server.choose = lambda *answers: next(failures, None) or shorter(*answers)
    assert trueup.score(server.name, ranking) == [[0, 1, 0.5]]


@pytest.mark.parametrize(("reply", "message"), [(401, "TRUEUP_JUDGE_API_KEY"), ("Both!", "names no answer")])
def test_a_judge_that_does_not_judge_is_an_error(server, ranking, reply, message):
    server.choose = lambda *_: reply
    with pytest.raises(trueup.UserError, match=message):
        trueup.score(server.name, ranking)


def test_a_key_in_the_url_is_refused_and_not_shown(server, ranking):
    with pytest.raises(trueup.UserError, match="TRUEUP_JUDGE_API_KEY") as refusal:
        trueup.score(server.name.replace("//", "//me:secret@"), ranking)
    assert "secret" not in str(refusal.value) and not server.requests


def test_a_lone_answer_cannot_be_compared(server):
    with pytest.raises(trueup.UserError, match="has only one"):
        trueup.score(server.name, [[tiny.user("Q"), tiny.assistant("A")]])


def test_a_judge_labels_pairs_and_scores_the_final_evaluation(server, chain, files, tmp_path):
    settings = [f"model={chain}/sft", f"label.data={files}/chats.jsonl", f"label.scorer={server.name}"]
    settings += ["label.prompts=12", f"ppo.reward={files}/rewards.py:short", "ppo.steps=8", "held_out=0.4"]
    assert tiny.trueup("run", *settings, "ppo.learning_rate=2e-3", "--out", tmp_path) == 0
    pairs = tiny.read_jsonl(tmp_path / "label" / "pairs.jsonl")
    assert pairs and all(len(p["chosen"][0]["content"]) < len(p["rejected"][0]["content"]) for p in pairs)
    metrics = tiny.manifest(tmp_path / "ppo")["metrics"]
    assert metrics["judge_win_rate"] == metrics["reward_win_rate"] > 0.5  # both want the shorter answer


def test_a_local_model_judges_by_its_odds_of_each_letter(tmp_path):
    folder = tiny.save(tmp_path / "judge", max_position_embeddings=512)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)

    def first_wins(*answers):
        request = Comparison([tiny.user("Q?")], *answers, DEFAULT_QUESTION).messages()
        ids = tokenizer.apply_chat_template(request, add_generation_prompt=True, return_tensors="pt")
        letter_logits = model(**ids).logits[0, -1, tokenizer.convert_tokens_to_ids(["A", "B"])]
        return letter_logits.softmax(0)[0].item()

    rows = [{"prompt": "Q?", "chosen": text, "rejected": "no"} for text in ("The owl.", "long " * 5000)]
    fitting, too_long = trueup.score(f"chat:{folder}", tiny.write_jsonl(tmp_path / "a.jsonl", rows))
    expected = (first_wins("The owl.", "no") + 1 - first_wins("no", "The owl.")) / 2
    assert fitting == pytest.approx([expected, 1 - expected], abs=1e-5) and abs(expected - 0.5) > 1e-3
    assert sum(too_long) == pytest.approx(1)


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("B", "B"),
        (" (A).", "A"),
        ("A\nIt is better than B.", "A"),
        ("<think>A or B?</think>B", "B"),
        ("Answer A seems best", "A"),
        ("A good choice is B", "B"),
        ("A hard call", None),
        ("Answer A and answer B are equal", None),
        ("", None),
    ],
)
def test_replies_are_read_as_people_would(reply, letter):
    assert parse_letter(reply) == letter
