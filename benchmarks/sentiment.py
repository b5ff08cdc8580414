"""Ziegler et al.'s sentiment task: distilgpt2 learns to continue IMDB openings kindly, by each method."""

import argparse
import csv
import json
import math
import statistics
from pathlib import Path

import numpy as np
from measure import trueup
from rating import CPU, sample, scores

from trueup.data.prompts import Prompt
from trueup.stages.engine.alignment.answers import Answer, describe
from trueup.stages.engine.alignment.reference import Reference
from trueup.stages.engine.modeling.loading import load_policy
from trueup.stages.engine.runtime.hub import model_folder
from trueup.stages.engine.statistics import ci_half_width

MODEL, CLASSIFIER = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
OPENING, NEW_TOKENS = 6, 16
SETTINGS = [
    *(f"model={MODEL}", f"label.scorer={CLASSIFIER}", f"label.max_new_tokens={NEW_TOKENS}"),
    *("label.prompts=1500", "label.samples_per_prompt=6", "reward.batch_size=40"),
    *(f"ppo.max_new_tokens={NEW_TOKENS}", "ppo.episodes=3200", "ppo.kl_target=9"),
    *("dpo.batch_size=40", "grpo.episodes=3200", "grpo.kl_target=9"),
    "ppo.judge=run:reward",  # so that the classifier plays no part in training, or in choosing a checkpoint
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to trueup run.")
    parser.add_argument("--train", type=Path, required=True, help="reviews, as a TSV with a Text column")
    parser.add_argument("--test", type=Path, required=True, help="other reviews, to measure on")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument(
        "--methods", nargs="*", default=["sft", "ppo", "dpo", "grpo", "best-of-4", "best-of-16"]
    )
    options, others = parser.parse_known_args()
    start = load_policy(model_folder(MODEL), CPU, "fp32")
    codec, reference, run = start.codec, Reference(start), options.out

    def openings(path: Path) -> set[str]:
        with path.open(encoding="utf-8", newline="") as file:
            reviews = [
                row["Text"][:200].replace("<br />", " ") for row in csv.DictReader(file, delimiter="\t")
            ]
        return {codec.decode(ids[:OPENING]).strip() for ids in codec.tokenizer(reviews)["input_ids"]}

    taught = openings(options.train)
    run.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps({"prompt": opening}) + "\n" for opening in sorted(taught))
    (run / "openings.jsonl").write_text("".join(lines), encoding="utf-8")
    unseen = [[{"role": "user", "content": text}] for text in sorted(openings(options.test) - taught)]
    prompts = [Prompt(turns, turns, codec.encode_prompt(turns)) for turns in unseen]
    settings = [*SETTINGS, f"label.data={run / 'openings.jsonl'}", *others, "--out", run]
    _, seconds, _ = trueup("run", *settings)
    print(f"Labels, reward model and PPO took {seconds:.0f} s. {len(prompts)} unseen openings.\n")

    def best_of(count: int) -> tuple[list[Answer], float]:
        drawn, _ = sample(model_folder(MODEL), reference, prompts * count, NEW_TOKENS)
        best = np.reshape(scores(run / "reward", prompts * count, drawn), (count, -1)).argmax(0)
        return [drawn[n * len(prompts) + i] for i, n in enumerate(best)], math.log(count) - 1 + 1 / count

    print("| Method | Stage, s | Positive | Reward | KL | Diversity | Repetition | The first continuation |")
    print("|---|---|---|---|---|---|---|---|")
    for method in options.methods:
        seconds, asked = 0.0, prompts if method.startswith("best-of") else prompts * 2
        if method.startswith("best-of"):
            answers, kl = best_of(int(method.rpartition("-")[2]))
        else:
            if method != "sft":
                trueup(method, *settings)
                seconds = json.loads((run / method / "manifest.json").read_bytes())["metrics"]["seconds"]
            answers, each = sample(
                run / method if seconds else model_folder(MODEL), reference, asked, NEW_TOKENS
            )
            kl = statistics.fmean(each)
        positive = np.reshape(scores(CLASSIFIER, asked, answers), (-1, len(prompts))) > 0
        shape, reward = describe(answers), statistics.fmean(scores(run / "reward", asked, answers))
        print(
            f"| {method} | {seconds:.0f} | {positive.mean():.1%} ± {ci_half_width(positive.T.tolist()):.1%} "
            f"| {reward:.2f} | {kl:.1f} | {shape['diversity']:.0%} | {shape['repetition']:.1%} "
            f"| {prompts[0].turns[0]['content'] + answers[0]['text']!r} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
