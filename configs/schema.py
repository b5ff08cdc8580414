"""The recipe: the keys that all stages share, a section for each stage, and the rules between sections."""

import functools
import operator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, Field, create_model, field_validator, model_validator
from pydantic.fields import FieldInfo

from trueup.configs import stage_configs
from trueup.configs.sources import Reading, Section, Source
from trueup.configs.stage_configs import GPT2_SIZES, LegacyValue
from trueup.configs.stage_specs import ALIGNING, CHAIN, DEFAULT_METHOD, SPECS

Device = Literal["auto", "cpu", "cuda", "mps"]
Precision = Literal["auto", "fp32", "bf16"]
Tracker = Literal["tensorboard", "wandb", "mlflow"]
if TYPE_CHECKING:
    Method = str
else:
    Method = Literal[ALIGNING]

# An aligning method takes these keys from the default method unless it sets them itself.
_BORROWED_KEYS = ("reward", "judge", "max_new_tokens")


class LoraConfig(Section):
    rank: int = Field(default=16, gt=0, description="Rank of the LoRA adapters on every linear layer.")


class Feedback(Section):
    """The training files made from people's judgements. The runner fills this in, and users cannot set it."""

    pairs: str | None = None
    chats: str | None = None
    used: int = 0  # the number of lines of the log that the files were made from
    waiting: int = 0  # the number of later lines


class SharedKeys(Section):
    """The keys that belong to no single stage."""

    model: str | None = Field(
        default=None,
        description="The hub name or folder of the model to start from. Default: pretrain a new model.",
    )
    about: str | None = Field(
        default=None, description="A note that is shown to people who chat with the result. Default: none."
    )
    seed: int = Field(
        default=0, ge=0, lt=2**32, description="Random seed for initialisation, data order and sampling."
    )
    held_out: float = Field(
        default=0.1, ge=0, lt=1, description="Share of the prompts that no stage trains on."
    )
    device: Device = Field(
        default="auto", description="The device to train on: cuda, mps or cpu. auto takes the first present."
    )
    precision: Precision = Field(
        default="auto",
        description="Precision of matrix products: fp32 or bf16. auto takes bf16 where it is faster.",
    )
    gradient_checkpointing: bool = Field(
        default=False, description="Recompute activations in the backward pass, to save memory."
    )
    zero: int = Field(
        default=0,
        description="How several processes share training: 0 is DDP, and 2 and 3 are the stages of ZeRO.",
    )
    checkpoint_minutes: float = Field(default=5.0, ge=0, description="Minutes between checkpoints.")
    track: list[Tracker] | None = Field(
        default=None,
        description="The trackers to send metrics to: any of tensorboard, wandb and mlflow. Default: none.",
    )
    align: list[Method] | None = Field(
        default=None,
        description=f"The aligning methods to run: any of {', '.join(ALIGNING)}. "
        f"Default: {DEFAULT_METHOD}, and each method whose data or reward is set.",
    )
    lora: LoraConfig = Field(default_factory=LoraConfig)

    @field_validator("track", "align", mode="before")
    @classmethod
    def _split_at_commas(cls, value: Any) -> Any:
        if isinstance(value, str):
            return [name.strip() for name in value.strip("[]").split(",")]
        return value

    @field_validator("zero")
    @classmethod
    def _check_zero_stage(cls, value: int) -> int:
        if value not in (0, 2, 3):
            raise ValueError("it must be 0, 2 or 3")
        return value


if TYPE_CHECKING:

    class _StageSections(SharedKeys):
        """For mypy, the sections that code reads by name. A new method reads `job.config` instead."""

        pretrain: stage_configs.PretrainConfig
        sft: stage_configs.SftConfig
        label: stage_configs.LabelConfig
        reward: stage_configs.RewardConfig
        ppo: stage_configs.PpoConfig
        dpo: stage_configs.DpoConfig
        grpo: stage_configs.GrpoConfig
        finetune: stage_configs.FinetuneConfig
        translate: stage_configs.TranslateConfig

else:
    _StageSections = create_model(
        "_StageSections",
        __base__=SharedKeys,
        **{
            stage: (spec.config_class(), Field(default_factory=spec.config_class()))
            for stage, spec in SPECS.items()
        },
    )


class Recipe(_StageSections):
    """All the keys of a run. Each row of `SPECS` gives it a section, such as `recipe.ppo`."""

    feedback: Feedback = Field(default_factory=Feedback, exclude=True)

    @property
    def methods(self) -> list[str]:
        """The aligning stages that are wanted. Each runs if it has its input."""
        if self.align:
            return list(self.align)
        methods = [DEFAULT_METHOD]
        for stage in ALIGNING:
            config = getattr(self, stage)
            if stage != DEFAULT_METHOD and (config.data or config.reward):
                methods.append(stage)
        return methods

    def leaves_out(self, stage: str) -> bool:
        """Whether the stage is an aligning method that is not wanted."""
        return SPECS[stage].aligning and stage not in self.methods

    def enables(self, stage: str) -> bool:
        """Whether the stage has its input and is wanted, so that `trueup run` includes it."""
        has_input = any(operator.attrgetter(key)(self) for key in SPECS[stage].enabled_by)
        return has_input and not self.leaves_out(stage)

    def config_of(self, stage: str) -> Any:
        """A stage's config, with the keys that an aligning method borrows from PPO filled in."""
        config = getattr(self, stage)
        if not SPECS[stage].aligning:
            return config
        lender = getattr(self, DEFAULT_METHOD)
        borrowed = {key: getattr(lender, key) for key in _BORROWED_KEYS if not getattr(config, key)}
        return config.model_copy(update=borrowed)

    def data_of(self, stage: str) -> list[Source]:
        """A stage's sources. Borrowed ones are read with the lender's `columns` and `encoding` first."""
        config: stage_configs.StageConfig = getattr(self, stage)
        for name in (stage, *SPECS[stage].borrows_data_from):
            lender: stage_configs.StageConfig = getattr(self, name)
            if lender.data:
                return config.sources([*lender.sources(lender.data)])
        return []

    def feedback_of(self, stage: str) -> list[Source]:
        """The file of people's judgements that the stage learns from, if there is one."""
        paths = {"sft": self.feedback.chats, "preference": self.feedback.pairs}
        path = paths.get(SPECS[stage].data_kind)
        return [Source(path=path, encoding="utf-8")] if path else []

    def prompts_of(self, stage: str) -> list[Source]:
        """The prompts that a stage samples answers for.

        A method that learns from pairs, such as DPO, samples only for the guard and the final evaluation.
        It does so on PPO's prompts, unless it has data of its own and PPO has none.
        """
        spec = SPECS[stage]
        learns_from_pairs = spec.aligning and not spec.on_policy
        if learns_from_pairs and (getattr(self, DEFAULT_METHOD).data or not getattr(self, stage).data):
            return self.data_of(DEFAULT_METHOD)
        return self.data_of(stage)

    def mixed_text_of(self, stage: str) -> list[Source]:
        """The text for an aligning stage's pretraining loss (PPO-ptx). It is empty if that loss is off."""
        config = getattr(self, stage)
        if config.pretrain_weight is None:
            return []
        return Reading().sources(config.pretrain_data) or self.data_of("pretrain")

    @model_validator(mode="after")
    def _check_pretraining_loss(self) -> Self:
        for stage in ALIGNING:
            config = getattr(self, stage)
            if config.pretrain_weight is not None and not self.mixed_text_of(stage):
                raise ValueError(f"{stage}.pretrain_weight needs text. Set {stage}.pretrain_data")
            if config.pretrain_data and config.pretrain_weight is None:
                raise ValueError(f"{stage}.pretrain_data needs {stage}.pretrain_weight. Try 0.1")
        return self

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        for stage in CHAIN:
            for source in self.data_of(stage):
                if source.columns and (source.columns.label or source.columns.choices):
                    raise ValueError(
                        f"columns.label and columns.choices are for finetune, and not for {stage}"
                    )
        return self

    @model_validator(mode="after")
    def _check_starting_point(self) -> Self:
        new_model_keys = self.pretrain.new_model_keys
        if self.model and new_model_keys:
            raise ValueError(
                f"pretrain.{new_model_keys[0]} shapes a new model, but model= names an existing one. "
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


class KeyDescription(NamedTuple):
    default: object
    meaning: str


@functools.cache
def key_fields(section: type[BaseModel] = Recipe, prefix: str = "") -> dict[str, FieldInfo]:
    """The field of every dotted key that a user can set."""
    fields: dict[str, FieldInfo] = {}
    for name, field in section.model_fields.items():
        if field.exclude:
            continue
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            fields |= key_fields(field.annotation, f"{name}.")
        else:
            fields[prefix + name] = field
    return fields


def describe_keys() -> dict[str, KeyDescription]:
    """The default and the meaning of every dotted key."""
    return {
        key: KeyDescription(field.default, field.description or "") for key, field in key_fields().items()
    }


@functools.cache
def legacy_values() -> dict[str, object]:
    """The value of each dotted key that is marked with a `LegacyValue`."""
    return {
        key: mark.value
        for key, field in key_fields().items()
        for mark in field.metadata
        if isinstance(mark, LegacyValue)
    }


def is_legacy_value(key: str, value: object) -> bool:
    """Whether the setting is left out of fingerprints, because earlier releases behaved as if it were set."""
    return key in legacy_values() and legacy_values()[key] == value
