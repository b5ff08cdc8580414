"""The keys of each stage, with their types, defaults and meanings.

A key whose default is a constant has that default here. A key that defaults to null is either off or derived
from the data or the model, and the stage's manifest records the derived value.

Adding a key must not make old run folders stale. A null key is left out of the stage's fingerprint, and any
other new key needs a `LegacyValue`.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, field_serializer, model_validator

from trueup.configs.scorers import Scoring
from trueup.configs.sources import Data, Reading, Source

# The number of layers and the hidden size. All four have a context of 1,024 and a vocabulary of 50,257.
GPT2_SIZES = {
    "gpt2-small": (12, 768),
    "gpt2-medium": (24, 1024),
    "gpt2-large": (36, 1280),
    "gpt2-xl": (48, 1600),
}

Architecture = Literal[
    "modern", "gpt2", "gpt1", "sinusoidal", "gpt2-small", "gpt2-medium", "gpt2-large", "gpt2-xl"
]
TaskKind = Literal["classification", "entailment", "similarity", "multiple-choice"]


@dataclass(frozen=True)
class LegacyValue:
    """Marks a key with the value that earlier releases behaved as when the key was missing or null.

    While the key has this value, it is left out of the stage's fingerprint. The mark must never change,
    even if the key's default does.
    """

    value: object


_MAX_LENGTH_WITH_ANSWER = (
    "Maximum number of tokens in a prompt and its answer together. Default: the model's context, up to 2,048."
)
_LEARNING_RATE = "Peak learning rate. Default: chosen from the model's size, and lower for a larger model."
_EPOCHS = "Number of passes over the data."
_PAIRS_PER_STEP = "Number of pairs in each optimizer step. The pairs of one prompt stay in one batch."


class StageConfig(Reading):
    """The base class of every stage's keys. `Reading` adds the keys that say how to read the data."""

    data: Data | None = Field(default=None, description="The data that the stage trains on.")


class OptimizationConfig(StageConfig):
    """The keys of a stage that trains on a fixed set of records."""

    steps: int | None = Field(
        default=None, gt=0, description="Number of optimizer steps. When it is set, it overrides epochs."
    )
    epochs: float | None = Field(default=None, gt=0, description=_EPOCHS)
    batch_size: int = Field(default=16, gt=0, description="Number of sequences in each optimizer step.")
    max_length: int | None = Field(
        default=None,
        gt=1,
        description="Maximum number of tokens in a sequence. Default: the model's context, up to 2,048.",
    )
    learning_rate: float | None = Field(default=None, gt=0, description=_LEARNING_RATE)


class SupervisedConfig(OptimizationConfig):
    lora: bool | None = Field(
        default=None,
        description="Train LoRA adapters instead of all the weights. "
        "Default: true if model= is set and has 50M parameters or more.",
    )


class PretrainConfig(SupervisedConfig):
    data: Data | None = Field(default=None, description="The text to pretrain on. Setting it runs the stage.")
    epochs: float | None = Field(
        default=None,
        gt=0,
        description=f"{_EPOCHS} Default: 1 to 4 for a new model, more for a small corpus, and 1 with model=.",
    )
    max_length: int | None = Field(
        default=None,
        gt=1,
        description="Number of tokens in a training sequence. "
        "Default: twice the hidden size, up to 2,048 and the model's context.",
    )
    lora: Annotated[bool, LegacyValue(False)] = Field(
        default=False, description="Train LoRA adapters instead of all the weights. It needs model=."
    )
    exclude: Data | None = Field(
        default=None, description="Evaluation files whose text is kept out of the corpus. Default: none."
    )
    deduplicate: Annotated[bool, LegacyValue(True)] = Field(
        default=True, description="Leave out documents that repeat an earlier one."
    )
    architecture: Annotated[Architecture, LegacyValue("modern")] = Field(
        default="modern",
        description="Architecture of a new model: modern (Qwen3), gpt2, gpt1 or sinusoidal. "
        "gpt2-small, gpt2-medium, gpt2-large and gpt2-xl are the published sizes of GPT-2.",
    )
    size: int | None = Field(
        default=None,
        gt=0,
        le=64,
        description="Number of layers of a new model, which also sets its hidden size. "
        "Default: chosen from the size of the corpus.",
    )
    vocab_size: int | None = Field(
        default=None,
        ge=300,
        description="Vocabulary size of a new tokenizer. Default: chosen from the size of the corpus.",
    )

    @property
    def excluded(self) -> list[Source]:
        return Reading().sources(self.exclude)

    @property
    def new_model_keys(self) -> list[str]:
        """The keys that the user has set and that only apply to a new model."""
        keys = ("size", "vocab_size", "architecture")
        return [key for key in keys if key in self.model_fields_set and getattr(self, key)]

    @field_serializer("architecture")
    def _null_unless_set(self, architecture: str) -> str | None:
        """A saved recipe that spelled out the default would be refused together with `model=`."""
        return architecture if "architecture" in self.model_fields_set else None


class SftConfig(SupervisedConfig):
    data: Data | None = Field(default=None, description="The chats to learn from. Setting it runs the stage.")
    epochs: float | None = Field(
        default=None, gt=0, description=f"{_EPOCHS} Default: 2 for fewer than 5,000 chats, and otherwise 1."
    )


class LabelConfig(StageConfig):
    data: Data | None = Field(
        default=None, description="The prompts to sample answers for. Default: the prompts of sft.data."
    )
    scorer: Scoring | None = Field(
        default=None,
        description="The scorer that ranks the answers: a folder, a hub name, file.py:function, "
        "check:KIND or chat:MODEL. Setting it runs the stage.",
    )
    prompts: int = Field(default=2000, gt=0, description="Maximum number of prompts to label.")
    samples_per_prompt: int = Field(default=4, gt=1, description="Number of answers sampled for each prompt.")
    max_length: int | None = Field(default=None, gt=1, description=_MAX_LENGTH_WITH_ANSWER)
    max_new_tokens: int | None = Field(
        default=None,
        gt=0,
        description="Maximum number of tokens in an answer. Default: chosen from the data.",
    )
    temperature: float = Field(default=1.0, gt=0, description="Temperature at which answers are sampled.")
    flip: float = Field(
        default=0.0,
        ge=0,
        lt=0.5,
        description="Share of the pairs that are reversed, to simulate label noise.",
    )


class RewardConfig(SupervisedConfig):
    data: Data | None = Field(
        default=None, description="The preference pairs to learn from. Default: those of the label stage."
    )
    epochs: Annotated[float, LegacyValue(1.0)] = Field(default=1.0, gt=0, description=_EPOCHS)
    batch_size: int = Field(default=16, gt=0, description=_PAIRS_PER_STEP)
    calibration_prompts: int = Field(
        default=64,
        ge=0,
        description="Number of SFT answers sampled to centre the reward. Their mean score becomes 0.",
    )
    corruption_weight: float | None = Field(
        default=None,
        ge=0,
        description="Weight of the loss on program-made bad answers, such as empty and doubled ones. "
        "0 trains on the pairs alone. Default: 0.5.",
    )


class AlignmentConfig(StageConfig):
    """The keys that all aligning methods have."""

    data: Data | None = Field(
        default=None,
        description="The prompts to sample rollouts for. Default: the prompts that PPO would use.",
    )
    reward: Scoring | None = Field(
        default=None,
        description="The scorer that gives the reward, or a weighted list of scorers. "
        "Default: ppo.reward, or else the run's reward model.",
    )
    judge: Scoring | None = Field(
        default=None,
        description="A scorer that evaluates the policy and is not trained against. "
        "Default: ppo.judge, or else label.scorer.",
    )
    max_length: int | None = Field(default=None, gt=1, description=_MAX_LENGTH_WITH_ANSWER)
    max_new_tokens: int | None = Field(
        default=None,
        gt=0,
        description="Maximum number of tokens in a sampled answer. "
        "Default: ppo.max_new_tokens, or else chosen from the data.",
    )
    temperature: float = Field(
        default=1.0, gt=0, description="Sampling temperature, in training and in the final evaluation."
    )
    learning_rate: float | None = Field(default=None, gt=0, description=_LEARNING_RATE)
    lora: bool = Field(default=True, description="Train LoRA adapters instead of all the weights.")
    guard: Annotated[bool, LegacyValue(True)] = Field(
        default=True,
        description="Evaluate the policy during training, go back if it collapses, and keep the best one.",
    )
    kl_budget: float | None = Field(
        default=None,
        gt=0,
        description="Stop when the KL from the SFT model passes this many nats per answer. "
        "Default: no stop, but the guard goes back to its best policy at 20.",
    )
    pretrain_weight: float | None = Field(
        default=None,
        ge=0,
        description="Weight of the pretraining loss (PPO-ptx). 0 reports that loss without training on it. "
        "Default: off.",
    )
    pretrain_data: Data | None = Field(
        default=None, description="The text for the pretraining loss. Default: pretrain.data."
    )
    test_prompts: int = Field(
        default=128, ge=0, description="Maximum number of held-out prompts in the final evaluation."
    )
    slice_by: str | None = Field(
        default=None,
        description="A column of the prompts' records. The final evaluation compares the models on each of "
        "its values too. Default: none.",
    )
    best_of: Annotated[int, LegacyValue(4)] = Field(
        default=4,
        gt=0,
        description="The n of the best-of-n baseline, in which the reward picks one of n SFT answers.",
    )


class OnPolicyConfig(AlignmentConfig):
    """The keys of a method that trains on its own rollouts. An episode is one sampled answer."""

    episodes: int = Field(default=1024, gt=0, description="Total number of answers to sample and train on.")
    steps: int | None = Field(
        default=None,
        gt=0,
        description="Number of iterations, each with one batch of rollouts. "
        "When it is set, it overrides episodes.",
    )
    batch_size: int = Field(default=32, gt=0, description="Number of answers sampled in each iteration.")
    epochs: int = Field(default=2, gt=0, description="Number of optimizer steps on each batch of rollouts.")
    samples_per_prompt: int = Field(
        default=1, gt=0, description="Number of answers sampled for each prompt. It must divide batch_size."
    )
    kl_weight: float | None = Field(
        default=None,
        ge=0,
        description="The KL coefficient, in standard deviations of reward per nat. It stays fixed unless "
        "kl_target is set too. Default: it starts at 0.05 and adapts.",
    )
    kl_target: float | None = Field(
        default=None,
        gt=0,
        description="The KL, in nats per answer, that the adaptive KL coefficient aims for. "
        "Default: 8, or none if kl_weight is set.",
    )
    unfinished_penalty: float | None = Field(
        default=None,
        ge=0,
        description="Penalty for an answer that is cut off at max_new_tokens, in standard deviations of "
        "reward. Default: 1, or 0 for a model without a chat template.",
    )
    clip: float = Field(
        default=0.2, gt=0, description="Clip range of the policy's probability ratio and of any value loss."
    )
    allow_weak_reward_model: Annotated[bool, LegacyValue(False)] = Field(
        default=False, description="Train although the reward model has failed its checks on held-out pairs."
    )

    @model_validator(mode="after")
    def _check_whole_groups(self) -> Self:
        if self.batch_size % self.samples_per_prompt:
            raise ValueError("batch_size must be a multiple of samples_per_prompt")
        return self

    @property
    def iterations(self) -> int:
        """The number of iterations, each of which samples one batch of rollouts."""
        return self.steps or math.ceil(self.episodes / self.batch_size)


class PpoConfig(OnPolicyConfig):
    data: Data | None = Field(
        default=None,
        description="The prompts to sample rollouts for. "
        "Default: the prompts of reward.data, or else of label.data, or else of sft.data.",
    )
    gae_lambda: float = Field(
        default=0.95, ge=0, le=1, description="The lambda of generalised advantage estimation (GAE)."
    )


class GrpoConfig(OnPolicyConfig):
    samples_per_prompt: int = Field(
        default=4,
        gt=1,
        description="Number of answers sampled for each prompt (the group size). It must divide batch_size.",
    )


class DpoConfig(AlignmentConfig, OptimizationConfig):
    data: Data | None = Field(
        default=None, description="The preference pairs to learn from. Default: those of the reward stage."
    )
    epochs: Annotated[float, LegacyValue(1.0)] = Field(default=1.0, gt=0, description=_EPOCHS)
    batch_size: int = Field(default=16, gt=0, description=_PAIRS_PER_STEP)
    beta: float = Field(
        default=0.1, gt=0, description="DPO's beta. A higher value keeps the policy nearer to the SFT model."
    )


class FinetuneConfig(SupervisedConfig):
    data: Data | None = Field(
        default=None,
        description="Labelled texts, pairs of texts or multiple-choice questions. Setting it runs the stage.",
    )
    task: TaskKind | None = Field(
        default=None,
        description="The kind of task: classification, entailment, similarity or multiple-choice. "
        "Default: detected from the data.",
    )
    epochs: float = Field(default=3.0, gt=0, description=_EPOCHS)
    batch_size: int = Field(default=32, gt=0, description="Number of records in each optimizer step.")
    max_length: int | None = Field(
        default=None,
        ge=8,
        description="Maximum number of tokens in a sequence. Default: the model's context, up to 512.",
    )
    lm_weight: float = Field(default=0.5, ge=0, description="Weight of the auxiliary language-model loss.")
    pretrained: bool = Field(
        default=True,
        description="Start from the model's weights. False trains the same architecture from random weights.",
    )

    @model_validator(mode="after")
    def _check_lora_has_weights(self) -> Self:
        if self.lora and not self.pretrained:
            raise ValueError("adapters on random weights learn little. Set finetune.lora=false")
        return self


class TranslateConfig(OptimizationConfig):
    data: Data | None = Field(
        default=None,
        description="A table of sentence pairs, or two files of aligned lines with the source language "
        "first. Setting it runs the stage.",
    )
    epochs: float = Field(default=8.0, gt=0, description=_EPOCHS)
    batch_size: int = Field(default=128, gt=0, description="Number of sentence pairs in each optimizer step.")
    max_length: int = Field(
        default=256,
        gt=1,
        le=8192,
        description="Maximum number of tokens in a sentence. A pair with a longer one is left out.",
    )
    learning_rate: Annotated[float, LegacyValue(0.01)] = Field(
        default=0.01, gt=0, description="Peak learning rate of the Muon optimizer."
    )
    warmup: int = Field(
        default=200,
        gt=0,
        description="Number of warm-up steps. The learning rate then decays with the inverse square root "
        "of the step.",
    )
    size: int = Field(
        default=3, gt=0, le=64, description="Number of layers in each of the encoder and the decoder."
    )
    width: int = Field(default=256, gt=0, le=8192, multiple_of=64, description="Hidden size of the model.")
    vocab_size: int | None = Field(
        default=None,
        ge=300,
        description="Size of the vocabulary that both languages share. Default: chosen from the data.",
    )
    dropout: float = Field(default=0.2, ge=0, lt=1, description="Dropout probability during training.")
    label_smoothing: float = Field(
        default=0.1,
        ge=0,
        lt=1,
        description="Share of each target's probability that is spread evenly over the vocabulary.",
    )
    beams: int = Field(default=4, gt=0, le=64, description="Number of beams in the beam search.")
