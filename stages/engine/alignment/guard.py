"""The guard: it checks the policy during training, recovers from a bad turn, and keeps the best policy.

At each check the policy answers selection prompts, so the final evaluation's test prompts play no part in the
choice. The SFT model is the first candidate, so no policy that scores worse than it is kept.

A policy that shows a fault is never kept. Healthy runs have passing faults, so training goes on until the
next check. If the fault has not eased by then, training goes back to the best policy, with half the learning
rate. It stops only when that has failed `MAX_RECOVERIES` times.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from torch import Tensor

from trueup.data.prompts import Prompt
from trueup.stages.engine.alignment.answers import Answer, Floats, describe
from trueup.stages.engine.alignment.collapse import Sign, signs_of_collapse
from trueup.stages.engine.alignment.context import AlignmentContext
from trueup.stages.engine.runtime.console import say
from trueup.stages.engine.statistics import paired_half_width
from trueup.stages.engine.training.optim import trapezoidal_schedule

DEFAULT_KL_BUDGET = 20.0
MIN_PROMPTS = 16
MAX_PROMPTS = 256
MAX_CHECKS = 10
MAX_RECOVERIES = 2
RECOVERY_LR_FACTOR = 0.5
# The second opinion is a crude model, so only a fall of this many standard deviations is a fault.
MIN_SECOND_OPINION_FALL = 0.25
CLEAR_FALL = 1.01  # the severity of a fall in a score, which is a fault however large it is
MAX_FAULTS_NAMED = 3
PROMPT_CHARACTERS_KEPT = 2000

type Weights = dict[str, Tensor]


@dataclass
class GuardState:
    checks: list[dict[str, Any]] = field(default_factory=list)  # the metrics of each check
    best_gains: list[float] = field(default_factory=list)  # the best check's gain over SFT on each prompt
    best_second_opinion: list[float] = field(default_factory=list)  # the same, by the second opinion
    strikes: int = 0  # checks in a row that found a fault
    severity: float = 0.0  # of the last check's fault
    recovery_due: str | None = None  # the reason to go back to the kept weights before the next iteration
    recoveries: list[dict[str, Any]] = field(default_factory=list)
    stop_reason: str | None = None
    kept_step: int = 0
    kept_weights: Weights = field(default_factory=dict)
    # The step and the weights of the last policy whose rollouts kept to the KL budget.
    last_within_budget_step: int = 0
    last_within_budget: Weights = field(default_factory=dict)


# The fields of `GuardState` that checkpoints store under another name.
_STORED_NAMES = {
    "best_gains": "peak",
    "stop_reason": "stopped",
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

        prompt_count, check_count = eval_budget(answer_count) if self.enabled else (0, 1)
        self._prompts = _selection_prompts(context, prompt_count)
        self._check_interval = math.ceil(steps / check_count)
        self._sft_answers: list[Answer] = []
        self._state = GuardState(best_gains=[0.0] * len(self._prompts))

    def lr_schedule(self, step: int) -> float:
        """The factor on the peak learning rate. Each recovery starts a lower trapezoid on the steps left."""
        recoveries = self._state.recoveries
        start = recoveries[-1]["step"] if recoveries else 0
        return RECOVERY_LR_FACTOR ** len(recoveries) * trapezoidal_schedule(step - start, self._steps - start)

    def record_baseline(self) -> None:
        """Sample the SFT model's answers and keep its weights. Call this before training."""
        if self._prompts:
            context = self._context
            self._sft_answers = context.job.checkpoints.once("guard", lambda: context.sample(self._prompts))
            self._state.kept_weights = self._copy_weights()

    def approve_policy(self, step: int, roll_back: Callable[[Weights], None]) -> bool:
        """Make a check after `step` updates if one is due, and recover if needed. Returns whether to go on.

        `roll_back` makes the trainer go on from the given weights.
        """
        state = self._state
        if self._prompts and not state.recovery_due and step - self._last_check_step >= self._check_interval:
            self._record_check(step)
        if state.recovery_due:
            target = f"step {state.kept_step:,}" if state.kept_step else "the SFT model"
            say(
                f"  Step {step:,}: {state.recovery_due}. Going back to {target}, with half the learning rate."
            )
            roll_back(state.kept_weights)
            state.recoveries.append({"step": step, "back_to": state.kept_step, "reason": state.recovery_due})
            state.recovery_due = None
            state.strikes = 0
            state.last_within_budget_step = 0
        return self._may_go_on(step)

    def approve_rollouts(self, step: int, answers: Sequence[Answer], kl: float) -> bool:
        """Look at an iteration's rollouts, which costs no sampling. Returns whether to go on.

        A KL over the budget is acted on at once. A sign of collapse only brings the next check forward.
        """
        state = self._state
        faults = []
        if self._prompts:
            ignored = self._context.harmless_changes(reward_rose=True, judge_confirms=True)
            faults = _faults(signs_of_collapse(self._sft_answers, answers, None, ignored))
        if self.kl_budget and kl > self.kl_budget:
            if state.last_within_budget_step > self._last_check_step:
                self._check_last_within_budget()
            self._on_passed_budget(kl, faults)
        elif self._prompts:
            state.last_within_budget_step = step
            state.last_within_budget = self._copy_weights()
            checked_lately = step - self._last_check_step <= self._check_interval // 4
            if faults and not (checked_lately or state.strikes):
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
        return {
            "stopped": state.stop_reason,
            "kept_step": state.kept_step,
            "checks": state.checks,
            "recoveries": state.recoveries,
        }

    def state_dict(self) -> Any:
        return {_STORED_NAMES.get(name, name): value for name, value in vars(self._state).items()}

    def load_state_dict(self, state: Any) -> None:
        """An earlier release's checkpoint lacks some fields, which then keep their defaults."""
        stored_names = {item.name: _STORED_NAMES.get(item.name, item.name) for item in fields(GuardState)}
        self._state = GuardState(**{name: state[key] for name, key in stored_names.items() if key in state})

    def _record_check(self, step: int) -> None:
        """Evaluate the policy. Then keep it as the best so far, or record in the check why not."""
        context = self._context
        state = self._state
        answers, kl_by_answer = context.sample_with_kl(self._prompts)
        kl = float(kl_by_answer.mean())
        check = {"step": step, "kl": kl, **describe(answers), "sample": answers[0]["text"]}
        check["prompt"] = self._prompts[0].turns[-1]["content"][-PROMPT_CHARACTERS_KEPT:]
        scores = {}
        for name in context.scorers:
            (scores[name],) = context.score_pairs(name, self._prompts, [(self._sft_answers, answers)])
            before, after = scores[name].mean(axis=1).tolist()
            check |= {name: after, f"sft_{name}": before}
        state.checks.append(check)

        role = context.deciding_role
        gains = scores[role][1] - scores[role][0] if role else np.zeros(len(answers))
        gain_is_clear = bool(gains.mean() > paired_half_width(gains))
        ignored = context.harmless_changes(
            reward_rose=gain_is_clear, judge_confirms=gain_is_clear and role == "judge"
        )
        signs = signs_of_collapse(self._sft_answers, answers, self._prompts, ignored)
        faults = _faults(signs)
        if self.kl_budget and kl > self.kl_budget:
            check["fault"] = self._on_passed_budget(kl, faults)
            return
        opinions = self._ask_second_opinion(*scores["second_opinion"]) if "second_opinion" in scores else []
        faults += _faults(opinions) + self._score_faults(gains)
        if faults:
            check["fault"] = _described(faults)
            self._on_faults(faults)
            return

        state.strikes = 0
        # Without a judge, a policy that is half the way to a collapse is kept only if it is the last one
        # of a run that never went back.
        is_exempt = role == "judge" or (step == self._steps and not state.recoveries)
        doubts = opinions + [sign for sign in signs if sign.severity > 0.5 and not is_exempt]
        if doubt := doubts[0].description if doubts else self._keep_if_best(step, gains, kl):
            check["doubt"] = doubt

    def _ask_second_opinion(self, before: Floats, after: Floats) -> list[Sign]:
        """A sign if the (prompts,) scores are clearly below their best, or even a little below SFT's."""
        state = self._state
        gains = after - before
        changes = gains - (state.best_second_opinion or 0.0)
        if changes.mean() > 0:
            state.best_second_opinion = gains.tolist()
        fall = float(-changes.mean())
        description = f"the second opinion's score fell by {fall:.3g} from its best"
        if fall > paired_half_width(changes):
            is_large = fall > MIN_SECOND_OPINION_FALL * before.std()
            return [Sign("second opinion", CLEAR_FALL if is_large else 1.0, description)]
        if -gains.mean() > paired_half_width(gains) / 2:
            return [Sign("second opinion", 1.0, description)]
        return []

    def _score_faults(self, gains: Floats) -> list[Sign]:
        """The fault of a policy whose (prompts,) gains over the SFT model are clearly below the best ones."""
        changes = gains - self._state.best_gains
        fall = float(-changes.mean())
        if fall <= paired_half_width(changes):
            return []
        return [Sign("score", CLEAR_FALL, f"{self._score_title} fell by {fall:.3g} from its best")]

    def _keep_if_best(self, step: int, gains: Floats, kl: float) -> str | None:
        """Compare a check's (prompts,) gains with the best check's. Returns why the policy is not kept."""
        state = self._state
        changes = gains - state.best_gains
        improvement = changes.mean()
        # Record no new best reward while KL is above its target: the controller will lower the KL, the reward
        # will fall, and that would look like a regression.
        if improvement > 0 and (self._context.deciding_role == "judge" or kl <= self._kl_target):
            state.best_gains = gains.tolist()
        if gains.mean() < 0:
            return f"{self._score_title} was {-gains.mean():.3g} below the SFT model's"
        # Of two policies that cannot be told apart the later is kept, or chance would undo training.
        if improvement < -paired_half_width(changes) / 2:
            return f"{self._score_title} was {-improvement:.3g} below its best"
        state.kept_step = step
        state.kept_weights = self._copy_weights()
        return None

    def _check_last_within_budget(self) -> None:
        """The policy of the iteration before was never checked, and may be the best one."""
        policy = self._context.policy
        current = self._copy_weights()
        policy.load_weights(self._state.last_within_budget)
        self._record_check(self._state.last_within_budget_step)
        policy.load_weights(current)

    def _on_faults(self, faults: list[Sign]) -> None:
        state = self._state
        severity = max(fault.severity for fault in faults)
        if state.strikes and severity >= state.severity:
            self._recover_or_stop(_described(faults))
        state.strikes += 1
        state.severity = severity

    def _on_passed_budget(self, kl: float, faults: list[Sign]) -> str:
        """A budget that the user has set ends the run. Returns the reason."""
        job = self._context.job
        reason = f"a KL of {kl:.2f} nats passed {job.stage}.kl_budget={self.kl_budget:g}"
        if faults:
            reason += f" as {_described(faults)}"
        if job.config.kl_budget or not self._prompts:
            self._state.stop_reason = reason
            self._state.recovery_due = None
        else:
            self._recover_or_stop(reason)
        return reason

    def _recover_or_stop(self, reason: str) -> None:
        state = self._state
        if len(state.recoveries) < MAX_RECOVERIES:
            state.recovery_due = reason
        else:
            state.stop_reason = reason

    def _may_go_on(self, step: int) -> bool:
        """Whether training may go on. If not, the user is told why."""
        if self._state.stop_reason:
            say(f"  Stopping at step {step:,}: {self._state.stop_reason}.")
        return not self._state.stop_reason

    @property
    def _score_title(self) -> str:
        has_judge = self._context.deciding_role == "judge"
        return "the judge's score" if has_judge else "the reward on held-out prompts"

    @property
    def _last_check_step(self) -> int:
        """The last step at which the policy was checked, or was replaced by one that had been."""
        events = self._state.checks[-1:] + self._state.recoveries[-1:]
        return max((event["step"] for event in events), default=0)

    def _copy_weights(self) -> Weights:
        weights = self._context.policy.trained_weights
        return {name: weight.detach().to("cpu", copy=True) for name, weight in weights.items()}


def _faults(signs: list[Sign]) -> list[Sign]:
    """The signs that are past their limits, the worst first."""
    return sorted((sign for sign in signs if sign.severity > 1), key=lambda sign: -sign.severity)


def _described(faults: list[Sign]) -> str:
    return ", and ".join(fault.description for fault in faults[:MAX_FAULTS_NAMED])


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
