"""The tables of docs/road.md: the architectures beside Markov chains, and GPT-1's ablations."""

import argparse
import json
import tempfile
from pathlib import Path

from measure import evaluate, run_stage
from run import spread

ARCHITECTURES = ("sinusoidal", "gpt1", "gpt2", "modern")
ABLATIONS = {
    "whole": {},
    "no auxiliary loss": {"finetune.lm_weight": 0},
    "no pretraining": {"finetune.pretrained": "false"},
}


def architectures(options: argparse.Namespace, out: Path) -> None:
    """Each gets the same tokenizer, the same windows in the same order, and the same optimizers."""
    print("| Model | Parameters | Perplexity | Bits per byte |\n|---|---|---|---|")
    for name in ARCHITECTURES:
        settings = {
            "pretrain.data": options.train,
            "pretrain.architecture": name,
            "pretrain.epochs": options.epochs,
            "held_out": 0,  # so that the chains learn from the same text
        }
        results = []
        for seed in range(options.seeds):
            run_stage("pretrain", settings | {"seed": seed}, out)
            results.append(evaluate(out, "perplexity", options.test, "--train", options.train))
        for order in (1, 2) if name == ARCHITECTURES[0] else ():
            perplexity, bits = (
                results[0][f"markov_{order}_{key}"] for key in ("perplexity", "bits_per_byte")
            )
            print(f"| Markov, order {order} | | {perplexity:.1f} | {bits:.3f} |")
        size = json.loads((out / "pretrain" / "manifest.json").read_bytes())["parameters"]
        perplexity, bits = ([own[key] for own in results] for key in ("perplexity", "bits_per_byte"))
        print(
            f"| {name} | {size:,} | {spread(perplexity, 1)} | {spread(bits, 3)} |",
            flush=True,
        )


def ablations(options: argparse.Namespace, out: Path) -> None:
    """All weights are trained, as in the paper: adapters would be no use on random ones."""
    print("| Fine-tuning | Accuracy, % |\n|---|---|")
    for name, changes in ABLATIONS.items():
        settings = {"model": options.model, "finetune.data": options.train, "finetune.lora": "false"}
        settings |= changes | {"finetune.epochs": options.epochs}
        accuracies = []
        for seed in range(options.seeds):
            run_stage("finetune", settings | {"seed": seed}, out)
            accuracies.append(100 * evaluate(out, "labels", options.test)["accuracy"])
        print(f"| {name} | {spread(accuracies, 1)} |", flush=True)


if __name__ == "__main__":
    tables = {function.__name__: function for function in (architectures, ablations)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="for the ablations")
    parser.add_argument("--epochs", type=float, default=3)
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        tables[arguments.table](arguments, Path(work) / "run")
