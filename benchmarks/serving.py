"""`trueup serve` under load: tokens per second for 1 and 16 clients, and memory over many mixed requests."""

import argparse
import random
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import psutil

TOPICS = ["a fox", "the sea", "winter", "a robot", "bread", "a train", "music", "the moon"]
CLIENTS = 16
MEMORY_READINGS = 5
# Each of these makes a request invalid.
INVALID_FIELDS = [
    {"model": "none"},
    {"n": 99},
    {"max_tokens": 10**6},
    {"messages": []},
    {"temperature": "hot"},
    {"messages": [{"role": "user", "content": "x" * 2_000_000}]},
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model to serve")
    parser.add_argument("--requests", type=int, default=1000, help="how many mixed requests to send")
    options = parser.parse_args()
    command = [sys.executable, "-m", "trueup.pipeline", "serve", options.model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            client = openai.OpenAI(base_url=wait_for_url(server.stderr), api_key="none", max_retries=0)
            model = client.models.list().data[0].id
            print_throughput(client, model)
            print_memory_under_load(client, model, psutil.Process(server.pid), options.requests)
        finally:
            server.kill()
        print(f"The server said: {server.stderr.read()[-2000:] or 'nothing more'}")


def wait_for_url(server_output: Iterable[str]) -> str:
    """The API's URL, which the server prints once it listens."""
    last_line = ""
    for last_line in server_output:
        url = re.search(r"http://\S+/v1", last_line)
        if url:
            return url[0]
    sys.exit(f"The server stopped before it printed its URL. {last_line}")


def stream_story(client: openai.OpenAI, model: str, index: int) -> int:
    """Stream one answer to its end, and return its length in tokens."""
    topic = TOPICS[index % len(TOPICS)]
    stream = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": f"Write a long story about {topic}, part {index}."}],
        max_tokens=64,
        seed=index,
        stream=True,
        stream_options={"include_usage": True},
    )
    *_, last_chunk = stream
    return last_chunk.usage.completion_tokens


def print_throughput(client: openai.OpenAI, model: str) -> None:
    def tokens_per_second(client_count: int) -> float:
        started = time.perf_counter()
        with ThreadPoolExecutor(client_count) as pool:
            tokens = sum(pool.map(partial(stream_story, client, model), range(2 * client_count)))
            return tokens / (time.perf_counter() - started)

    tokens_per_second(2)  # This warms the server up.
    rates_by_client_count: dict[int, list[float]] = {1: [], CLIENTS: []}
    # The two alternate, so that a slow spell of the machine affects both.
    for _ in range(3):
        for client_count, rates in rates_by_client_count.items():
            rates.append(tokens_per_second(client_count))
    for client_count, rates in rates_by_client_count.items():
        low, median, high = sorted(rates)
        print(f"{client_count} at once: {median:.0f} tokens a second ({low:.0f}-{high:.0f})")


def send_random_request(client: openai.OpenAI, model: str, seed: int) -> str:
    """Send a plain, streamed, abandoned or invalid request. Returns that kind, with any error status."""
    rng = random.Random(seed)
    topics = rng.choices(TOPICS, k=rng.randint(1, 12))
    request = {
        "model": model,
        "messages": [{"role": "user", "content": "안녕 🦊 " + " and ".join(topics)}],
        "max_tokens": rng.randint(1, 12),
        "n": rng.choice([1, 1, 2]),
    }
    kind = rng.choice(["whole", "streamed", "abandoned", "bad", "bad"])
    send = client.chat.completions.create
    try:
        match kind:
            case "whole":
                send(**request)
            case "streamed":
                list(send(**request, stream=True))
            case "abandoned":
                with send(**request | {"max_tokens": 1000}, stream=True) as stream:
                    next(stream)
            case "bad":
                send(**request | rng.choice(INVALID_FIELDS))
    except openai.APIError as error:
        return f"{kind}: {getattr(error, 'status_code', type(error).__name__)}"
    return kind


def print_memory_under_load(
    client: openai.OpenAI, model: str, server: psutil.Process, request_count: int
) -> None:
    """The server's resident memory would grow from one reading to the next if any kind of request leaked."""
    outcomes = Counter[str]()
    gigabytes = []
    requests_per_reading = request_count // MEMORY_READINGS
    with ThreadPoolExecutor(CLIENTS) as pool:
        for start in range(0, request_count, requests_per_reading):
            seeds = range(start, start + requests_per_reading)
            outcomes.update(pool.map(partial(send_random_request, client, model), seeds))
            time.sleep(1)
            gigabytes.append(f"{server.memory_info().rss / 1e9:.2f}")
    print(dict(sorted(outcomes.items())))
    print(f"GB after each fifth: {', '.join(gigabytes)}")


if __name__ == "__main__":
    main()
