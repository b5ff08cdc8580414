"""Every key of a recipe, with its type, default and meaning.

A key that is null is derived from the data or the model, and the stage's manifest records the value used.
Nulls stay out of fingerprints, so a key added later must default to null or it makes old runs stale.
"""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from trueup.configs.scorers import Scoring
from trueup.configs.sources import Data, Reading, Section, Source

ALIGNING = ("ppo", "dpo", "grpo")
CHAIN = ("pretrain", "sft", "label", "reward", *ALIGNING)
STANDALONE = ("finetune", "translate")  # they make no chat model, and no stage is built on them
STAGES = (*CHAIN, *STANDALONE)

# Layers and width. All four have a context of 1,024 tokens and a vocabulary of 50,257.
GPT2_SIZES = {
    "gpt2-small": (12, 768),
    "gpt2-medium": (24, 1024),
    "gpt2-large": (36, 1280),
    "gpt2-xl": (48, 1600),
}

_LENDERS = {
    "label": ("sft",),
    "ppo": ("reward", "label", "sft"),
    "dpo": ("reward",),
    "grpo": ("ppo", "reward", "label", "sft"),
}

Device = Literal["auto", "cpu", "cuda", "mps"]
Precision = Literal["auto", "fp32", "bf16"]
Architecture = Literal[
    "modern", "gpt2", "gpt1", "sinusoidal", "gpt2-small", "gpt2-medium", "gpt2-large", "gpt2-xl"
]
TaskKind = Literal["classification", "entailment", "similarity", "multiple-choice"]


class LoraConfig(Section):
    rank: int = Field(default=16, gt=0, description="Rank of the adapters, which go on every linear layer")


class OptimizationConfig(Reading):
    data: Data | None = Field(default=None, description="A file, folder, glob, hub name:split, or a list")
    steps: int | None = Field(
        default=None, gt=0, description="Updates; when set, it decides instead of epochs"
    )
    epochs: float | None = Field(
        default=None, gt=0, description="Passes over the data; more for a small file"
    )
    batch_size: int = Field(default=16, gt=0, description="Sequences per update")
    max_length: int | None = Field(
        default=None, gt=1, description="Tokens per sequence; the context, up to 2,048"
    )
    learning_rate: float | None = Field(default=None, gt=0, description="Peak rate; lower for a larger model")


class SupervisedConfig(OptimizationConfig):
    lora: bool | None = Field(
        default=None, description="Train adapters only; true for a given model of 50M or more"
    )


class PretrainConfig(SupervisedConfig):
    exclude: Data | None = Field(default=None, description="Evaluation files whose text to keep out; none")
    deduplicate: bool | None = Field(default=None, description="Leave out repeated documents; true")
    architecture: Architecture | None = Field(
        default=None, description="gpt2, gpt1, sinusoidal, or gpt2-small, -medium, -large or -xl; modern"
    )
    size: int | None = Field(
        default=None, gt=0, le=64, description="Layers of a new model; the width follows"
    )
    vocab_size: int | None = Field(
        default=None, ge=300, description="Tokens in a new tokenizer; from the data"
    )
    max_length: int | None = Field(
        default=None, gt=1, description="Tokens per sequence; from the model's width"
    )
    lora: bool | None = Field(default=None, description="Train adapters only, when continuing a model; false")

    @property
    def excluded(self) -> list[Source]:
        return Reading().sources(self.exclude)


class SftConfig(SupervisedConfig):
    pass


class LabelConfig(Reading):
    scorer: Scoring | None = Field(
        default=None, description="Who ranks: a folder, a hub name, file.py:function or chat:MODEL"
    )
    data: Data | None = Field(default=None, description="The prompts; those of sft.data")
    prompts: int = Field(default=2000, gt=0, description="The most prompts to label")
    samples_per_prompt: int = Field(default=4, gt=1, description="Answers sampled for each prompt")
    max_length: int | None = Field(default=None, gt=1, description="Tokens of prompt and answer together")
    max_new_tokens: int | None = Field(default=None, gt=0, description="Tokens per answer; from the data")
    temperature: float = Field(default=1.0, gt=0, description="Sampling temperature")
    flip: float = Field(
        default=0.0, ge=0, lt=0.5, description="Share of pairs reversed, to simulate label noise"
    )


class RewardConfig(SupervisedConfig):
    data: Data | None = Field(default=None, description="Preference pairs; the run's labels")
    epochs: float | None = Field(default=None, gt=0, description="Passes over the data; one")
    batch_size: int = Field(default=16, gt=0, description="Pairs per update; a prompt's pairs stay together")
    calibration_prompts: int = Field(
        default=64, ge=0, description="SFT answers sampled to set the zero point"
    )


class AlignmentConfig(Reading):
    """What the stages that end with a verdict have in common."""

    data: Data | None = Field(
        default=None, description="The prompts; those of the reward data, else of sft.data"
    )
    reward: Scoring | None = Field(
        default=None, description="A scorer, or a weighted list; ppo.reward, else the run's reward model"
    )
    judge: Scoring | None = Field(
        default=None, description="A scorer that is not trained for; ppo.judge, else label.scorer"
    )
    max_length: int | None = Field(default=None, gt=1, description="Tokens of prompt and answer together")
    max_new_tokens: int | None = Field(
        default=None, gt=0, description="Tokens per answer; ppo.max_new_tokens, else from the data"
    )
    temperature: float = Field(default=1.0, gt=0, description="Sampling temperature, also in the verdict")
    learning_rate: float | None = Field(default=None, gt=0, description="Peak rate; lower for a larger model")
    lora: bool | None = Field(default=True, description="Train adapters only")
    guard: bool | None = Field(default=None, description="Stop on collapse, and keep the best model; true")
    kl_budget: float | None = Field(
        default=None, gt=0, description="Nats per answer at which to stop; 20 with the guard"
    )
    pretrain_weight: float | None = Field(
        default=None, ge=0, description="Of the pretraining loss mixed in, or 0 to only measure it; neither"
    )
    pretrain_data: Data | None = Field(default=None, description="The text for that; pretrain.data")
    test_prompts: int = Field(default=128, ge=0, description="The most held-out prompts in the verdict")
    best_of: int | None = Field(
        default=None, gt=0, description="SFT answers that the reward picks from, as a baseline; 4"
    )


class OnPolicyConfig(AlignmentConfig):
    episodes: int = Field(default=1024, gt=0, description="Answers to sample and learn from, in all")
    steps: int | None = Field(
        default=None, gt=0, description="Batches of episodes; when set, it decides instead"
    )
    batch_size: int = Field(default=32, gt=0, description="Episodes per update")
    epochs: int = Field(default=2, gt=0, description="Passes over one batch of episodes")
    samples_per_prompt: int = Field(default=1, gt=0, description="Episodes that share one prompt")
    kl_weight: float | None = Field(
        default=None, ge=0, description="Cost of a nat of KL, in standard deviations of reward; adapted"
    )
    kl_target: float | None = Field(
        default=None, gt=0, description="Nats per answer to adapt kl_weight to; 8, unless that is set"
    )
    unfinished_penalty: float | None = Field(
        default=None,
        ge=0,
        description="Cost of a cut-off answer, in the same unit; 1, or 0 without a chat template",
    )
    clip: float = Field(default=0.2, gt=0, description="Clip range of the losses")

    @model_validator(mode="after")
    def _whole_groups(self) -> Self:
        if self.batch_size % self.samples_per_prompt:
            raise ValueError("batch_size must be a multiple of samples_per_prompt")
        return self

    @property
    def rounds(self) -> int:
        return self.steps or -(-self.episodes // self.batch_size)


class PpoConfig(OnPolicyConfig):
    gae_lambda: float = Field(
        default=0.95, ge=0, le=1, description="Lambda of generalised advantage estimation"
    )


class GrpoConfig(OnPolicyConfig):
    data: Data | None = Field(default=None, description="The prompts; those that PPO would take")
    samples_per_prompt: int = Field(default=4, gt=1, description="Episodes that share one prompt")


class DpoConfig(AlignmentConfig, SupervisedConfig):
    data: Data | None = Field(default=None, description="Preference pairs; those of the reward stage")
    epochs: float | None = Field(default=None, gt=0, description="Passes over the data; one")
    batch_size: int = Field(default=16, gt=0, description="Pairs per update; a prompt's pairs stay together")
    beta: float = Field(default=0.1, gt=0, description="Cost of a nat of KL, in log-odds of being preferred")


class FinetuneConfig(SupervisedConfig):
    data: Data | None = Field(default=None, description="Texts, pairs of texts or choices, with their labels")
    task: TaskKind | None = Field(
        default=None, description="classification, entailment, similarity or multiple-choice; from the data"
    )
    epochs: float = Field(default=3.0, gt=0, description="Passes over the data")
    batch_size: int = Field(default=32, gt=0, description="Records per update")
    max_length: int | None = Field(
        default=None, ge=8, description="Tokens per sequence; the context, up to 512"
    )
    lm_weight: float = Field(default=0.5, ge=0, description="Of the auxiliary language-model loss")
    pretrained: bool = Field(
        default=True, description="False keeps the model's shape and forgets its weights"
    )

    @model_validator(mode="after")
    def _something_to_adapt(self) -> Self:
        if self.lora and not self.pretrained:
            raise ValueError("adapters on random weights learn little. Set finetune.lora=false")
        return self


class TranslateConfig(OptimizationConfig):
    data: Data | None = Field(
        default=None, description="Two files of aligned lines, source first, or a table"
    )
    epochs: float = Field(default=8.0, gt=0, description="Passes over the data")
    batch_size: int = Field(default=128, gt=0, description="Sentence pairs per update")
    max_length: int = Field(default=256, gt=1, le=8192, description="Tokens per sentence")
    learning_rate: float | None = Field(default=None, gt=0, description="Muon's peak rate; 0.01")
    warmup: int = Field(default=200, gt=0, description="Updates before the rate falls as the inverse root")
    size: int = Field(default=3, gt=0, le=64, description="Layers of the encoder, and of the decoder")
    width: int = Field(default=256, gt=0, le=8192, multiple_of=64, description="Of each layer")
    vocab_size: int | None = Field(
        default=None, ge=300, description="Tokens of both languages; from the data"
    )
    dropout: float = Field(default=0.2, ge=0, lt=1, description="Share of units left out in training")
    label_smoothing: float = Field(
        default=0.1, ge=0, lt=1, description="A target's weight that all tokens share"
    )
    beams: int = Field(default=4, gt=0, le=64, description="Of the search for a translation")


class Feedback(Section):
    """The files made of a run's judgements. The runner fills this in; it is no key."""

    pairs: str | None = None
    chats: str | None = None
    used: int = 0  # lines of the log
    waiting: int = 0


class Recipe(Section):
    model: str | None = Field(default=None, description="Hub name or folder to start from; from scratch")
    about: str | None = Field(default=None, description="What to tell someone who chats with the result")
    seed: int = Field(
        default=0, ge=0, lt=2**32, description="Seed of initialisation, data order and sampling"
    )
    held_out: float = Field(default=0.1, ge=0, lt=1, description="Share of prompts that no stage trains on")
    device: Device = Field(default="auto", description="auto, cpu, cuda or mps")
    precision: Precision = Field(default="auto", description="auto, fp32 or bf16")
    gradient_checkpointing: bool = Field(default=False, description="Recompute activations to save memory")
    zero: int = Field(default=0, description="How processes share training: 0 is DDP, 2 and 3 are ZeRO")
    checkpoint_minutes: float = Field(default=5.0, ge=0, description="Time between checkpoints")
    track: list[Literal["tensorboard", "wandb", "mlflow"]] | None = Field(
        default=None, description="Any of tensorboard, wandb and mlflow, to send metrics to; none"
    )
    align: list[Literal["ppo", "dpo", "grpo"]] | None = Field(
        default=None, description="Any of ppo, dpo and grpo; ppo, and one whose data or reward is set"
    )
    lora: LoraConfig = Field(default_factory=LoraConfig)
    pretrain: PretrainConfig = Field(default_factory=PretrainConfig)
    sft: SftConfig = Field(default_factory=SftConfig)
    label: LabelConfig = Field(default_factory=LabelConfig)
    reward: RewardConfig = Field(default_factory=RewardConfig)
    ppo: PpoConfig = Field(default_factory=PpoConfig)
    dpo: DpoConfig = Field(default_factory=DpoConfig)
    grpo: GrpoConfig = Field(default_factory=GrpoConfig)
    finetune: FinetuneConfig = Field(default_factory=FinetuneConfig)
    translate: TranslateConfig = Field(default_factory=TranslateConfig)
    feedback: Feedback = Field(default_factory=Feedback, exclude=True)

    @property
    def methods(self) -> list[str]:
        """The aligning stages that are wanted. They run if they have their input."""
        named = [stage for stage in ALIGNING[1:] if getattr(self, stage).data or getattr(self, stage).reward]
        return list(self.align) if self.align else ["ppo", *named]

    def keys_of(self, stage: str) -> Any:
        """A stage's keys. DPO and GRPO take these from PPO, so that the three can be compared."""
        own, lent = getattr(self, stage), ("reward", "judge", "max_new_tokens") if stage in ALIGNING else ()
        return own.model_copy(update={key: getattr(own, key) or getattr(self.ppo, key) for key in lent})

    def data_of(self, stage: str) -> list[Source]:
        """A stage's sources. Those that it takes from another stage are read as that stage reads them."""
        own = getattr(self, stage)
        for section in (getattr(self, name) for name in (stage, *_LENDERS.get(stage, ()))):
            if section.data:
                return list(own.sources(section.sources(section.data)))
        return []

    def feedback_of(self, stage: str) -> list[Source]:
        files = {"sft": self.feedback.chats, "reward": self.feedback.pairs, "dpo": self.feedback.pairs}
        return [Source(path=path, encoding="utf-8")] if (path := files.get(stage)) else []

    def prompts_of(self, stage: str) -> list[Source]:
        """An aligning stage's prompts. DPO needs them only for its guard and its verdict."""
        return self.data_of("ppo" if stage == "dpo" and (self.ppo.data or not self.dpo.data) else stage)

    def mixed_text_of(self, stage: str) -> list[Source]:
        """The pretraining text that an aligning stage mixes in or measures."""
        own = getattr(self, stage)
        text = Reading().sources(own.pretrain_data) or self.data_of("pretrain")
        return [] if own.pretrain_weight is None else text

    @field_validator("track", "align", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [name.strip() for name in value.strip("[]").split(",")] if isinstance(value, str) else value

    @field_validator("zero")
    @classmethod
    def _known_zero(cls, value: int) -> int:
        if value not in (0, 2, 3):
            raise ValueError("it must be 0, 2 or 3")
        return value

    @model_validator(mode="after")
    def _text_to_mix(self) -> Self:
        for stage in ALIGNING:
            own = getattr(self, stage)
            if own.pretrain_weight is not None and not self.mixed_text_of(stage):
                raise ValueError(f"{stage}.pretrain_weight needs text. Set {stage}.pretrain_data")
            if own.pretrain_data and own.pretrain_weight is None:
                raise ValueError(f"{stage}.pretrain_data needs {stage}.pretrain_weight. Try 0.1")
        return self

    @model_validator(mode="after")
    def _known_columns(self) -> Self:
        for stage in CHAIN:
            if any(own.columns and (own.columns.label or own.columns.choices) for own in self.data_of(stage)):
                raise ValueError(f"columns.label and columns.choices are for finetune, and not for {stage}")
        return self

    @model_validator(mode="after")
    def _one_starting_point(self) -> Self:
        shaping = [key for key in ("size", "vocab_size", "architecture") if getattr(self.pretrain, key)]
        if self.model and shaping:
            raise ValueError(
                f"pretrain.{shaping[0]} shapes a new model, but model= names an existing one. "
                "Set one or the other to null"
            )
        if self.model and self.translate.data:
            raise ValueError("translate trains a new model, but model= names an existing one. Set model=null")
        if self.pretrain.size and self.pretrain.architecture in GPT2_SIZES:
            raise ValueError(
                f"{self.pretrain.architecture} has its own size. Set pretrain.size=null, or "
                "pretrain.architecture=gpt2"
            )
        if self.pretrain.lora and not self.model:
            raise ValueError("pretrain.lora needs a model to continue. Set model=, or pretrain.lora=false")
        return self


def describe_keys(section: type[BaseModel] = Recipe, prefix: str = "") -> dict[str, tuple[object, str]]:
    """Each dotted key, with its default and its meaning."""
    keys: dict[str, tuple[object, str]] = {}
    for name, field in section.model_fields.items():
        if field.exclude:
            continue
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            keys |= describe_keys(field.annotation, f"{name}.")
        else:
            keys[prefix + name] = (field.default, field.description or "")
    return keys
