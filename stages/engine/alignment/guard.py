"""Watching a policy as it trains: stop when it collapses or strays too far, and keep the best one seen.

It looks at selection prompts, so the verdict's test prompts play no part in the choice.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from trueup.stages.engine.alignment.answers import Answer, describe, diversity, traits
from trueup.stages.engine.alignment.context import AlignmentContext
from trueup.stages.engine.runtime.console import say
from trueup.stages.engine.statistics import ci_half_width

KL_BUDGET = 20.0
MIN_PROMPTS, MAX_PROMPTS, MAX_CHECKS = 16, 256, 10
# Against the SFT model's answers to the same prompts, these changes count as a collapse.
MORE_REPETITION, FEWER_ENDINGS, LONGER, SHORTER, LESS_DIVERSE = 0.15, 0.25, 2.0, 0.25, 0.25
STRIKES = 2  # checks in a row that are clearly worse than the best


@dataclass
class Memory:
    checks: list[dict[str, Any]] = field(default_factory=list)
    peak: list[float] = field(default_factory=list)  # the best check's gain over SFT, on each prompt
    strikes: int = 0
    stopped: str | None = None
    kept_step: int = 0
    kept: dict[str, Tensor] = field(default_factory=dict)
    sound_step: int = 0  # the last whose training batch kept to the KL budget
    sound: dict[str, Tensor] = field(default_factory=dict)


class Guard:
    """Made before training. The SFT model is the first candidate, so nothing that looks worse is kept."""

    def __init__(
        self, setting: AlignmentContext, steps: int, answers: int, kl_target: float | None = None
    ) -> None:
        """For `steps` updates on that many answers in all."""
        self._setting, config = setting, setting.job.config
        self._steps, self._target = steps, kl_target or math.inf
        self._budget = config.kl_budget or (None if config.guard is False else KL_BUDGET)
        setting.derived |= {"guard": config.guard is not False, "kl_budget": self._budget}
        self._role = next((role for role in ("judge", "reward") if role in setting.scorers), None)
        count, checks = (0, 1) if config.guard is False else effort(answers)
        # Symptoms show on training prompts too, if none are held out.
        prompts = setting.prompts("selection", count, Counter()) or setting.prompts("train", count, Counter())
        self._prompts = list(itertools.islice(itertools.cycle(prompts), count))
        self._every = -(-steps // checks)
        self._memory = Memory(peak=[0.0] * len(self._prompts))
        if self._prompts:
            self._sft = setting.job.checkpoints.once("guard", lambda: setting.answer(self._prompts, ""))
            self._memory.kept = self._weights()

    def state(self) -> Any:
        return vars(self._memory)

    def restore(self, state: Any) -> None:
        self._memory = Memory(**state)

    def stops_at(self, step: int) -> bool:
        """Check the policy after `step` updates, if that is due."""
        if self._prompts and step - self._last_check >= self._every:
            self._check(step)
        return self._says_stop(step)

    def stops_on(self, step: int, answers: Sequence[Answer], kl: float) -> bool:
        """Look at a training batch, which costs nothing. What it suggests, a check has to confirm."""
        memory = self._memory
        if self._budget and kl > self._budget:
            memory.stopped = self._over_budget(kl)
            if memory.sound_step > self._last_check:  # the policy just before may be the best one
                self._setting.policy.load_weights(memory.sound)
                self._check(memory.sound_step)
        elif self._prompts:
            memory.sound_step, memory.sound = step, self._weights()
            if step - self._last_check > self._every // 4 and self._symptom(answers, paired=False):
                self._check(step)
        return self._says_stop(step)

    def conclude(self, step: int) -> dict[str, Any]:
        """Give the policy the weights to keep, after `step` updates in all. Returns what to report."""
        memory = self._memory
        if not self._prompts:
            return {"stopped": memory.stopped, "kept_step": step, "checks": []}
        if not memory.stopped and step > self._last_check:
            self._check(step)
        self._setting.policy.load_weights(memory.kept)
        return {"stopped": memory.stopped, "kept_step": memory.kept_step, "checks": memory.checks}

    def _check(self, step: int) -> None:
        setting, memory = self._setting, self._memory
        answers, kl = setting.answer_with_kl(self._prompts)
        scores = {
            role: setting.contest(role, self._prompts, self._sft, answers)[0] for role in setting.scorers
        }
        check = {"step": step, "kl": float(kl.mean()), **describe(answers), "sample": answers[0]["text"]}
        check["prompt"] = self._prompts[0].turns[-1]["content"][-2000:]
        for role, (before, after) in scores.items():
            check |= {role: float(after.mean()), f"sft_{role}": float(before.mean())}
        memory.checks.append(check)
        too_far = self._budget and kl.mean() > self._budget
        if cause := self._over_budget(kl.mean()) if too_far else self._symptom(answers, paired=True):
            memory.stopped = memory.stopped or cause
            return

        # Without a judge, half the way to a collapse is too far, unless the run ends there by itself.
        if self._role != "judge" and step < self._steps and self._symptom(answers, paired=True, share=0.5):
            return
        gains = scores[self._role][1] - scores[self._role][0] if self._role else np.zeros(len(answers))
        ahead = gains - memory.peak
        doubt = _margin(ahead)
        # Of models that cannot be told apart the later is kept, or luck would undo training.
        if ahead.mean() >= -doubt / 2 and gains.mean() >= 0:
            memory.kept_step, memory.kept = step, self._weights()
        # Reward that was bought with too much KL is going to be given back.
        if ahead.mean() > 0 and (self._role == "judge" or kl.mean() <= self._target):
            memory.peak = gains.tolist()
        memory.strikes = memory.strikes + 1 if ahead.mean() < -doubt else 0
        if memory.strikes >= STRIKES:
            who = "the judge's score" if self._role == "judge" else "the reward on held-out prompts"
            memory.stopped = memory.stopped or f"{who} fell by {-ahead.mean():.3g} from its best"

    def _symptom(self, answers: Sequence[Answer], *, paired: bool, share: float = 1.0) -> str | None:
        """How the answers have collapsed, if they have. Paired with the SFT model's, chance is ruled out."""
        before, after = traits(self._sft), traits(answers)
        was, now = ({name: own.mean() for name, own in side.items()} for side in (before, after))
        longer = now["length"] / was["length"]
        symptoms = {
            "repetition": (
                now["repetition"] > was["repetition"] + share * MORE_REPETITION,
                "repetition",
                ".0%",
            ),
            "stop_rate": (
                self._setting.policy.codec.is_chat
                and now["stop_rate"] < was["stop_rate"] - share * FEWER_ENDINGS,
                "the share of finished answers",
                ".0%",
            ),
            "length": (not SHORTER**share <= longer <= LONGER**share, "the tokens in an answer", ".0f"),
        }
        for name, (changed, title, form) in symptoms.items():
            if changed and not (paired and abs(now[name] - was[name]) <= _margin(after[name] - before[name])):
                return f"{title} went from {was[name]:{form}} to {now[name]:{form}}"
        if paired and diversity(answers) < LESS_DIVERSE**share * diversity(self._sft):
            return f"diversity went from {diversity(self._sft):.0%} to {diversity(answers):.0%}"
        return None

    def _over_budget(self, kl: float) -> str:
        return f"a KL of {kl:.2f} nats passed {self._setting.job.stage}.kl_budget={self._budget:g}"

    def _says_stop(self, step: int) -> bool:
        if self._memory.stopped:
            say(f"  Stopping at step {step:,}: {self._memory.stopped}.")
        return bool(self._memory.stopped)

    @property
    def _last_check(self) -> int:
        return self._memory.checks[-1]["step"] if self._memory.checks else 0

    def _weights(self) -> dict[str, Tensor]:
        return {
            name: w.detach().to("cpu", copy=True) for name, w in self._setting.policy.trained_weights.items()
        }


def effort(answers: int) -> tuple[int, int]:
    """The prompts in a check and the number of checks: about a quarter of the answers that training takes."""
    prompts = min(max(answers // 16, MIN_PROMPTS), MAX_PROMPTS)
    return prompts, min(max(answers // (4 * prompts), 1), MAX_CHECKS)


def _margin(values: Any) -> float:
    return ci_half_width([[value] for value in values]) or 0.0
