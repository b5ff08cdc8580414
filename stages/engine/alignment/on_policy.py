"""Learning from the policy's own answers, round after round. PPO and GRPO differ in their advantages."""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from trueup.configs.schema import OnPolicyConfig
from trueup.data.prompts import no_prompts
from trueup.stages.engine.alignment import losses as ppo_math
from trueup.stages.engine.alignment.answers import Answer, describe
from trueup.stages.engine.alignment.context import AlignmentContext
from trueup.stages.engine.alignment.guard import Guard
from trueup.stages.engine.alignment.rollouts import Episode, Rollouts
from trueup.stages.engine.alignment.trainer import align
from trueup.stages.engine.job import Result
from trueup.stages.engine.modeling.forward import token_logprobs
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.statistics import mean
from trueup.stages.engine.training.loop import Batch, Carried
from trueup.stages.engine.training.step import Loss

KL_WEIGHT, KL_TARGET = 0.05, 8.0
# The most that a token counts when the bf16 sampler found it less likely than the policy does.
IMPORTANCE_CAP = 2.0

# From a round's episodes, their (episodes,) scaled rewards, the KL weight and the round's number:
# each episode's (tokens,) advantages, and what to log.
Estimate = Callable[[list[Episode], Tensor, float, int], tuple[list[Tensor], dict[str, Any]]]


@dataclass
class Experience:
    episode: Episode
    advantages: Tensor
    kl_weight: float
    old_logprobs: Tensor | None  # None until the first training forward supplies them

    @property
    def sequences(self) -> list[Any]:
        return [self.episode.ids]

    @property
    def terms(self) -> int:
        return len(self.advantages)


class Controls:
    """What turns scores into rewards, and changes from round to round."""

    def __init__(self, config: OnPolicyConfig, chats: bool) -> None:
        self.penalty = float(chats) if config.unfinished_penalty is None else config.unfinished_penalty
        self.kl_target = config.kl_target or (KL_TARGET if config.kl_weight is None else None)
        self.kl_weight = KL_WEIGHT if config.kl_weight is None else config.kl_weight
        self._config, self._first_weight = config, self.kl_weight
        self.episodes, self._scale = 0, ppo_math.RewardScale()

    def rewards(self, episodes: list[Episode]) -> Tensor:
        self.episodes += len(episodes)
        scores = self._scale.normalise([episode.score for episode in episodes])
        return scores - self.penalty * torch.tensor([not episode.stopped for episode in episodes])

    def weight_for(self, kl: float, number: int) -> float:
        """The KL weight of that round, which is this far from the reference."""
        weight, target = self.kl_weight, self.kl_target
        if not target:
            return weight
        # KL starts at zero, and a weight that fell all the while it rose could not hold it at the target.
        # A policy that needs less than the default target is never pushed there.
        may_fall = self._config.kl_target and 2 * number >= self._config.rounds
        self.kl_weight = max(
            ppo_math.adapted_kl_weight(weight, kl, target), 0 if may_fall else self._first_weight
        )
        return weight * ppo_math.braking(kl, target)

    def state(self) -> Any:
        return [self.kl_weight, self.episodes, asdict(self._scale)]

    def restore(self, state: Any) -> None:
        self.kl_weight, self.episodes, scale = state
        self._scale = ppo_math.RewardScale(**scale)


def learn_online(
    setting: AlignmentContext,
    rollouts: Rollouts,
    estimate: Estimate,
    loss: Loss[Experience],
    carried: Mapping[str, Carried],
) -> Result:
    job, config = setting.job, setting.job.config
    each = config.batch_size // config.samples_per_prompt
    prompts = setting.prompts("train", config.rounds * each)
    setting.counts["training prompts"] = len(prompts)
    if not prompts:
        raise no_prompts(job.data, job.stage, setting.counts)
    steps, controls = config.rounds * config.epochs, Controls(config, setting.policy.codec.is_chat)
    guard = Guard(setting, steps, config.rounds * config.batch_size, controls.kl_target)
    setting.derived |= {"steps": config.rounds, "unfinished_penalty": controls.penalty}
    setting.derived |= {"kl_weight": controls.kl_weight, "kl_target": controls.kl_target}
    # Merging adapters into bf16 rounds small updates away, so there the sampler is not quite the policy.
    exact = setting.policy.dtype == torch.float32

    def batches(start: int) -> Iterator[Batch[Experience]]:
        """Sample episodes from the policy as it now is, and yield them once for each epoch."""
        rng, first = random.Random(job.recipe.seed), start // config.epochs
        passes = itertools.chain.from_iterable(rng.sample(prompts, len(prompts)) for _ in itertools.count())
        stream = itertools.islice(passes, first * each, None)
        for number in itertools.count(first):
            episodes = rollouts.collect(
                list(itertools.islice(stream, each)), config.samples_per_prompt, number
            )
            answers = [
                Answer(text=e.text, tokens=e.ids[e.targets].tolist(), stopped=e.stopped) for e in episodes
            ]
            kl = sum(float(episode.log_ratio.sum()) for episode in episodes) / len(episodes)
            if guard.stops_on(number * config.epochs, answers, kl):
                return
            weight = controls.weight_for(kl, number)
            advantages, logs = estimate(episodes, controls.rewards(episodes), weight, number)
            logs |= {"episodes": controls.episodes, "reward": mean([e.score for e in episodes]), "kl": kl}
            # The mean surprise of sampled tokens estimates the entropy without bias.
            logs |= {"kl_weight": weight, "entropy": -float(torch.cat([e.logprobs for e in episodes]).mean())}
            logs |= describe(answers) | {"sample": episodes[0].text}
            experiences = [
                Experience(episode, own, weight, episode.logprobs if exact else None)
                for episode, own in zip(episodes, advantages, strict=True)
            ]
            for epoch in range(1, config.epochs + 1):
                yield Batch(experiences, logs, resumable=epoch == config.epochs)

    def measure() -> dict[str, Any]:
        return {"episodes": controls.episodes}

    return align(
        setting, guard, batches, loss, steps, measure, {"controls": controls, **carried}, ("reward", "kl")
    )


def clipped_loss(
    config: OnPolicyConfig, policy: Network, batch: list[Experience], *, with_kl: bool = False
) -> dict[str, Tensor]:
    """PPO's surrogate loss. `with_kl` adds the cost of KL, for advantages that do not have it in them."""
    episodes = [experience.episode for experience in batch]
    logprobs = token_logprobs(
        policy, [e.ids for e in episodes], [e.targets for e in episodes], config.temperature
    )
    for experience, current in zip(batch, logprobs.detach().split([e.terms for e in batch]), strict=True):
        if experience.old_logprobs is None:
            experience.old_logprobs = current

    def joined(name: str, items: list[Any] = batch) -> Tensor:
        return torch.cat([getattr(item, name) for item in items]).to(policy.device)

    old_logprobs, sampled = joined("old_logprobs"), joined("logprobs", episodes)
    losses = ppo_math.policy_loss(logprobs, old_logprobs, joined("advantages"), config.clip)
    if with_kl:
        reference = sampled - joined("log_ratio", episodes)
        losses = losses + batch[0].kl_weight * ppo_math.kl_loss(logprobs, old_logprobs, reference)
    gap, ratio_change = old_logprobs - sampled, (logprobs.detach() - old_logprobs).expm1().abs()
    total = (gap.exp().clamp(max=IMPORTANCE_CAP) * losses).sum()
    return {
        "loss": total,
        "policy_loss": total,
        "ratio_change": ratio_change.sum(),
        "clip_fraction": (ratio_change > config.clip).float().sum(),
        "sampler_gap": gap.abs().sum(),
    }
