"""Did the model get better? The SFT and the aligned model answer the same held-out prompts."""

import math
from typing import Any

import numpy as np
import xxhash

from trueup.stages.engine.alignment.answers import Answer, describe, score_answers
from trueup.stages.engine.alignment.context import AlignmentContext
from trueup.stages.engine.statistics import ci_half_width, mean, win_rate

SAMPLES_KEPT = 8
BEST_OF = 4


class Verdict:
    """Made before training, when the policy can still give the SFT model's answers."""

    def __init__(self, setting: AlignmentContext) -> None:
        self._setting, job = setting, setting.job
        self._prompts = setting.prompts("test", job.config.test_prompts)
        setting.counts["test prompts"] = len(self._prompts)
        self._best_of = (job.config.best_of or BEST_OF) if "reward" in setting.scorers else 1
        setting.derived["best_of"] = self._best_of
        # Named by the prompts, because a checkpoint of an earlier release may have answers to other ones.
        digest = xxhash.xxh64_hexdigest(ascii([prompt.original for prompt in self._prompts]).encode())
        self._answers = job.checkpoints.once(f"baselines {digest}", self._baselines) if self._prompts else {}

    def measure(self) -> dict[str, Any]:
        setting, prompts, stage = self._setting, self._prompts, self._setting.job.stage
        if not prompts:
            return {"test_prompts": 0, "kl": None, "samples": []}
        own, kl = setting.answer_with_kl(prompts, f"{stage.upper()} answers")
        sft, others = self._answers["sft"], {stage: own} | self._answers
        del others["sft"]
        metrics: dict[str, Any] = {"test_prompts": len(prompts), "kl": mean(kl)}
        if "best_of_n" in others:  # an upper bound (Beirami et al., 2024)
            metrics["best_of"] = self._best_of
            metrics["best_of_n_kl"] = math.log(self._best_of) - 1 + 1 / self._best_of
        # The first prompts of a random order, not the ones that look best.
        samples = [
            {"prompt": prompt.turns[-1]["content"], "sft": before["text"], stage: after["text"]}
            for prompt, before, after in zip(prompts[:SAMPLES_KEPT], sft, own, strict=False)
        ]
        for role in setting.scorers:
            scores = dict(zip(others, setting.contest(role, prompts, sft, *others.values()), strict=True))
            before, after = scores[stage]
            metrics[f"sft_{role}"] = mean(before)
            metrics |= {f"{model}_{role}": mean(pair[1]) for model, pair in scores.items()}
            metrics[f"{role}_gain_margin"] = ci_half_width([[gain] for gain in after - before])
            longer = np.array([len(a["text"]) - len(b["text"]) for a, b in zip(own, sft, strict=True)])
            contests = {
                role: win_rate(after - before),
                f"{role}_equal_length": win_rate(after - before, longer),
            }
            if "best_of_n" in scores:
                contests[f"best_of_n_{role}"] = win_rate(scores["best_of_n"][1] - scores["best_of_n"][0])
            for name, (rate, interval) in contests.items():
                metrics |= {f"{name}_win_rate": rate, f"{name}_win_interval": interval}
        for model, answers in ({"sft": sft} | others).items():
            metrics |= {f"{model}_{name}": value for name, value in describe(answers).items()}
        return metrics | {"samples": samples}

    def _baselines(self) -> dict[str, list[Answer]]:
        setting, prompts, count = self._setting, self._prompts, len(self._prompts)
        # The first round shares its random numbers with the aligned model's answers, which steadies the gain.
        drawn = setting.answer(prompts * self._best_of, "SFT answers")
        rounds = [drawn[start : start + count] for start in range(0, len(drawn), count)]
        answers = {"sft": rounds[0], "sft_greedy": setting.answer(prompts, "greedy SFT answers", 0.0)}
        if self._best_of > 1:
            best = score_answers(setting.job, setting.scorers["reward"], prompts, *rounds).argmax(0)
            answers["best_of_n"] = [rounds[number][index] for index, number in enumerate(best)]
        return answers
