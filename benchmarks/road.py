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


def architectures(options: argparse.Namespace, run: Path) -> None:
    """Pretrain each architecture with the same tokenizer, the same batches and the same optimizers."""
    print("| Model | Parameters | Perplexity | Bits per byte |\n|---|---|---|---|")
    for architecture in ARCHITECTURES:
        settings = {
            "pretrain.data": options.train,
            "pretrain.architecture": architecture,
            "pretrain.epochs": options.epochs,
            "held_out": 0,  # The Markov chains learn from all of the text, so the models must too.
        }
        results = []
        for seed in range(options.seeds):
            run_stage("pretrain", settings | {"seed": seed}, run)
            results.append(evaluate(run, "perplexity", options.test, "--train", options.train))
        if architecture == ARCHITECTURES[0]:  # Every evaluation reports the same Markov chains.
            print_markov_rows(results[0])
        parameters = json.loads((run / "pretrain" / "manifest.json").read_bytes())["parameters"]
        perplexity = spread([result["perplexity"] for result in results], 1)
        bits_per_byte = spread([result["bits_per_byte"] for result in results], 3)
        print(f"| {architecture} | {parameters:,} | {perplexity} | {bits_per_byte} |", flush=True)


def print_markov_rows(result: dict[str, float]) -> None:
    for order in (1, 2):
        perplexity = result[f"markov_{order}_perplexity"]
        bits_per_byte = result[f"markov_{order}_bits_per_byte"]
        print(f"| Markov, order {order} | | {perplexity:.1f} | {bits_per_byte:.3f} |")


def ablations(options: argparse.Namespace, run: Path) -> None:
    """Fine-tune with and without the auxiliary language-model loss and the pretrained weights."""
    print("| Fine-tuning | Accuracy, % |\n|---|---|")
    settings = {
        "model": options.model,
        "finetune.data": options.train,
        "finetune.epochs": options.epochs,
        # All weights are trained, as in the paper. Adapters would be of no use on random weights.
        "finetune.lora": "false",
    }
    for name, changes in ABLATIONS.items():
        accuracies = []
        for seed in range(options.seeds):
            run_stage("finetune", settings | changes | {"seed": seed}, run)
            accuracies.append(100 * evaluate(run, "labels", options.test)["accuracy"])
        print(f"| {name} | {spread(accuracies, 1)} |", flush=True)


def main() -> None:
    tables = {"architectures": architectures, "ablations": ablations}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables, help="the table to print")
    parser.add_argument("train", type=Path, help="text to pretrain on, or labelled texts for the ablations")
    parser.add_argument("test", type=Path, help="data of the same kind to measure on")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="the model that the ablations tune")
    parser.add_argument("--epochs", type=float, default=3, help="passes over the training data")
    parser.add_argument("--seeds", type=int, default=1, help="how many runs each row summarises")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        tables[options.table](options, Path(scratch) / "run")


if __name__ == "__main__":
    main()
