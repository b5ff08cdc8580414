"""Each job: its input, the peer's sweep, and the sides to measure."""

import json
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import log
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flops import Forward
from measure import Measurement, Settings, run_script, run_stage, sweep, trueup

from trueup.data.chat import ChatCodec
from trueup.data.corpus import Corpus, encode_documents
from trueup.data.layouts import Example, read_examples, with_answer
from trueup.data.tokenizer import load_tokenizer
from trueup.stages.engine.forward import infer, token_logprobs
from trueup.stages.engine.language import Text
from trueup.stages.engine.models import load_policy
from trueup.stages.engine.packing import pack
from trueup.stages.engine.scorers import load_scorer
from trueup.stages.engine.sources import model_folder
from trueup.stages.sft import encode_chats

Sides = dict[str, Callable[[], Measurement]]  # trueup's comes first
PRECISIONS = ["bf16 weights", "bf16 autocast", "fp32"]
BATCH, PPO_BATCH, NEW_TOKENS = 8, 16, 64
CPU = torch.device("cpu")


@dataclass
class Bench:
    model: str
    pairs: Path
    text: Path
    records: int
    lengths: tuple[int, int]  # of the conversations used, in tokens
    ppo_python: str
    work: Path

    @cached_property
    def codec(self) -> ChatCodec:
        return ChatCodec(load_tokenizer(model_folder(self.model)))

    @cached_property
    def examples(self) -> list[Example]:
        """Pairs that neither side has to cut. The first `records` are trained on, the next 64 held out."""
        shortest, longest = self.lengths
        examples = read_examples(self.pairs, "preference")[0]
        lengths = (max(len(chat.ids) for chat in self.codec.encode(e, 10**6)) for e in examples)
        return [e for e, length in zip(examples, lengths, strict=True) if shortest <= length <= longest]

    @property
    def train(self) -> list[Example]:
        return self.examples[: self.records]

    @property
    def held_out(self) -> list[Example]:
        return self.examples[self.records :][:64]

    @cached_property
    def reward_model(self) -> Path:
        run_stage("reward", self.supervised("reward", self.examples[:BATCH], 1e-4), self.work / "scorer")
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
        own = {
            "data": self.write_pairs(examples),
            "epochs": 1,
            "batch_size": BATCH,
            "learning_rate": rate,
            "lora": True,
        }
        settings = {f"{stage}.{key}": value for key, value in own.items()}
        return settings | {"model": self.model, "held_out": 0, "reward.calibration_prompts": 0}

    def peer(self, job: str, settings: Settings) -> Measurement:
        common = {"model": self.model, "out": self.work / "peer", "batch": BATCH, "checkpointing": False}
        return run_script("peer.py", job, common | settings, *([self.ppo_python] if job == "ppo" else []))


def mean_nats(folder: Path, texts: list[Text]) -> float:
    network = load_policy(folder, CPU, "auto")
    return -float(
        torch.cat(infer(network, token_logprobs, [t.ids for t in texts], [t.targets for t in texts])).mean()
    )


def lora_sides(
    bench: Bench,
    stage: str,
    rate: float,
    rows: list[Any],
    choices: Settings,
    quality: Callable[[Path], float],
) -> Sides:
    trial = {"tokens": bench.write("trial", rows[: 2 * BATCH]), "rate": rate}
    choices = {"precision": PRECISIONS, **choices, "micro_batch": [1, 2, 4], "checkpointing": [False, True]}
    best = sweep(lambda settings: bench.peer(stage, trial | settings).seconds, choices)
    full = {"tokens": bench.write("tokens", rows), "rate": rate}
    equal = best | {"micro_batch": BATCH, "packing": False, "checkpointing": False}
    rated: set[str] = set()

    def rate_once(name: str, measurement: Measurement, folder: Path) -> Measurement:
        """Training is seeded, so repeats would give the same model."""
        first = name not in rated
        rated.add(name)
        return replace(measurement, quality=quality(folder)) if first else measurement

    ours = partial(run_stage, stage, bench.supervised(stage, bench.train, rate), bench.work / "ours")
    return {
        "trueup": lambda: rate_once("ours", ours(), bench.work / "ours" / stage),
        f"TRL, equal micro-batch ({describe(equal)})": lambda: bench.peer(stage, full | equal),
        f"TRL, best ({describe(best)})": lambda: rate_once(
            "peer", bench.peer(stage, full | best), bench.work / "peer"
        ),
    }


def sft(bench: Bench) -> Sides:
    def encoded(examples: list[Example]) -> list[Text]:
        return encode_chats(
            [Example(e.prompt, e.answers[:1]) for e in examples], bench.codec, 10**6, Counter()
        )

    rows = [
        {"input_ids": t.ids.tolist(), "labels": np.where(t.mask, t.ids, -100).tolist()}
        for t in encoded(bench.train)
    ]
    quality = partial(mean_nats, texts=encoded(bench.held_out))
    return lora_sides(bench, "sft", 5e-4, rows, {"packing": [False, True]}, quality)


def reward(bench: Bench) -> Sides:
    def quality(folder: Path) -> float:
        conversations = [with_answer(e.prompt, answer) for e in bench.held_out for answer in e.answers]
        chosen, rejected = torch.tensor(load_scorer(str(folder), CPU, "auto")(conversations)).view(-1, 2).T
        return float(torch.nn.functional.softplus(rejected - chosen).mean())

    encoded = (bench.codec.encode(example, 10**6) for example in bench.train)
    rows = [
        {"chosen_ids": chosen.ids.tolist(), "rejected_ids": rejected.ids.tolist()}
        for chosen, rejected in encoded
    ]
    return lora_sides(bench, "reward", 2.5e-4, rows, {}, quality)


def ppo(bench: Bench, samples: int = 1, found: Settings | None = None) -> Sides:
    def peer(settings: Settings, episodes: int = PPO_BATCH) -> Measurement:
        job = {
            "tokens": bench.write_prompts(bench.examples[: episodes // samples]),
            "reward": bench.reward_model,
        }
        job |= {
            "samples": samples,
            "episodes": episodes,
            "batch": episodes,
            "new_tokens": NEW_TOKENS,
            "rate": 1e-4,
        }
        return bench.peer("ppo", job | settings)

    choices = {"precision": PRECISIONS, "micro_batch": [1, 4], "checkpointing": [False, True]}
    best = found or sweep(lambda settings: peer(settings, 4).seconds, choices)
    own = {"data": bench.write_pairs(bench.examples[: PPO_BATCH // samples]), "reward": bench.reward_model}
    own |= {"steps": 1, "epochs": 1, "batch_size": PPO_BATCH, "samples_per_prompt": samples}
    own |= {"max_new_tokens": NEW_TOKENS, "learning_rate": 1e-4}
    settings = {f"ppo.{key}": value for key, value in own.items()} | {"model": bench.model, "held_out": 0}
    sides = {
        "trueup": partial(run_stage, "ppo", settings, bench.work / "ours"),
        f"TRL 1.12.0, best ({describe(best)})": partial(peer, best),
    }
    if samples == 1:
        equal = best | {"micro_batch": PPO_BATCH, "checkpointing": False}
        sides[f"TRL 1.12.0, equal micro-batch ({describe(equal)})"] = partial(peer, equal)
    found_settings["ppo"] = best
    return sides


def pretrain(bench: Bench) -> Sides:
    """The peer trains for two epochs. trueup gets the fewest tenths of an epoch that do as well."""

    def ours(epochs: float) -> Measurement:
        return run_stage(
            "pretrain", {"pretrain.data": bench.text, "pretrain.epochs": epochs}, bench.work / "ours"
        )

    ours(0.01)
    start = (bench.work / "ours" / "pretrain").rename(bench.work / "architecture")
    tokenizer, corpus = load_tokenizer(start), Corpus.open(bench.text, 0.1)
    train, held_out = (
        encode_documents(corpus.documents(held_out=side), tokenizer, 256) for side in (False, True)
    )
    per_byte = sum(len(ids) - 1 for ids in held_out) / len("".join(corpus.documents(held_out=True)).encode())
    job = {"model": start, "tokens": bench.write("tokens", ({"input_ids": ids.tolist()} for ids in train))}
    job |= {"length": 256, "seed": 0, "batch": 8, "micro_batch": 8}
    qualities = []

    def peer(settings: Settings) -> Measurement:
        measurement = bench.peer("pretrain", job | {"epochs": 2} | settings)
        qualities.append(mean_nats(bench.work / "peer", [Text(ids) for ids in held_out]) * per_byte / log(2))
        return replace(measurement, quality=qualities[-1])

    short = job | {"epochs": 0.1, "rate": 1e-3}
    best = sweep(
        lambda settings: bench.peer("pretrain", short | settings).seconds, {"precision": PRECISIONS[1:]}
    )
    best |= sweep(lambda settings: peer(best | settings).quality, {"rate": [1.5e-3, 7.5e-4, 3e-3]})
    epochs = next(tenths / 10 for tenths in range(5, 40) if ours(tenths / 10).quality <= min(qualities))
    return {
        f"trueup, {epochs} epochs": partial(ours, epochs),
        f"Trainer, 2 epochs ({describe(best)})": partial(peer, best),
    }


def sample(bench: Bench, rows: int) -> Sides:
    """Short prompts, so that the job is sampling and not reading."""
    examples = [example for example in bench.examples if len(example.prompt) == 1][:rows]
    job = {"model": bench.model, "tokens": bench.write_prompts(examples), "new_tokens": NEW_TOKENS}
    choices = {"precision": ["bf16 weights", "fp32"], "cache": ["dynamic", "static"]}
    best = sweep(lambda settings: bench.peer("sample", job | settings).seconds, choices)
    return {
        "trueup": partial(run_script, "sampling.py", "sample", job),
        f"generate ({describe(best)})": partial(bench.peer, "sample", job | best),
    }


def score(bench: Bench) -> Sides:
    job = {"model": bench.reward_model, "data": bench.write_pairs(bench.train)}
    choices = {"precision": ["bf16 weights", "fp32"], "micro_batch": [4, 1, 16]}
    best = sweep(lambda settings: bench.peer("score", job | settings).seconds, choices)

    def ours() -> Measurement:
        output, wall, memory = trueup("score", job["model"], "--data", job["data"], "--json")
        return Measurement(json.loads(output)["seconds"], wall, memory)

    return {"trueup": ours, f"pipeline ({describe(best)})": partial(bench.peer, "score", job | best)}


def light(bench: Bench) -> Sides:
    def timed(*arguments: object) -> Measurement:
        _, wall, memory = trueup(*arguments)
        return Measurement(wall, wall, memory)

    run = bench.reward_model.parent
    return {
        "--help": partial(timed, "--help"),
        "inspect": partial(timed, "inspect", run),
        "run, all skipped": partial(timed, "run", "--until", "reward", "--out", run),
    }


def model_flops(bench: Bench, job: str) -> float | None:
    """What trueup has to compute for a job whose tokens are known ahead. A shared prefix counts once."""
    if job not in ("sft", "reward", "score"):
        return None
    forward = Forward.of(model_folder(bench.model))
    answers = 1 if job == "sft" else 2
    chats = [chat for example in bench.train for chat in bench.codec.encode(example, 10**6)[:answers]]
    flops = forward.blocks * len(pack([chat.ids for chat in chats]).tokens)
    if job == "sft":
        flops += forward.head * sum(int(chat.answer_mask.sum()) for chat in chats)
    return flops if job == "score" else 2 * flops


def describe(settings: Settings) -> str:
    shown = (
        name if value is True else f"{name} {value}" for name, value in settings.items() if value is not False
    )
    return ", ".join(shown).replace("precision ", "").replace("_", "-")


found_settings: dict[str, Settings] = {}
JOBS: dict[str, Callable[[Bench], Sides]] = {
    "sft": sft,
    "reward": reward,
    "ppo": ppo,
    "ppo-4": lambda bench: ppo(bench, 4, found_settings.get("ppo")),
    "pretrain": pretrain,
    "sample-1": partial(sample, rows=1),
    "sample-32": partial(sample, rows=32),
    "score": score,
    "light": light,
}
