"""The guard: early stopping on collapse or on too much KL, and selection of the best policy seen.

At each check the policy answers selection prompts, so the final evaluation's test prompts play no part in the
choice. The SFT model is the first candidate, so no policy that scores worse than it is kept.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from trueup.data.prompts import Prompt
from trueup.stages.engine.alignment.answers import Answer, Floats, answer_statistics, describe, diversity
from trueup.stages.engine.alignment.context import AlignmentContext
from trueup.stages.engine.runtime.console import say
from trueup.stages.engine.statistics import ci_half_width

DEFAULT_KL_BUDGET = 20.0
MIN_PROMPTS = 16
MAX_PROMPTS = 256
MAX_CHECKS = 10
MAX_STRIKES = 2  # checks in a row that are clearly worse than the best
PROMPT_CHARACTERS_KEPT = 2000

# Changes beyond these, against the SFT model's answers to the same prompts, count as a collapse.
MAX_REPETITION_RISE = 0.15
MAX_STOP_RATE_DROP = 0.25
MAX_LENGTH_RATIO = 2.0
MIN_LENGTH_RATIO = 0.25
MIN_DIVERSITY_RATIO = 0.25


@dataclass
class GuardState:
    checks: list[dict[str, Any]] = field(default_factory=list)  # the metrics of each check
    best_gains: list[float] = field(default_factory=list)  # the best check's gain over SFT on each prompt
    strikes: int = 0
    stop_reason: str | None = None
    kept_step: int = 0
    kept_weights: dict[str, Tensor] = field(default_factory=dict)
    # The step and the weights of the last policy whose rollouts kept to the KL budget.
    last_within_budget_step: int = 0
    last_within_budget: dict[str, Tensor] = field(default_factory=dict)


# The name under which checkpoints store each field of `GuardState`.
_STORED_NAMES = {
    "checks": "checks",
    "best_gains": "peak",
    "strikes": "strikes",
    "stop_reason": "stopped",
    "kept_step": "kept_step",
    "kept_weights": "kept",
    "last_within_budget_step": "sound_step",
    "last_within_budget": "sound",
}


class Guard:
    """With `guard=false` it makes no checks, and only enforces a `kl_budget` that the user has set."""

    def __init__(
        self, context: AlignmentContext, steps: int, answer_count: int, kl_target: float | None = None
    ) -> None:
        """Plan the checks of a run that makes `steps` updates on `answer_count` answers in all."""
        config = context.job.config
        self.enabled = config.guard
        self.kl_budget = config.kl_budget or (DEFAULT_KL_BUDGET if self.enabled else None)
        self._context = context
        self._steps = steps
        self._kl_target = kl_target or math.inf
        # The judge chooses between policies if there is one, and otherwise the reward does.
        self._deciding_role = next((role for role in ("judge", "reward") if role in context.scorers), None)

        prompt_count, check_count = eval_budget(answer_count) if self.enabled else (0, 1)
        self._prompts = _selection_prompts(context, prompt_count)
        self._check_interval = math.ceil(steps / check_count)
        self._sft_answers: list[Answer] = []
        self._state = GuardState(best_gains=[0.0] * len(self._prompts))

    def record_baseline(self) -> None:
        """Sample the SFT model's answers and keep its weights. Call this before training."""
        if self._prompts:
            context = self._context
            self._sft_answers = context.job.checkpoints.once("guard", lambda: context.sample(self._prompts))
            self._state.kept_weights = self._copy_weights()

    def approve_policy(self, step: int) -> bool:
        """Make and record a check after `step` updates, if one is due. Returns whether to go on."""
        if self._prompts and step - self._last_check_step >= self._check_interval:
            self._record_check(step)
        return self._may_go_on(step)

    def approve_rollouts(self, step: int, answers: Sequence[Answer], kl: float) -> bool:
        """Look at an iteration's rollouts, which costs no sampling. Returns whether to go on.

        A KL over the budget stops the run. A sign of collapse only brings the next check forward.
        """
        state = self._state
        if self.kl_budget and kl > self.kl_budget:
            state.stop_reason = self._over_budget_message(kl)
            if state.last_within_budget_step > self._last_check_step:
                # The policy of the iteration before was never checked, and may be the best one.
                self._context.policy.load_weights(state.last_within_budget)
                self._record_check(state.last_within_budget_step)
        elif self._prompts:
            state.last_within_budget_step = step
            state.last_within_budget = self._copy_weights()
            checked_lately = step - self._last_check_step <= self._check_interval // 4
            if not checked_lately and self._collapse(answers, paired=False):
                self._record_check(step)
        return self._may_go_on(step)

    def restore_best_policy(self, step: int) -> dict[str, Any]:
        """After the last of `step` updates, load the weights to keep. Returns the metrics to report."""
        state = self._state
        if not self._prompts:
            return {"stopped": state.stop_reason, "kept_step": step, "checks": []}
        if not state.stop_reason and step > self._last_check_step:
            self._record_check(step)
        self._context.policy.load_weights(state.kept_weights)
        return {"stopped": state.stop_reason, "kept_step": state.kept_step, "checks": state.checks}

    def state_dict(self) -> Any:
        return {stored: getattr(self._state, name) for name, stored in _STORED_NAMES.items()}

    def load_state_dict(self, state: Any) -> None:
        self._state = GuardState(**{name: state[stored] for name, stored in _STORED_NAMES.items()})

    def _record_check(self, step: int) -> None:
        """Evaluate the policy, and then stop the run, keep the policy as the best so far, or neither."""
        context = self._context
        answers, kl_by_answer = context.sample_with_kl(self._prompts)
        kl = float(kl_by_answer.mean())
        check = {"step": step, "kl": kl, **describe(answers), "sample": answers[0]["text"]}
        check["prompt"] = self._prompts[0].turns[-1]["content"][-PROMPT_CHARACTERS_KEPT:]
        gains = np.zeros(len(answers))
        for role in context.scorers:
            ((before, after),) = context.score_against_baseline(
                role, self._prompts, self._sft_answers, answers
            )
            check |= {role: float(after.mean()), f"sft_{role}": float(before.mean())}
            if role == self._deciding_role:
                gains = after - before
        self._state.checks.append(check)

        if self.kl_budget and kl > self.kl_budget:
            self._stop(self._over_budget_message(kl))
            return
        collapse = self._collapse(answers, paired=True)
        if collapse:
            self._stop(collapse)
            return
        # Without a judge, a policy that is half the way to a collapse is not kept, unless it is the last.
        is_suspect = self._deciding_role != "judge" and step < self._steps
        if is_suspect and self._collapse(answers, paired=True, share=0.5):
            return
        self._update_best(step, gains, kl)

    def _update_best(self, step: int, gains: Floats, kl: float) -> None:
        """Compare a check's (prompts,) gains over the SFT model with those of the best check."""
        state = self._state
        has_judge = self._deciding_role == "judge"
        differences = gains - state.best_gains
        improvement = differences.mean()
        half_width = _ci_half_width(differences)

        # Of two policies that cannot be told apart the later is kept, or chance would undo training.
        if improvement >= -half_width / 2 and gains.mean() >= 0:
            state.kept_step = step
            state.kept_weights = self._copy_weights()
        # Record no new best reward while KL is above its target: the controller will lower the KL, the reward
        # will fall, and that would look like a regression.
        if improvement > 0 and (has_judge or kl <= self._kl_target):
            state.best_gains = gains.tolist()
        state.strikes = state.strikes + 1 if improvement < -half_width else 0
        if state.strikes >= MAX_STRIKES:
            score_name = "the judge's score" if has_judge else "the reward on held-out prompts"
            self._stop(f"{score_name} fell by {-improvement:.3g} from its best")

    def _collapse(self, answers: Sequence[Answer], *, paired: bool, share: float = 1.0) -> str | None:
        """Describe how the answers have collapsed, if they have.

        Args:
            paired: Whether they answer the same prompts as the SFT model's. A change then counts only if it
                is too large to be chance.
            share: The share of each limit to apply.
        """
        sft_values = answer_statistics(self._sft_answers)
        values = answer_statistics(answers)
        before = {name: column.mean() for name, column in sft_values.items()}
        after = {name: column.mean() for name, column in values.items()}

        def is_significant(name: str) -> bool:
            change = float(abs(after[name] - before[name]))
            return not paired or change > _ci_half_width(values[name] - sft_values[name])

        def change_of(name: str, number_format: str) -> str:
            return f"went from {before[name]:{number_format}} to {after[name]:{number_format}}"

        repeats_more = after["repetition"] > before["repetition"] + share * MAX_REPETITION_RISE
        if repeats_more and is_significant("repetition"):
            return f"repetition {change_of('repetition', '.0%')}"

        stops_less = after["stop_rate"] < before["stop_rate"] - share * MAX_STOP_RATE_DROP
        if self._context.policy.codec.is_chat and stops_less and is_significant("stop_rate"):
            return f"the share of finished answers {change_of('stop_rate', '.0%')}"

        length_ratio = after["length"] / before["length"]
        length_is_normal = MIN_LENGTH_RATIO**share <= length_ratio <= MAX_LENGTH_RATIO**share
        if not length_is_normal and is_significant("length"):
            return f"the tokens in an answer {change_of('length', '.0f')}"

        # Diversity depends on the number of answers, so it can be compared only on the same prompts.
        if paired and diversity(answers) < MIN_DIVERSITY_RATIO**share * diversity(self._sft_answers):
            return f"diversity went from {diversity(self._sft_answers):.0%} to {diversity(answers):.0%}"
        return None

    def _stop(self, reason: str) -> None:
        """Record why the run stops. An earlier reason stands."""
        self._state.stop_reason = self._state.stop_reason or reason

    def _may_go_on(self, step: int) -> bool:
        """Whether training may go on. If not, the user is told why."""
        if self._state.stop_reason:
            say(f"  Stopping at step {step:,}: {self._state.stop_reason}.")
        return not self._state.stop_reason

    def _over_budget_message(self, kl: float) -> str:
        return f"a KL of {kl:.2f} nats passed {self._context.job.stage}.kl_budget={self.kl_budget:g}"

    @property
    def _last_check_step(self) -> int:
        return self._state.checks[-1]["step"] if self._state.checks else 0

    def _copy_weights(self) -> dict[str, Tensor]:
        weights = self._context.policy.trained_weights
        return {name: weight.detach().to("cpu", copy=True) for name, weight in weights.items()}


def eval_budget(answer_count: int) -> tuple[int, int]:
    """The prompts in each check and the number of checks, for a run that trains on that many answers.

    Together, the checks sample about a quarter as many answers as training does.
    """
    prompts = min(max(answer_count // 16, MIN_PROMPTS), MAX_PROMPTS)
    checks = min(max(answer_count // (4 * prompts), 1), MAX_CHECKS)
    return prompts, checks


def _selection_prompts(context: AlignmentContext, count: int) -> list[Prompt]:
    """`count` prompts, which repeat if there are fewer."""
    # If no prompts are held out, training prompts will do: a collapse shows on them too.
    prompts = context.prompts("selection", count, Counter()) or context.prompts("train", count, Counter())
    return list(itertools.islice(itertools.cycle(prompts), count))


def _ci_half_width(values: Floats) -> float:
    return ci_half_width([[value] for value in values]) or 0.0
