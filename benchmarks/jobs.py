"""The jobs in which both sides do the same work: their input, the peer's sweep, and the sides."""

import json
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from math import log
from pathlib import Path
from typing import Any

import numpy as np
import torch
from bench import DEVICE, GENERATE, NEW_TOKENS, PRECISIONS, Bench, Sides, describe, flops_of
from measure import Measurement, Settings, run_json, run_script, run_stage, sweep, trueup

from trueup.data.corpus.corpus import Corpus
from trueup.data.corpus.token_windows import corpus_windows
from trueup.data.tokenizer import load_tokenizer
from trueup.data.types import Example, Tokens, with_answer
from trueup.pipeline.run.run_folder import read_manifest
from trueup.stages.engine.modeling.forward import infer, token_logprobs
from trueup.stages.engine.modeling.loading import load_policy
from trueup.stages.engine.modeling.packing import pack
from trueup.stages.engine.scorers.loading import load_scoring_model
from trueup.stages.engine.training.causal_lm import Text
from trueup.stages.sft import encode_chats, texts_of


def mean_nats(folder: Path, texts: list[Text]) -> float:
    network = load_policy(folder, DEVICE, "auto")
    return -float(
        torch.cat(infer(network, token_logprobs, [t.ids for t in texts], [t.targets for t in texts])).mean()
    )


def distinct_tokens(sequences: Iterable[Tokens]) -> int:
    """What has to be computed of them: a shared prefix counts once."""
    return len(pack(list(sequences)).tokens)


def lora_sides(
    bench: Bench,
    stage: str,
    rate: float,
    rows: list[Any],
    choices: Settings,
    quality: Callable[[Path], dict[str, float]],
    flops: float,
) -> Sides:
    trial = {"tokens": bench.write("trial", rows[: 2 * bench.batch]), "rate": rate}
    sizes = [size for size in (1, 2, 4, 16) if size < bench.batch]
    choices = {"precision": PRECISIONS, **choices, "micro_batch": sizes, "checkpointing": [False, True]}
    if bench.quick:
        choices |= {name: choices[name][:1] for name in ("precision", "checkpointing")}
    best = sweep(lambda settings: bench.peer(stage, trial | settings).seconds, choices)
    full = {"tokens": bench.write("tokens", rows), "rate": rate}
    equal = best | {"micro_batch": bench.batch, "packing": False, "checkpointing": False}
    rated: set[str] = set()

    def rate_once(name: str, measurement: Measurement, folder: Path) -> Measurement:
        """Training is seeded, so repeats would give the same model."""
        first = name not in rated
        rated.add(name)
        return replace(measurement, quality=quality(folder)) if first else measurement

    ours = partial(run_stage, stage, bench.supervised(stage, bench.train, rate), bench.work / "ours")
    return {
        "trueup": lambda: rate_once("ours", replace(ours(), flops=flops), bench.work / "ours" / stage),
        f"TRL, equal micro-batch ({describe(equal)})": lambda: bench.peer(stage, full | equal),
        f"TRL, best ({describe(best)})": lambda: rate_once(
            "peer", bench.peer(stage, full | best), bench.work / "peer"
        ),
    }


def sft(bench: Bench) -> Sides:
    def encoded(examples: list[Example]) -> list[Text]:
        chats = [Example(e.prompt, e.answers[:1]) for e in examples]
        return texts_of(encode_chats(chats, bench.codec, 10**6, Counter()))

    def quality(folder: Path) -> dict[str, float]:
        return {"loss": mean_nats(folder, encoded(bench.held_out))}

    texts = encoded(bench.train)
    rows = [{"input_ids": t.ids.tolist(), "labels": np.where(t.mask, t.ids, -100).tolist()} for t in texts]
    forward = bench.flops.blocks * distinct_tokens(t.ids for t in texts)
    forward += bench.flops.head * sum(text.terms for text in texts)
    return lora_sides(bench, "sft", 5e-4, rows, {"packing": [False, True]}, quality, 2 * forward)


def pair_flops(bench: Bench) -> int:
    chats = (chat.ids for example in bench.train for chat in bench.codec.encode(example, 10**6))
    return bench.flops.blocks * distinct_tokens(chats)


def reward(bench: Bench) -> Sides:
    def quality(folder: Path) -> dict[str, float]:
        conversations = [with_answer(e.prompt, answer) for e in bench.held_out for answer in e.answers]
        chosen, rejected = (
            torch.tensor(load_scoring_model(str(folder), DEVICE, "auto")(conversations)).view(-1, 2).T
        )
        loss = torch.nn.functional.softplus(rejected - chosen).mean()
        return {"loss": float(loss), "accuracy": float((chosen > rejected).float().mean())}

    encoded = (bench.codec.encode(example, 10**6) for example in bench.train)
    rows = [
        {"chosen_ids": chosen.ids.tolist(), "rejected_ids": rejected.ids.tolist()}
        for chosen, rejected in encoded
    ]
    return lora_sides(bench, "reward", 2.5e-4, rows, {}, quality, 2 * pair_flops(bench))


def ppo(bench: Bench, samples: int = 1) -> Sides:
    batch = 2 * bench.batch
    examples = bench.examples[: batch // samples]

    def peer(settings: Settings, episodes: int = batch) -> Measurement:
        job = {"tokens": bench.write_prompts(examples[: episodes // samples]), "reward": bench.reward_model}
        job |= {"samples": samples, "episodes": episodes, "batch": episodes}
        return bench.peer("ppo", job | {"new_tokens": NEW_TOKENS, "rate": 1e-4} | settings)

    def ours() -> Measurement:
        keys = {"data": bench.write_pairs(examples), "reward": bench.reward_model}
        keys |= {"steps": 1, "epochs": 1, "batch_size": batch, "samples_per_prompt": samples}
        keys |= {"max_new_tokens": NEW_TOKENS, "learning_rate": 1e-4, "guard": False}  # the peer has none
        settings = {f"ppo.{key}": value for key, value in keys.items()} | {
            "model": bench.model,
            "held_out": 0,
        }
        measurement = run_stage("ppo", settings, bench.work / "ours")
        sampled = batch * json.loads((bench.work / "ours/ppo/metrics.jsonl").read_bytes())["length"]
        read = distinct_tokens(bench.codec.encode_prompt(example.prompt) for example in examples) + sampled
        # Sampler, reference, reward model, and training at twice the cost. The reward model has no logits.
        return replace(measurement, flops=5 * read * bench.flops.blocks + 4 * sampled * bench.flops.head)

    if "ppo" not in bench.swept:
        sizes = [size for size in (4, 1, 8) if size <= bench.batch]
        choices = {"precision": PRECISIONS, "micro_batch": sizes, "checkpointing": [False, True]}
        bench.swept["ppo"] = sweep(lambda settings: peer(settings, bench.batch).seconds, choices)
    best = bench.swept["ppo"]
    sides = {"trueup": ours, f"TRL 1.12.0, best ({describe(best)})": partial(peer, best)}
    if samples == 1:
        equal = best | {"micro_batch": batch, "checkpointing": False}
        sides[f"TRL 1.12.0, equal micro-batch ({describe(equal)})"] = partial(peer, equal)
    return sides


def pretrain(bench: Bench) -> Sides:
    """The peer trains for two epochs. trueup gets the fewest tenths of an epoch that do as well."""

    def ours(epochs: float) -> Measurement:
        settings = {"pretrain.data": bench.text, "pretrain.epochs": epochs}
        measurement = run_stage("pretrain", settings, bench.work / "ours")
        manifest = read_manifest(bench.work / "ours" / "pretrain")
        forward, tokens = flops_of(bench.work / "ours" / "pretrain"), manifest["data"]["training tokens"]
        quality = {"bits per byte": manifest["metrics"]["bits_per_byte"]}
        return replace(
            measurement, quality=quality, flops=3 * epochs * tokens * (forward.blocks + forward.head)
        )

    ours(0.01)
    start = (bench.work / "ours" / "pretrain").rename(bench.work / "architecture")
    tokenizer, corpus = load_tokenizer(start), Corpus.open(bench.text, 0.1)
    train, held_out = corpus_windows(corpus, tokenizer, 256)
    per_byte = held_out.targets / corpus.held_out_bytes
    job = {"model": start, "tokens": bench.write("tokens", ({"input_ids": ids.tolist()} for ids in train))}
    job |= {"length": 256, "seed": 0, "batch": 8, "micro_batch": 8}
    qualities = []

    def peer(settings: Settings) -> Measurement:
        measurement = bench.peer("pretrain", job | {"epochs": 2} | settings)
        qualities.append(mean_nats(bench.work / "peer", [Text(ids) for ids in held_out]) * per_byte / log(2))
        return replace(measurement, quality={"bits per byte": qualities[-1]})

    short = job | {"epochs": 0.1, "rate": 1e-3}
    best = sweep(
        lambda settings: bench.peer("pretrain", short | settings).seconds, {"precision": PRECISIONS[1:]}
    )
    best |= sweep(
        lambda settings: peer(best | settings).quality["bits per byte"], {"rate": [1.5e-3, 7.5e-4, 3e-3]}
    )
    epochs = next(
        tenths / 10 for tenths in range(7, 40) if ours(tenths / 10).quality["bits per byte"] <= min(qualities)
    )
    return {
        f"trueup, {epochs} epochs": partial(ours, epochs),
        f"Trainer, 2 epochs ({describe(best)})": partial(peer, best),
    }


def sample(bench: Bench, rows: int) -> Sides:
    """Short prompts, so that the job is sampling and not reading."""
    examples = [example for example in bench.examples if len(example.prompt) == 1][:rows]
    job = {"model": bench.model, "tokens": bench.write_prompts(examples), "new_tokens": NEW_TOKENS}
    best = sweep(lambda settings: bench.peer("sample", job | settings).seconds, GENERATE)
    read = distinct_tokens(bench.codec.encode_prompt(example.prompt) for example in examples)
    flops = read * bench.flops.blocks + rows * NEW_TOKENS * (bench.flops.blocks + bench.flops.head)
    return {
        "trueup": lambda: replace(run_script("sampling.py", "sample", job), flops=flops),
        f"generate ({describe(best)})": partial(bench.peer, "sample", job | best),
    }


def score(bench: Bench) -> Sides:
    job = {"model": bench.reward_model, "data": bench.write_pairs(bench.train)}
    choices = {"precision": ["bf16 weights", "fp32"], "micro_batch": [4, 1, 16]}
    best = sweep(lambda settings: bench.peer("score", job | settings).seconds, choices)

    def ours() -> Measurement:
        _, measurement = run_json("score", job["model"], "--data", job["data"])
        return replace(measurement, flops=pair_flops(bench))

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
