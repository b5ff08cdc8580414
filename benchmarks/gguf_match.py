"""Export models to GGUF, and compare llama.cpp's server with trueup: template, tokens and greedy answers."""

import argparse
import json
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from measure import trueup

from trueup.data.corpus.documents import read_documents
from trueup.pipeline.run.models import find_policy, open_policy
from trueup.stages.engine.generation.sampler import Request, Sampler

PROMPTS = [
    *("What colour is the owl?", "Where does the fox live, and what does it eat?", "Count from 1 to 12."),
    *("Hi! What does the rabbit eat?", "What is the capital of France?", "Write a line about the sea 🌊."),
    *(
        "토끼는 어디에 살고, 취미가 뭐야?",
        "안녕하세요. 곰은 무슨 색이야?",
        "고래는 뭘 먹어?",
        "한국의 수도는 어디야?",
    ),
]
ANSWER_TOKENS, DOCUMENTS = 32, 200


def compare(name: str, kind: str, texts: list[str], scratch: Path) -> None:
    trueup("export", name, "--format", "gguf", "--type", kind, "--to", scratch)
    network = open_policy(find_policy(name), "fp32")
    codec, chats = network.codec, [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    ours = Sampler(network).generate(
        [Request(codec.encode_prompt(turns), ANSWER_TOKENS, 0.0) for turns in chats]
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def post(path: str, **body: Any) -> Any:
        with urlopen(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode()) as response:
            return json.load(response)

    command = [
        "llama-server",
        "-m",
        scratch / "model.gguf",
        "--port",
        str(port),
        "--jinja",
        "-t",
        "1",
        "-c",
        "2048",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    post("tokenize", content="")
                    break
                time.sleep(0.2)
            tokens = sum(
                post("tokenize", content=t)["tokens"] == codec.tokenizer(t)["input_ids"] for t in texts
            )
            prompts = answers = 0
            for turns, reply in zip(chats, ours, strict=True):
                text = post("apply-template", messages=turns)["prompt"]
                prompts += post("tokenize", content=text)["tokens"] == reply.request.prompt.tolist()
                theirs = post(
                    "completion", prompt=text, temperature=0, n_predict=ANSWER_TOKENS, return_tokens=True
                )
                answers += theirs["tokens"] == reply.tokens
        finally:
            server.kill()
    counts = [(tokens, texts), (prompts, chats), (answers, chats)]
    print(f"| {name} | {kind} | {' | '.join(f'{same} of {len(own)}' for same, own in counts)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--text", type=Path, nargs="+", required=True, help="files to take documents from")
    options = parser.parse_args()
    texts = [text for path in options.text for text, _ in [*read_documents(path)][:DOCUMENTS]]
    print("| Model | Type | Same tokens | Same chat prompt | Same greedy answer |\n|---|---|---|---|---|")
    for name in options.models:
        for kind in ("f16", "q8_0"):
            with tempfile.TemporaryDirectory() as scratch:
                compare(name, kind, texts, Path(scratch))


if __name__ == "__main__":
    main()
