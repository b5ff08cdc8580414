import os
import shutil
import sys

os.environ["HF_HUB_OFFLINE"] = "1"  # every model in these tests is made on the spot

import pytest
import tiny
import torch
from filelock import FileLock
lazy from playwright.sync_api import sync_playwright

# The tests' tolerances are those of fp32 on a CPU, whatever else the machine has.
torch.cuda.is_available = torch.backends.mps.is_available = lambda: False
sys.modules["deepspeed"] = None  # only other processes need it, and saving any model would import it


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    os.environ["TRUEUP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def no_reports(request, monkeypatch):
    """A report at the end of each of some hundred runs would take minutes. Its own tests have them."""
    if not request.module.__name__.endswith("test_report"):
        monkeypatch.setattr("trueup.pipeline.execution.runner._report", lambda _: None)


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """`shared_folder(name, fill)` is a folder that the first xdist worker to ask fills for all of them."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent

    def get(name, fill):
        folder = root / name
        filled = root / f"{name}.filled"
        with FileLock(root / f"{name}.lock"):
            if not filled.exists():
                folder.mkdir(exist_ok=True)
                fill(folder)
                filled.touch()
        return folder

    return get


@pytest.fixture(scope="session")
def files(shared_folder):
    """Data, reward functions and recipes. No test may change them."""
    return shared_folder("files", write_files)


def write_files(folder):
    # Without the test prompts: one that the corpus quotes is left out of the verdict.
    text = "\n<|endoftext|>\n".join(
        chat["completion"] if tiny.is_test_prompt(chat["prompt"]) else " ".join(chat.values())
        for chat in tiny.chats(300)
    )
    (folder / "text.txt").write_text(text, encoding="utf-8")
    tiny.write_jsonl(folder / "chats.jsonl", tiny.chats(300))
    tiny.write_jsonl(folder / "few.jsonl", tiny.chats(16))
    tiny.write_jsonl(folder / "pairs.jsonl", tiny.pairs(300))
    (folder / "rewards.py").write_text(
        "def short(conversations):\n"
        "    return [-len(turns[-1]['content']) for turns in conversations]\n"
        "def english(conversations):\n"
        "    return [float(turns[-1]['content'].startswith('The')) for turns in conversations]\n"
        "def constant(conversations):\n"
        "    return [3.0] * len(conversations)\n"
        "def long(conversations):\n"
        "    return [-score for score in short(conversations)]\n"
        "def korean(conversations):\n"
        "    return [1 - score for score in english(conversations)]\n"
        "def bonus(conversations, record):\n"
        "    return [float(row['Bonus']) for row in record]\n"
        "def recording(conversations):\n"
        "    judged.append(conversations)\n"
        "    return english(conversations)\n"
        "def noisy(conversations):\n"
        "    import random\n"
        "    return [score + random.random() for score in english(conversations)]\n"
        "def against_the_second(conversations):  # as a judge, it finds any policy worse than SFT\n"
        "    return [-(place % 2) for place in range(len(conversations))]\n"
        "def broken(conversations):\n"
        "    return [float('nan')] * len(conversations)\n",
        encoding="utf-8",
    )
    (folder / "tiny.yaml").write_text(
        "about: Ask about animals.\n"
        "pretrain: {data: text.txt, size: 2, vocab_size: 600, steps: 120}\n"
        "sft: {data: chats.jsonl, steps: 120, learning_rate: 5e-3}\n"
        "label: {scorer: 'rewards.py:english'}\n"
        "reward: {epochs: 2, calibration_prompts: 300, learning_rate: 2e-3}\n"
        "ppo: {steps: 16, samples_per_prompt: 2, learning_rate: 2e-3}\n",
        encoding="utf-8",
    )
    # Every stage, each for more than an epoch, with adapters and without, and with all that PPO carries.
    (folder / "brief.yaml").write_text(
        "align: [ppo, dpo, grpo]\n"
        "device: cpu\n"
        "pretrain: {data: text.txt, size: 2, vocab_size: 600, steps: 30}\n"
        "sft: {data: chats.jsonl, steps: 40, learning_rate: 5e-3}\n"
        "label: {scorer: 'rewards.py:noisy', prompts: 200, samples_per_prompt: 8, flip: 0.1}\n"
        "reward: {data: pairs.jsonl, steps: 24, learning_rate: 2e-3, lora: true, calibration_prompts: 8}\n"
        "ppo: {steps: 14, kl_target: 0.1, pretrain_weight: 0.1, test_prompts: 4, max_new_tokens: 16}\n"
        "dpo: {steps: 24, test_prompts: 4}\n"
        "grpo: {data: few.jsonl, reward: 'rewards.py:noisy', steps: 10, batch_size: 16, lora: false}\n",
        encoding="utf-8",
    )


@pytest.fixture(scope="module")  # Playwright keeps an event loop running in this thread
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(scope="session")
def chain(files, shared_folder):
    """A finished run of all five stages. Tests that change it work on a copy."""

    def train(folder):
        assert tiny.trueup("run", files / "tiny.yaml", "--out", folder) == 0

    trained = shared_folder("chain", train)
    # Each worker has a copy, because even a command that changes no result may lock the folder.
    return shutil.copytree(trained, trained.with_name(f"chain-{os.getpid()}") / "run")


@pytest.fixture
def run(chain, tmp_path):
    """The chain in another place, which also shows that a run folder can be moved."""
    return shutil.copytree(chain, tmp_path / "run")
