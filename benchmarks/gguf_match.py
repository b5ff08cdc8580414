"""Export models to GGUF, and compare llama.cpp with trueup on tokens, chat prompts and greedy answers."""

import argparse
import itertools
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from measure import trueup

from trueup.data.corpus.documents import read_documents
from trueup.pipeline.run.models import find_policy, open_policy
from trueup.stages.engine.generation.sampler import Request, Sampler

PROMPTS = [
    "What colour is the owl?",
    "Where does the fox live, and what does it eat?",
    "Count from 1 to 12.",
    "Hi! What does the rabbit eat?",
    "What is the capital of France?",
    "Write a line about the sea 🌊.",
    "토끼는 어디에 살고, 취미가 뭐야?",
    "안녕하세요. 곰은 무슨 색이야?",
    "고래는 뭘 먹어?",
    "한국의 수도는 어디야?",
]
MAX_NEW_TOKENS = 32
GREEDY_OPTIONS = {"temperature": 0, "n_predict": MAX_NEW_TOKENS, "return_tokens": True}
DOCUMENTS_PER_FILE = 200


def post(url: str, **body: Any) -> Any:
    with urlopen(url, json.dumps(body).encode()) as response:
        return json.load(response)


@contextmanager
def llama_server(model_file: Path) -> Iterator[str]:
    """Run llama.cpp's server on a free port, and yield its URL once it has loaded the model."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = ["llama-server", "-m", str(model_file), "--port", str(port), "--jinja", "-t", "1", "-c", "2048"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                try:
                    post(f"{url}/tokenize", content="")
                    break
                except OSError:
                    time.sleep(0.2)
            yield url
        finally:
            server.kill()


def compare(model: str, weight_type: str, documents: list[str], export_folder: Path) -> None:
    """Print the table's row for one model in one GGUF type."""
    trueup("export", model, "--format", "gguf", "--type", weight_type, "--to", export_folder)
    network = open_policy(find_policy(model), "fp32")
    codec = network.codec
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    requests = [Request(codec.encode_prompt(chat), MAX_NEW_TOKENS, 0.0) for chat in chats]
    completions = Sampler(network).generate(requests)

    same_tokens = []
    same_prompts = []
    same_answers = []
    with llama_server(export_folder / "model.gguf") as url:
        for document in documents:
            token_ids = post(f"{url}/tokenize", content=document)["tokens"]
            same_tokens.append(token_ids == codec.tokenizer(document)["input_ids"])
        for chat, completion in zip(chats, completions, strict=True):
            prompt = post(f"{url}/apply-template", messages=chat)["prompt"]
            prompt_ids = post(f"{url}/tokenize", content=prompt)["tokens"]
            same_prompts.append(prompt_ids == completion.request.prompt.tolist())
            answer = post(f"{url}/completion", prompt=prompt, **GREEDY_OPTIONS)
            same_answers.append(answer["tokens"] == completion.tokens)
    cells = [f"{sum(matches)} of {len(matches)}" for matches in (same_tokens, same_prompts, same_answers)]
    print(f"| {model} | {weight_type} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="run folders, model folders or hub names")
    parser.add_argument("--text", type=Path, nargs="+", required=True, help="files to take documents from")
    options = parser.parse_args()
    documents = []
    for path in options.text:
        documents += [text for text, _ in itertools.islice(read_documents(path), DOCUMENTS_PER_FILE)]
    print("| Model | Type | Same tokens | Same chat prompt | Same greedy answer |\n|---|---|---|---|---|")
    for model in options.models:
        for weight_type in ("f16", "q8_0"):
            with tempfile.TemporaryDirectory() as export_folder:
                compare(model, weight_type, documents, Path(export_folder))


if __name__ == "__main__":
    main()
