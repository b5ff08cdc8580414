"""The API, tested through OpenAI's client."""

import asyncio
import http.client
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from unittest import mock
from urllib.parse import urlsplit

import numpy as np
import openai
import psutil
import pytest
import tiny
from fastapi.testclient import TestClient

import trueup
from trueup.pipeline.run import models
from trueup.pipeline.run.models import Model
from trueup.pipeline.serving import scheduler
from trueup.pipeline.serving.openai_api import create_api
from trueup.pipeline.serving.registry import ModelRegistry
from trueup.stages.engine.generation.sampler import Request, Sampler

CHAT_BODY = {"model": "sft", "messages": [tiny.user("여우는 어디에 살아? 🦊")]}


@pytest.fixture(scope="module")
def address(chain):
    with tiny.served(chain) as (address, _):
        yield address


@pytest.fixture(scope="module")
def client(address):
    return openai.OpenAI(base_url=f"{address}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def babbler(tmp_path_factory):
    """A model that writes random bytes and never stops, behind a key."""
    folder = tmp_path_factory.mktemp("babbler")
    model = tiny.model(max_position_embeddings=100_000)
    model.lm_head.weight.data[:4] = 0
    model.lm_head.weight.data[4:] *= 30
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    with tiny.served(folder, "--api-key", "secret") as (address, process):
        yield address, psutil.Process(process.pid), folder.name


def ask(address, method, path, body=None, **headers):
    connection = http.client.HTTPConnection(urlsplit(address).netloc, timeout=60)
    given = {name.replace("_", "-"): value for name, value in headers.items()}
    content = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method, path, content, {"Content-Type": "application/json"} | given)
    return connection


def status(*call, **headers):
    return ask(*call, **headers).getresponse().status


def test_each_stage_is_a_model(client):
    assert [model.id for model in client.models.list()] == ["ppo", "sft", "pretrain"]
    assert client.models.retrieve("sft").owned_by == "trueup"


def test_the_recipe_is_parsed_again_only_when_it_changes(tmp_path, monkeypatch):
    read_settings = mock.Mock(wraps=models.read_settings)
    monkeypatch.setattr(models, "read_settings", read_settings)
    registry = ModelRegistry(tmp_path)
    for name in ("org/first", "org/first", "org/other", "org/other"):
        (tmp_path / "recipe.yaml").write_text(f"model: {name}\n", encoding="utf-8")
        assert registry.policies()["model"].source == name
    assert read_settings.call_count == 2


def test_a_chat_completion_is_what_the_terminal_says(client, chain, capsys):
    answer = client.chat.completions.create(**CHAT_BODY, temperature=0)
    prompt = CHAT_BODY["messages"][0]["content"]
    assert tiny.trueup("chat", chain / "sft", "--prompt", prompt, "--temperature", 0) == 0
    assert answer.choices[0].message.content + "\n" == capsys.readouterr().out
    assert answer.choices[0].finish_reason == "stop"
    cut = client.chat.completions.create(**CHAT_BODY, max_completion_tokens=2, temperature=0)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 2)
    assert cut.usage.total_tokens == answer.usage.prompt_tokens + 2


def test_streams_join_to_the_whole_answers_with_n_seed_and_usage(client):
    whole = client.chat.completions.create(**CHAT_BODY, n=8, seed=1, temperature=1.3)
    texts = [choice.message.content for choice in whole.choices]
    options = {"stream_options": {"include_usage": True}}
    with client.chat.completions.stream(**CHAT_BODY, n=8, seed=1, temperature=1.3, **options) as stream:
        list(stream)
        streamed = stream.current_completion_snapshot
    assert [choice.message.content for choice in streamed.choices] == texts and len(set(texts)) > 2
    assert streamed.usage == whole.usage and not "".join(texts).isascii()


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_take_several_prompts_and_stop_strings(client):
    body = {
        "model": "pretrain",
        "prompt": ["What colour is the owl?", ""],
        "temperature": 0,
        "max_tokens": 12,
    }
    first = client.completions.create(**body).choices[0].text
    stop = first[4:7]
    assert client.completions.create(**body, stop=stop).choices[0].text == first[: first.index(stop)]
    chunks = [
        c for chunk in client.completions.create(**body, stop=[stop], stream=True) for c in chunk.choices
    ]
    assert "".join(c.text for c in chunks if c.index == 0) == first[: first.index(stop)]


def test_korean_and_emoji_stream_whole_although_every_token_is_a_byte(tmp_path):
    text = "뷁쀍 🦊👩‍🔬 끝"
    data = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Hi", "completion": text}])
    settings = {"model": tiny.save(tmp_path / "model"), "sft.data": data, "sft.steps": 150, "held_out": 0}
    trueup.run(None, settings | {"sft.learning_rate": 1e-2}, out=tmp_path / "run")
    # The API runs in this process, which saves the seconds that a server takes to start.
    with TestClient(create_api(ModelRegistry(tmp_path / "run"), scheduler.Scheduler())) as transport:
        client = openai.OpenAI(base_url=transport.base_url, api_key="none", http_client=transport)
        stream = client.chat.completions.create(
            model="sft", messages=[tiny.user("Hi")], temperature=0, stream=True
        )
        pieces = [chunk.choices[0].delta.content for chunk in stream]
    assert "".join(pieces) == text and len(pieces) >= len(text)


def test_concurrent_clients_get_the_answers_that_each_would_alone(client):
    def answer(seed):
        return client.chat.completions.create(**CHAT_BODY, seed=seed).choices[0].message.content

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(answer, range(32))) == list(map(answer, range(32)))


def test_the_reward_model_scores(client, chain):
    chats = [
        [tiny.user("What colour is the owl?"), tiny.assistant(text)] for text in ("The owl is brown.", "몰라")
    ]
    scores = client.post("/score", body={"conversations": chats}, cast_to=object)["scores"]
    assert scores == pytest.approx(trueup.score(chain, chats), abs=1e-4)


@pytest.mark.parametrize(
    ("change", "kind", "expected"),
    [
        ({"model": "gpt-4"}, openai.NotFoundError, "model_not_found"),
        ({"max_tokens": 10**6}, openai.BadRequestError, "context_length_exceeded"),
        ({"messages": [tiny.user("뷁" * 5000)]}, openai.BadRequestError, "context_length_exceeded"),
        ({"messages": []}, openai.BadRequestError, "messages"),
        ({"messages": [tiny.user([{"type": "image_url"}])]}, openai.BadRequestError, "only parts of text"),
        ({"n": 17}, openai.BadRequestError, "n: "),
        ({"stop": ""}, openai.BadRequestError, "stop"),
        ({"tools": [{"type": "function"}]}, openai.BadRequestError, "'tools' is not supported"),
        ({"messages": [tiny.user("x" * 1_000_001)]}, openai.APIStatusError, "larger than 1,000,000 bytes"),
    ],
)
def test_errors_have_openais_shape(client, change, kind, expected):
    with pytest.raises(kind) as error:
        client.chat.completions.create(**CHAT_BODY | change)
    assert set(error.value.body) == {"message", "type", "param", "code"} and expected in str(error.value.body)


def test_broken_requests_are_the_clients_fault(address):
    rng, good = random.Random(0), json.dumps(CHAT_BODY | {"max_tokens": 3, "temperature": 0.5, "stop": ["a"]})
    odd = ['"\\ud800"', "NaN", "1e999", "-1", "null", "[]", "{}", '""', "true", "9" * 5000, "[" * 5000]
    bodies = [good[: rng.randrange(len(good))] for _ in range(10)] + odd + [b"\xff\xfe"]
    bodies += [good.replace(part, value) for value in odd for part in ("3,", "0.5", '"a"', '"sft"', '"user"')]
    bodies += [json.dumps({"model": "sft", "messages": [tiny.user("\ud800")]})]
    for body in bodies:
        assert status(address, "POST", "/v1/chat/completions", body) in (200, 400, 404), body
    assert status(address, "POST", "/v1/chat/completions", iter([b" " * 600_000] * 2)) == 413


@pytest.mark.parametrize("path", ["/v1/models", "/label", "/_nicegui_ws/socket.io/?EIO=4&transport=polling"])
def test_other_websites_are_refused(address, path):
    assert status(address, "GET", path, Origin=address) == 200
    for headers in ({"Origin": "http://example.com"}, {"Origin": "null"}, {"Host": "example.com"}):
        assert status(address, "GET", path, **headers) == 403
    assert status(address, "GET", path, Sec_Fetch_Site="cross-site", Sec_Fetch_Dest="iframe") == 403


def test_any_other_address_needs_a_key_and_a_key_is_checked(babbler, chain, capsys):
    assert tiny.trueup("serve", chain, "--host", "0.0.0.0") == 2 and "API key" in capsys.readouterr().err
    address, process, _ = babbler
    assert {connection.laddr.ip for connection in process.net_connections()} == {"127.0.0.1"}
    for path in ("/v1/models", "/"):
        for wrong in ("", "Bearer x", "Basic !"):
            assert status(address, "GET", path, Authorization=wrong) == 401
        assert status(address, "GET", path, Authorization="Bearer secret") == 200
    response = ask(address, "GET", "/", Authorization="Basic bWU6c2VjcmV0").getresponse()
    cookie = response.getheader("Set-Cookie").split(";")[0]
    assert status(address, "GET", "/", Cookie=cookie) == 200
    assert status(address, "GET", "/v1/models", Cookie=cookie) == 401


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_stops_its_generation(babbler, stream):
    address, process, name = babbler

    def wait_until(working):
        deadline = time.monotonic() + 20
        while (process.cpu_percent(0.2) > 15) != working:
            assert time.monotonic() < deadline

    body = {"model": name, "prompt": "Hi", "max_tokens": 90_000, "stream": stream}
    connection = ask(address, "POST", "/v1/completions", body, Authorization="Bearer secret")
    wait_until(working=True)
    connection.close()
    wait_until(working=False)


def test_requests_share_steps_and_a_full_queue_is_refused_until_it_has_room(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_ANSWERS", 8)
    model = Model("m", str(tiny.save(tmp_path)), "0")
    rows = []
    step = Sampler.step
    monkeypatch.setattr(Sampler, "step", lambda self: rows.append(len(self._rows)) or step(self))

    async def crowd():
        worker = scheduler.Scheduler()

        def generating():
            return worker.generating(model, 1, lambda _: [Request(np.arange(5, 9, dtype=np.int32), 200, 0.0)])

        async with AsyncExitStack() as stack:
            generations = await asyncio.gather(*(stack.enter_async_context(generating()) for _ in range(8)))
            with pytest.raises(scheduler.QueueFull, match="queue is full"):
                await stack.enter_async_context(generating())
            await asyncio.gather(*(generation.collect() for generation in generations))
        async with generating() as generation:
            assert (await generation.collect())[0].text

    asyncio.run(crowd())
    assert max(rows) == 8
