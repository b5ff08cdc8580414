"""Real models and data, as small as they come."""

import contextlib
import functools
import glob
import hashlib
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from trueup.configs.recipe import build_recipe
from trueup.configs.scorers import terms_of
from trueup.data.demo import animals
from trueup.data.splits import split_of
from trueup.data.tokenizer import CHAT_TEMPLATE, train_tokenizer
from trueup.data.types import Example
from trueup.pipeline.cli.main import main
from trueup.stages.engine.job import Job
from trueup.stages.engine.modeling.loading import as_network
from trueup.stages.engine.runtime.checkpoint import Checkpoints
from trueup.stages.engine.runtime.distributed import start_accelerator

ROOT = Path(__file__).parents[1]
OLD_RUNS = ROOT / "tests" / "pipeline"  # run folders that earlier releases wrote
CHAIN = ("pretrain", "sft", "label", "reward", "ppo")
CPU = torch.device("cpu")
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
GROUPED = {"intermediate_size": 64, "num_key_value_heads": 2}
ARCHITECTURES = {
    "qwen3": GROUPED | {"head_dim": 8, "attention_dropout": 0.3},
    "qwen2": GROUPED | {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "llama": GROUPED | {"tie_word_embeddings": True},
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 64},
    "mistral": GROUPED | {"sliding_window": 6},
    "gemma2": GROUPED
    | {"head_dim": 8, "sliding_window": 6, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "granite": GROUPED | {"logits_scaling": 4.0, "attention_multiplier": 0.7, "residual_multiplier": 0.5},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "phi": {"intermediate_size": 64},  # its output layer has a bias
    "opt": {"ffn_dim": 64, "do_layer_norm_before": False, "activation_function": "gelu", "init_std": 0.2},
    "ctrl": {"dff": 64},
}


@functools.cache
def questions():
    return random.Random(0).sample(animals.questions(), 300)


def chats(count=60):
    rng = random.Random(0)
    return [{"prompt": q[0], "completion": animals.careless_answer(q, rng)} for q in questions()[:count]]


def pairs(count=60):
    return [
        {
            "prompt": text,
            "chosen": animals.statement(language, animal, topics[0]),
            "rejected": animals.SHRUGS[language],
        }
        for text, language, animal, topics in questions()[:count]
    ]


def is_test_prompt(text):
    return split_of(Example([user(text)]), 0.1) == "test"


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def write_jsonl(path, records):
    return write_lines(path, (json.dumps(record, ensure_ascii=False) for record in records))


def write_lines(path, lines):
    path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def manifest(folder):
    return json.loads((folder / "manifest.json").read_bytes())


def outcome(folder):
    """All that a stage made, timings aside."""

    def untimed(values):
        return {name: value for name, value in values.items() if "seconds" not in name}

    files = [*folder.rglob("*.safetensors"), *folder.glob("pairs.jsonl"), *folder.glob("config.json")]
    hashes = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
    log = [untimed(line) for path in folder.glob("metrics.jsonl") for line in read_jsonl(path)]
    return hashes | {
        "log": log,
        "metrics": untimed(manifest(folder)["metrics"]),
        "data": manifest(folder)["data"],
    }


def without(run, copy, *stages):
    """A copy of a run in which those stages are still to do."""
    return shutil.copytree(run, copy, ignore=lambda folder, _: stages if folder == str(run) else ())


def stopped(step, *arguments, signals=(signal.SIGTERM,)):
    """Run a command, and send it signals at the first checkpoint boundary from that step on."""
    reached = Checkpoints.reached

    def signalled(self, now, states):
        for number in signals if now >= step else ():
            signal.raise_signal(number)
        reached(self, now, states)

    with mock.patch.object(Checkpoints, "reached", signalled):
        return trueup(*arguments)


@contextlib.contextmanager
def served(*arguments):
    """`trueup serve` on a free port. Yields its address and its process, which must not have complained."""
    command = [sys.executable, "-m", "trueup.pipeline", "serve", *map(str, arguments), "--port", "0"]
    # NiceGUI takes a process with pytest's variables for its own test rig.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    with tempfile.NamedTemporaryFile("w+", encoding="utf-8") as log:
        logged = functools.partial(Path(log.name).read_text, encoding="utf-8")
        process = subprocess.Popen(command, stderr=log, env=environment)
        try:
            while not (address := re.search(r"http://\S+", logged())):
                assert process.poll() is None, logged()
                time.sleep(0.05)
            yield address[0], process
        finally:
            process.kill()
            process.wait()
        assert "Traceback" not in logged(), logged()


def wait_for_checkpoint(run, stage, alive):
    deadline = time.monotonic() + 200
    while not glob.glob(f"{run}/.work/{stage}-*/checkpoint-*"):  # noqa: PTH207 - pathlib's fails on a rename
        assert alive() and time.monotonic() < deadline
        time.sleep(0.002)


def tokenizer(chat=True, vocab_size=400):
    trained = train_tokenizer((" ".join(chat.values()) for chat in chats()), vocab_size, 256)
    trained.chat_template = CHAT_TEMPLATE if chat else None
    return trained


def model(architecture="qwen3", vocab_size=400, **changes):
    torch.manual_seed(0)
    tokens = {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": None, "initializer_range": 0.2}
    options = SHAPE | tokens | ARCHITECTURES[architecture] | changes
    config = AutoConfig.for_model(architecture, vocab_size=vocab_size, **options)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def network(architecture="qwen3", precision="fp32", **changes):
    return as_network(model(architecture, **changes), tokenizer(), CPU, precision)


def save(folder, architecture="qwen3", words=None, **changes):
    words = words or tokenizer()
    model(architecture, vocab_size=len(words), **changes).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def job(folder, stage, **settings):
    recipe = build_recipe({key.replace("__", "."): value for key, value in settings.items()})
    accelerator, work = start_accelerator("cpu"), Path(tempfile.mkdtemp(dir=folder))
    checkpoints = Checkpoints(work, accelerator, recipe.checkpoint_minutes)
    scorer = terms_of(recipe.ppo.reward)
    return Job(
        stage,
        recipe,
        accelerator,
        folder,
        checkpoints,
        folder,
        recipe.model and Path(recipe.model),
        scorer=scorer,
    )


def family(seed, count=9, vocab_size=400):
    """Sequences that share prefixes in every way: none, a little, most, all, and one inside another."""
    rng = np.random.default_rng(seed)
    sequences = []
    for _ in range(count):
        parent = sequences[rng.integers(len(sequences))] if sequences else np.empty(0, np.int32)
        tail = rng.integers(vocab_size, size=rng.integers(2, 25), dtype=np.int32)
        sequences.append(np.concatenate([parent[: rng.integers(len(parent) + 1)], tail]))
    return [*sequences, sequences[1].copy(), sequences[2][:-1] if len(sequences[2]) > 2 else sequences[2]]


def gradients(module):
    by_name = {name: w.grad.clone() for name, w in module.named_parameters() if w.grad is not None}
    module.zero_grad()
    assert by_name
    return by_name


def trueup(*arguments):
    """Run the command line in this process. Returns its exit status."""
    with mock.patch.object(sys, "argv", ["trueup", *map(str, arguments)]):
        try:
            main()
        except SystemExit as stop:
            return stop.code
    return 0
