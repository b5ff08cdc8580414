"""The demo's result by language and kind of question, with the greedy answers that people will see.

It reads finished runs of the demo, such as one for each seed, and trains nothing.
"""

import argparse
import re
import statistics
from pathlib import Path

from rating import held_out_prompts, sample, score_each

from trueup.data.demo.animals import questions
from trueup.data.sentences import repeats_sentence


def print_rows(run: Path, split: str) -> None:
    prompts = held_out_prompts(run / "sft", run / "demo" / "prompts.jsonl", split)
    judge = f"{run / 'demo' / 'world.py'}:judge"
    answers = {
        "sampled SFT": sample(run / "sft", prompts, temperature=1.0),
        "greedy SFT": sample(run / "sft", prompts, temperature=0.0),
        "greedy PPO": sample(run / "ppo", prompts, temperature=0.0),
    }
    scores = [score_each(judge, prompts, model_answers) for model_answers in answers.values()]

    topic_counts = {text: len(topics) for text, _, _, topics in questions()}
    slices: dict[tuple[str, str], list[int]] = {}
    for index, prompt in enumerate(prompts):
        text = prompt.turns[-1]["content"]
        language = "Korean" if re.search("[가-힣]", text) else "English"
        slices.setdefault((language, "single" if topic_counts[text] == 1 else "double"), []).append(index)
    for (language, kind), indices in sorted(slices.items()):
        means = [f"{statistics.fmean(column[index] for index in indices):.3f}" for column in scores]
        repeats = statistics.fmean(repeats_sentence(answers["greedy PPO"][i]["text"]) for i in indices)
        print(f"| {run.name} | {language}, {kind} | {len(indices)} | {' | '.join(means)} | {repeats:.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", help="finished runs of the demo")
    parser.add_argument(
        "--split", choices=["selection", "test"], default="test", help="the held-out prompts to measure on"
    )
    options = parser.parse_args()
    print("| Run | Questions | Prompts | Sampled SFT | Greedy SFT | Greedy PPO | PPO repeats a sentence |")
    print("|---|---|---|---|---|---|---|")
    for run in options.runs:
        print_rows(run.resolve(), options.split)


if __name__ == "__main__":
    main()
