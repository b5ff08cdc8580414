"""The model, the data and the scratch folder that the jobs of one benchmark share."""

import itertools
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from costs import Flops
from measure import Measurement, Settings, run_script, run_stage
from transformers import AutoConfig, AutoModelForCausalLM

from trueup.configs.errors import UserError
from trueup.data.chat.codec import ChatCodec
from trueup.data.formats.load import read_examples
from trueup.data.tokenizer import load_tokenizer
from trueup.data.types import Example, with_answer
from trueup.stages.engine.runtime.device import pick_device
from trueup.stages.engine.runtime.hub import model_folder

Sides = dict[str, Callable[[], Measurement]]  # trueup's comes first
PRECISIONS = ["bf16 weights", "bf16 autocast", "fp32"]
GENERATE = {"precision": ["bf16 weights", "fp32"], "cache": ["dynamic", "static"]}
NEW_TOKENS = 64
DEVICE = pick_device("auto")


@dataclass
class Bench:
    given_model: str
    pairs: Path | None
    text: Path | None
    records: int
    batch: int
    lengths: tuple[int, int]  # of the conversations used, in tokens
    quick: bool
    ppo_python: str
    work: Path
    labelled: str = ""
    parallel: str = ""
    translator: Path | None = None
    swept: dict[str, Settings] = field(default_factory=dict)  # the peer's best, where two jobs share it

    @cached_property
    def model(self) -> str:
        """The given model. One that cannot chat gets a template, by a step that changes nothing else."""
        if load_tokenizer(model_folder(self.given_model)).chat_template:
            return self.given_model
        settings = {"sft.data": self.pairs, "sft.steps": 1, "sft.learning_rate": 1e-12, "held_out": 0}
        run_stage("sft", settings | {"model": self.given_model}, self.work / "start")
        return str(self.work / "start" / "sft")

    @cached_property
    def codec(self) -> ChatCodec:
        return ChatCodec(load_tokenizer(model_folder(self.model)))

    @cached_property
    def flops(self) -> Flops:
        return flops_of(model_folder(self.model))

    @cached_property
    def examples(self) -> list[Example]:
        """Pairs that neither side has to cut. The first `records` are trained on, twice as many held out."""
        shortest, longest = self.lengths
        try:
            examples = read_examples(self.pairs, "preference")[0]
        except UserError:  # plain chats will do for timing, each with the next one's answer as the rejected
            chats = itertools.pairwise(read_examples(self.pairs, "sft")[0])
            examples = [Example(a.prompt, a.answers + b.answers) for a, b in chats if a.answers != b.answers]
        lengths = (max(len(chat.ids) for chat in self.codec.encode(e, 10**6)) for e in examples)
        return [e for e, length in zip(examples, lengths, strict=True) if shortest <= length <= longest]

    @property
    def train(self) -> list[Example]:
        return self.examples[: self.records]

    @property
    def held_out(self) -> list[Example]:
        return self.examples[self.records :][: 2 * self.records]

    @cached_property
    def reward_model(self) -> Path:
        run_stage(
            "reward", self.supervised("reward", self.examples[: self.batch], 1e-4), self.work / "scorer"
        )
        return self.work / "scorer" / "reward"

    def write(self, name: str, rows: Iterable[Any]) -> Path:
        path = self.work / f"{name}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        return path

    def write_pairs(self, examples: list[Example]) -> Path:
        rows = (
            {
                "prompt": e.prompt,
                "chosen": with_answer([], e.answers[0]),
                "rejected": with_answer([], e.answers[1]),
            }
            for e in examples
        )
        return self.write(f"pairs-{len(examples)}", rows)

    def write_prompts(self, examples: list[Example]) -> Path:
        rows = ({"input_ids": self.codec.encode_prompt(e.prompt).tolist()} for e in examples)
        return self.write(f"prompts-{len(examples)}", rows)

    def supervised(self, stage: str, examples: list[Example], rate: float) -> Settings:
        keys = {
            "data": self.write_pairs(examples),
            "epochs": 1,
            "batch_size": self.batch,
            "learning_rate": rate,
            "lora": True,
        }
        settings = {f"{stage}.{key}": value for key, value in keys.items()}
        # The peer trains on the pairs alone, so the same work leaves the corruptions out.
        settings |= {"reward.calibration_prompts": 0, "reward.corruption_weight": 0}
        return settings | {"model": self.model, "held_out": 0}

    def peer(self, job: str, settings: Settings) -> Measurement:
        common = {"out": self.work / "peer", "batch": self.batch, "checkpointing": False}
        common["model"] = settings.get("model") or self.model
        return run_script("peer.py", job, common | settings, *([self.ppo_python] if job == "ppo" else []))


def flops_of(folder: Path) -> Flops:
    with torch.device("meta"):
        return Flops.of(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)))


def describe(settings: Settings) -> str:
    shown = (
        name if value is True else f"{name} {value}" for name, value in settings.items() if value is not False
    )
    return ", ".join(shown).replace("precision ", "").replace("_", "-")
