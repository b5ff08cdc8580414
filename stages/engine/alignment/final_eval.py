"""The final evaluation, or verdict: the SFT model and the aligned model answer the same test prompts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from trueup.configs.stage_specs import SPECS
from trueup.data.prompts import Prompt
from trueup.stages.engine.alignment.answers import Answer, describe, score_answers
from trueup.stages.engine.alignment.context import AlignmentContext
from trueup.stages.engine.statistics import best_of_n_kl, ci_half_width, mean, pick_best_of_n, win_rate

SAMPLES_KEPT = 8


class FinalEvaluation:
    """Compares the aligned policy with three baselines: SFT, greedy SFT, and best-of-n SFT."""

    def __init__(self, context: AlignmentContext, prompts: Sequence[Prompt]) -> None:
        # Without a reward, there is nothing to pick the best of n by.
        self.best_of = context.job.config.best_of if "reward" in context.scorers else 1
        self._context = context
        self._prompts = list(prompts)
        self._baselines: dict[str, list[Answer]] = {}

    def record_baselines(self) -> None:
        """Sample the baselines' answers. Call this before training, while the policy is the SFT model."""
        if not self._prompts:
            return
        # The key names the prompts, because an earlier release's checkpoint may hold answers to other ones.
        digest = xxhash.xxh64_hexdigest(ascii([prompt.original for prompt in self._prompts]).encode())
        self._baselines = self._context.job.checkpoints.once(f"baselines {digest}", self._sample_baselines)

    def evaluate(self) -> dict[str, Any]:
        """Sample from the policy as it is now. Returns the metrics for the stage's manifest."""
        if not self._prompts:
            return {"test_prompts": 0, "kl": None, "samples": []}
        stage = self._context.job.stage
        aligned, kl = self._context.sample_with_kl(self._prompts, f"{SPECS[stage].title} answers")
        sft = self._baselines["sft"]
        rivals = {stage: aligned} | {name: self._baselines[name] for name in self._baselines if name != "sft"}

        metrics: dict[str, Any] = {"test_prompts": len(self._prompts), "kl": mean(kl)}
        if "best_of_n" in rivals:
            metrics["best_of"] = self.best_of
            metrics["best_of_n_kl"] = best_of_n_kl(self.best_of)
        for role in self._context.scorers:
            metrics |= self._compare_scores(role, sft, rivals)
        for model, answers in ({"sft": sft} | rivals).items():
            metrics |= {f"{model}_{name}": value for name, value in describe(answers).items()}
        # The samples are the first prompts of a random order, and not the ones that look best.
        metrics["samples"] = [
            {"prompt": prompt.turns[-1]["content"], "sft": before["text"], stage: after["text"]}
            for prompt, before, after in zip(self._prompts[:SAMPLES_KEPT], sft, aligned, strict=False)
        ]
        return metrics

    def _compare_scores(
        self, role: str, sft: list[Answer], rivals: dict[str, list[Answer]]
    ) -> dict[str, Any]:
        """Mean scores and win rates against the SFT model, by the scorer of that role."""
        stage = self._context.job.stage
        score_pairs = self._context.score_against_baseline(role, self._prompts, sft, *rivals.values())
        scores = dict(zip(rivals, score_pairs, strict=True))
        gains = {model: rival_scores - sft_scores for model, (sft_scores, rival_scores) in scores.items()}

        metrics: dict[str, Any] = {f"sft_{role}": mean(scores[stage][0])}
        metrics |= {f"{model}_{role}": mean(rival_scores) for model, (_, rival_scores) in scores.items()}
        metrics[f"{role}_gain_margin"] = ci_half_width([[gain] for gain in gains[stage]])

        extra_characters = _characters(rivals[stage]) - _characters(sft)
        win_rates = {
            role: win_rate(gains[stage]),
            f"{role}_equal_length": win_rate(gains[stage], extra_characters),
        }
        if "best_of_n" in gains:
            win_rates[f"best_of_n_{role}"] = win_rate(gains["best_of_n"])
        for name, (rate, interval) in win_rates.items():
            metrics |= {f"{name}_win_rate": rate, f"{name}_win_interval": interval}
        return metrics

    def _sample_baselines(self) -> dict[str, list[Answer]]:
        context = self._context
        prompts = self._prompts
        sampled = context.sample(prompts * self.best_of, "SFT answers")
        draws = [sampled[start : start + len(prompts)] for start in range(0, len(sampled), len(prompts))]
        # The first draw has the random numbers of the aligned model's answers, which steadies the gain.
        baselines = {"sft": draws[0]}
        baselines["sft_greedy"] = context.sample(prompts, "greedy SFT answers", greedy=True)
        if self.best_of > 1:
            scores = score_answers(context.job, context.scorers["reward"], prompts, *draws)
            baselines["best_of_n"] = pick_best_of_n(draws, scores)
        return baselines


def _characters(answers: Sequence[Answer]) -> np.ndarray:
    return np.array([len(answer["text"]) for answer in answers])
