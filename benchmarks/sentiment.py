"""Ziegler et al.'s sentiment task: by each method, distilgpt2 learns to continue IMDB reviews positively."""

import argparse
import csv
import json
import statistics
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from measure import trueup
from rating import CPU, sample_with_kl, score_each

from trueup.data.chat.codec import ChatCodec
from trueup.data.prompts import Prompt
from trueup.stages.engine.alignment.answers import Answer, describe
from trueup.stages.engine.alignment.reference import Reference
from trueup.stages.engine.modeling.loading import load_policy
from trueup.stages.engine.runtime.hub import model_folder
from trueup.stages.engine.statistics import best_of_n_kl, ci_half_width, pick_best_of_n

MODEL = "distilbert/distilgpt2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
OPENING_TOKENS = 6
MAX_NEW_TOKENS = 16
SAMPLES_PER_PROMPT = 2  # This is for the evaluation. Best-of-n gives one answer to each prompt.
METHODS = ["sft", "ppo", "dpo", "grpo", "best-of-4", "best-of-16"]
SETTINGS = [
    f"model={MODEL}",
    f"label.scorer={CLASSIFIER}",
    f"label.max_new_tokens={MAX_NEW_TOKENS}",
    "label.prompts=1500",
    "label.samples_per_prompt=6",
    "reward.batch_size=40",
    f"ppo.max_new_tokens={MAX_NEW_TOKENS}",
    "ppo.episodes=3200",
    "ppo.kl_target=9",
    "dpo.batch_size=40",
    "grpo.episodes=3200",
    "grpo.kl_target=9",
    # The classifier is the true reward, so it must play no part in PPO or in choosing a checkpoint.
    "ppo.judge=run:reward",
]


@dataclass(frozen=True)
class Evaluation:
    """Measures each method's continuations of the test prompts."""

    prompts: list[Prompt]
    reference: Reference
    reward_model: Path

    def sample(self, model: Path) -> tuple[list[Answer], float]:
        """A model's answers to all prompts, several times over, and their mean KL."""
        prompts = self.prompts * SAMPLES_PER_PROMPT
        answers, kl = sample_with_kl(model, self.reference, prompts, MAX_NEW_TOKENS)
        return answers, statistics.fmean(kl)

    def best_of_n(self, n: int) -> list[Answer]:
        """For each prompt, the reward model's favourite among n answers of the starting model."""
        prompts = self.prompts * n
        answers, _ = sample_with_kl(model_folder(MODEL), self.reference, prompts, MAX_NEW_TOKENS)
        rewards = score_each(self.reward_model, prompts, answers)
        count = len(self.prompts)
        samples = [answers[start : start + count] for start in range(0, len(answers), count)]
        return pick_best_of_n(samples, np.reshape(rewards, (n, count)))

    def print_row(self, method: str, seconds: float, answers: list[Answer], kl: float) -> None:
        prompts = self.prompts * (len(answers) // len(self.prompts))
        log_odds = np.reshape(score_each(CLASSIFIER, prompts, answers), (-1, len(self.prompts)))
        positive = log_odds > 0  # (samples, prompts)
        answer_stats = describe(answers)
        cells = [
            method,
            f"{seconds:.0f}",
            f"{positive.mean():.1%} ± {ci_half_width(positive.T.tolist()):.1%}",
            f"{statistics.fmean(score_each(self.reward_model, prompts, answers)):.2f}",
            f"{kl:.1f}",
            f"{answer_stats['diversity']:.0%}",
            f"{answer_stats['repetition']:.1%}",
            repr(prompts[0].turns[0]["content"] + answers[0]["text"]),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def read_openings(path: Path, codec: ChatCodec) -> set[str]:
    """The first few tokens of each review in a TSV file, as text."""
    with path.open(encoding="utf-8", newline="") as file:
        reviews = [row["Text"][:200].replace("<br />", " ") for row in csv.DictReader(file, delimiter="\t")]
    encoded = codec.tokenizer(reviews)["input_ids"]
    return {codec.decode(token_ids[:OPENING_TOKENS]).strip() for token_ids in encoded}


def as_prompt(opening: str, codec: ChatCodec) -> Prompt:
    turns = [{"role": "user", "content": opening}]
    return Prompt(turns, turns, codec.encode_prompt(turns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to trueup run.")
    parser.add_argument("--train", type=Path, required=True, help="reviews, as a TSV with a Text column")
    parser.add_argument("--test", type=Path, required=True, help="other reviews, to measure on")
    parser.add_argument("--out", type=Path, required=True, help="the run folder")
    parser.add_argument("--methods", nargs="*", default=METHODS, help=f"default: {' '.join(METHODS)}")
    options, extra_arguments = parser.parse_known_args()
    run = options.out
    start = load_policy(model_folder(MODEL), CPU, "fp32")

    train_openings = read_openings(options.train, start.codec)
    test_openings = read_openings(options.test, start.codec) - train_openings
    run.mkdir(parents=True, exist_ok=True)
    prompts_file = run / "openings.jsonl"
    lines = [json.dumps({"prompt": opening}) + "\n" for opening in sorted(train_openings)]
    prompts_file.write_text("".join(lines), encoding="utf-8")
    test_prompts = [as_prompt(opening, start.codec) for opening in sorted(test_openings)]
    evaluation = Evaluation(test_prompts, Reference(start), run / "reward")

    arguments = [*SETTINGS, f"label.data={prompts_file}", *extra_arguments, "--out", run]
    _, run_seconds, _ = trueup("run", *arguments)
    print(f"Labels, reward model and PPO took {run_seconds:.0f} s. {len(test_prompts)} unseen openings.\n")

    print("| Method | Stage, s | Positive | Reward | KL | Diversity | Repetition | The first continuation |")
    print("|---|---|---|---|---|---|---|---|")
    for method in options.methods:
        stage_seconds = 0.0
        if method.startswith("best-of-"):
            n = int(method.removeprefix("best-of-"))
            answers = evaluation.best_of_n(n)
            kl = best_of_n_kl(n)
        elif method == "sft":  # The starting model takes the place of an SFT model.
            answers, kl = evaluation.sample(model_folder(MODEL))
        else:
            trueup(method, *arguments)
            stage_seconds = json.loads((run / method / "manifest.json").read_bytes())["metrics"]["seconds"]
            answers, kl = evaluation.sample(run / method)
        evaluation.print_row(method, stage_seconds, answers, kl)


if __name__ == "__main__":
    main()
