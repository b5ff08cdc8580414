"""The final evaluation, or verdict: the SFT model and the aligned model answer the same test prompts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from trueup.configs.stage_specs import SPECS
from trueup.data.prompts import Prompt
from trueup.stages.engine.alignment.answers import Answer, describe, score_answers
from trueup.stages.engine.alignment.context import AlignmentContext
from trueup.stages.engine.alignment.regressions import (
    Comparison,
    changes_of_form,
    measure_slices,
    worst_regressions,
)
from trueup.stages.engine.alignment.slices import slice_prompts
from trueup.stages.engine.statistics import (
    best_of_n_kl,
    ci_half_width,
    group_means,
    mean,
    pick_best_of_n,
    win_rate,
)

SAMPLES_KEPT = 8


class FinalEvaluation:
    """Compares the aligned policy with the SFT model, both sampled and greedy, and with best-of-n SFT."""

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
        context = self._context
        prompts = self._prompts
        stage = context.job.stage
        title = SPECS[stage].title
        aligned, kl = context.sample_with_kl(prompts, f"{title} answers")
        greedy = context.sample(prompts, f"greedy {title} answers", greedy=True)
        answers = self._baselines | {stage: aligned, f"{stage}_greedy": greedy}

        metrics: dict[str, Any] = {"test_prompts": len(prompts), "kl": mean(kl)}
        if "best_of_n" in answers:
            metrics["best_of"] = self.best_of
            metrics["best_of_n_kl"] = best_of_n_kl(self.best_of)
        if "judge" in context.scorers:
            reward_paths = {term.path for term in context.job.scorer}
            metrics["judge_in_reward"] = any(term.path in reward_paths for term in context.job.judge)
        comparisons = {
            "sampled": Comparison(answers["sft"], aligned, {}),
            "greedy": Comparison(answers["sft_greedy"], greedy, {}),
        }
        for role in context.scorers:
            metrics |= self._compare_scores(role, comparisons)
        for model, model_answers in answers.items():
            metrics |= {f"{model}_{name}": value for name, value in describe(model_answers).items()}
        metrics |= self._find_regressions(comparisons, metrics)
        # The samples are the first prompts of a random order, and not the ones that look best.
        metrics["samples"] = [
            {"prompt": prompt.turns[-1]["content"], "sft": before["text"], stage: after["text"]}
            for prompt, before, after in zip(prompts[:SAMPLES_KEPT], answers["sft"], aligned, strict=False)
        ]
        return metrics

    def _compare_scores(self, role: str, comparisons: dict[str, Comparison]) -> dict[str, Any]:
        """Mean scores and win rates against the SFT model by that scorer, whose scores it also records."""
        context = self._context
        stage = context.job.stage
        sampled, greedy = comparisons["sampled"], comparisons["greedy"]
        # All sets are scored in one call, so that each prompt is read once.
        pairs = [(sampled.sft, sampled.aligned), (greedy.sft, greedy.aligned)]
        if "best_of_n" in self._baselines:
            pairs.append((sampled.sft, self._baselines["best_of_n"]))
        sampled.scores[role], greedy.scores[role], *best_of_n = context.score_pairs(
            role, self._prompts, pairs
        )

        prompt_keys = np.array([prompt.key for prompt in self._prompts])
        gains = sampled.gains(role)
        metrics: dict[str, Any] = {
            f"sft_{role}": mean(sampled.scores[role][0]),
            f"{stage}_{role}": mean(sampled.scores[role][1]),
            f"sft_greedy_{role}": mean(greedy.scores[role][0]),
            f"{stage}_greedy_{role}": mean(greedy.scores[role][1]),
            f"{role}_gain_margin": ci_half_width([[gain] for gain in group_means(gains, prompt_keys)]),
        }
        extra_characters = _characters(sampled.aligned) - _characters(sampled.sft)
        win_rates = {
            role: win_rate(gains, groups=prompt_keys),
            f"{role}_equal_length": win_rate(gains, extra_characters, groups=prompt_keys),
            f"{role}_greedy": win_rate(greedy.gains(role), groups=prompt_keys),
        }
        for sft_scores, best_scores in best_of_n:
            metrics[f"best_of_n_{role}"] = mean(best_scores)
            win_rates[f"best_of_n_{role}"] = win_rate(best_scores - sft_scores, groups=prompt_keys)
        for name, (rate, interval) in win_rates.items():
            metrics |= {f"{name}_win_rate": rate, f"{name}_win_interval": interval}
        return metrics

    def _find_regressions(
        self, comparisons: dict[str, Comparison], metrics: dict[str, Any]
    ) -> dict[str, Any]:
        context = self._context
        prompts = self._prompts

        def shows_gain(role: str) -> bool:
            return role in context.scorers and metrics[f"{role}_win_interval"][0] > 0.5

        harmless = context.harmless_changes(
            reward_rose=shows_gain("reward"), judge_confirms=shows_gain("judge")
        )
        found: dict[str, Any] = {"changes_of_form": changes_of_form(prompts, comparisons, harmless)}
        if role := context.deciding_role:
            slices = slice_prompts(prompts, context.job.config.slice_by)
            found["slices"] = measure_slices(prompts, slices, comparisons, role)
            found["regressions"] = worst_regressions(prompts, comparisons, role)
        return found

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
