"""`finetune`, `translate` and translating beside transformers, from the same weights and tokens."""

import json
import random
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench import GENERATE, PRECISIONS, Bench, Sides, describe
from measure import Measurement, Settings, evaluate, run_json, run_stage, sweep

from trueup.configs.recipe import sources_in
from trueup.data.formats.labelled import LabelledText, read_labelled_texts
from trueup.data.formats.task_encoding import encode_task_inputs, task_of
from trueup.data.io.records import ReadStats
from trueup.data.tokenizer import load_tokenizer
from trueup.pipeline.inference.few_shot import SHOTS, few_shot_template
from trueup.stages.engine.metrics.text import translation_scores
from trueup.stages.translate import encode

HELD_OUT = 500
PEER_EPOCHS = 3


def finetune(bench: Bench, lm_weight: float) -> Sides:
    """One epoch of classification with adapters, in batches of 32."""
    cases = read_labelled_texts(sources_in(bench.labelled, "finetune"), ReadStats(), labelled=True)
    random.Random(0).shuffle(cases)  # a file may be sorted by class
    train, held_out = cases[: bench.records], cases[bench.records :][:HELD_OUT]
    data, test = (
        _write(bench, name, part, "text", "label") for name, part in (("train", train), ("test", held_out))
    )
    keys = {"data": data, "epochs": 1, "lora": True, "learning_rate": 6e-4, "lm_weight": lm_weight}
    settings = {"model": bench.given_model, "held_out": 0} | {
        f"finetune.{key}": value for key, value in keys.items()
    }
    start, task = _untrained(bench, "finetune", settings), task_of(train, None)
    encoded = zip(encode_task_inputs(task, train, load_tokenizer(start)), train, strict=True)
    rows = [{"input_ids": ids.tolist(), "labels": task.target(case)} for (ids,), case in encoded]
    job = {"model": start, "batch": 32, "rate": 6e-4, "lm_weight": lm_weight}

    def scored(measurement: Measurement, folder: Path) -> Measurement:
        return replace(measurement, quality={"accuracy": evaluate(folder, "labels", test)["accuracy"]})

    short = job | {"tokens": bench.write("short", rows[: max(len(rows) // 4, 32)])}
    choices = {"micro_batch": [8, 32, 2], "precision": PRECISIONS, "sorted": [True, False]}
    best = sweep(lambda trial: bench.peer("finetune", short | trial).seconds, choices)
    job |= best | {"tokens": bench.write("tokens", rows)}
    return {
        "trueup": lambda: scored(run_stage("finetune", settings, bench.work / "ours"), bench.work / "ours"),
        f"Trainer ({describe(best)})": lambda: scored(bench.peer("finetune", job), bench.work / "peer"),
    }


def translate(bench: Bench) -> Sides:
    """The peer trains for three epochs. trueup gets the fewest halves of an epoch that reach its BLEU."""
    cases = _parallel(bench)
    train, held_out = cases[HELD_OUT:], cases[:HELD_OUT]
    data, test = (
        _write(bench, name, part, "source", "target") for name, part in (("train", train), ("test", held_out))
    )
    settings = {"translate.data": data, "held_out": 0}
    start = _untrained(bench, "translate", settings)
    rows = (
        {"input_ids": s.source.tolist(), "labels": s.target.tolist()}
        for s in encode(train, load_tokenizer(start), 256)
    )
    job = {"model": start, "tokens": bench.write("tokens", rows), "batch": 128, "micro_batch": 128}
    scores = []

    def scored(measurement: Measurement, folder: Path) -> Measurement:
        return replace(measurement, quality={"BLEU": evaluate(folder, "translation", test)["bleu"]})

    def ours(epochs: float) -> Measurement:
        out = bench.work / "ours"
        return scored(run_stage("translate", settings | {"translate.epochs": epochs}, out), out)

    def peer(trial: Settings) -> Measurement:
        measurement = scored(
            bench.peer("translate", job | {"epochs": PEER_EPOCHS} | trial), bench.work / "peer"
        )
        scores.append(measurement.quality["BLEU"])
        return measurement

    choices = {"precision": PRECISIONS[1:], "attention": ["eager", "sdpa"], "sorted": [True, False]}
    best = sweep(
        lambda trial: bench.peer("translate", job | {"epochs": 0.1, "rate": 1e-3} | trial).seconds, choices
    )
    best |= sweep(lambda trial: -peer(best | trial).quality["BLEU"], {"rate": [1e-3, 2e-3, 5e-4]})
    epochs = next(halves / 2 for halves in range(2, 20) if ours(halves / 2).quality["BLEU"] >= max(scores))
    return {
        f"trueup, {epochs} epochs": partial(ours, epochs),
        f"Seq2SeqTrainer, {PEER_EPOCHS} epochs ({describe(best)})": partial(peer, best),
    }


def beams(bench: Bench, sentences: int) -> Sides:
    """Beam search with one trained model, from text to text."""
    cases = _parallel(bench)[:sentences]
    job = {"model": bench.translator, "texts": bench.write("texts", (case.texts[0] for case in cases))}
    sizes = {"micro_batch": [128, 64, 256]} if sentences > 1 else {"micro_batch": [1]}
    return _writing(bench, "beams", job, sizes | {"attention": ["eager", "sdpa"]} | GENERATE, cases)


def prompted(bench: Bench) -> Sides:
    """Greedy translation after eight examples, up to the end of the line."""
    cases = _parallel(bench)
    examples, cases = cases[-SHOTS:], cases[: bench.records]
    template = few_shot_template("translation", examples)
    texts = bench.write("texts", (template.prompt(case.texts[0]) for case in cases))
    job, choices = {"model": bench.given_model, "texts": texts}, GENERATE | {"micro_batch": [4, 1, 16]}
    shown = _write(bench, "examples", examples, "source", "target")
    return _writing(bench, "prompted", job, choices, cases, "--examples", shown)


def _writing(
    bench: Bench, name: str, job: Settings, choices: Settings, cases: list[LabelledText], *options: object
) -> Sides:
    test = _write(bench, "test", cases, "source", "target")
    best = sweep(lambda trial: bench.peer(name, job | trial).seconds, choices)

    def ours() -> Measurement:
        result, measurement = run_json(
            "eval", job["model"], "--task", "translation", "--data", test, *options
        )
        return replace(measurement, quality={"chrF": result["chrf"]})

    def peer() -> Measurement:
        measurement = bench.peer(name, job | best)
        written = json.loads((bench.work / "peer.json").read_bytes())
        scores = translation_scores(written, [case.label for case in cases])
        return replace(measurement, quality={"chrF": scores["chrf"]})

    return {"trueup": ours, f"generate ({describe(best)})": peer}


def _parallel(bench: Bench) -> list[LabelledText]:
    return read_labelled_texts(sources_in(bench.parallel, "translate"), ReadStats(), labelled=False)


def _write(bench: Bench, name: str, cases: list[LabelledText], text: str, label: str) -> Path:
    return bench.write(name, ({text: case.texts[0], label: case.label} for case in cases))


def _untrained(bench: Bench, stage: str, settings: Settings) -> Path:
    """What the stage starts from, by a step that changes nothing."""
    run_stage(stage, settings | {f"{stage}.steps": 1, f"{stage}.learning_rate": 1e-12}, bench.work / "start")
    return bench.work / "start" / stage
