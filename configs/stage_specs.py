"""The table of stages. The recipe's sections, the plan, the checks and the commands are all made from it.

To add an aligning method, write `stages/NAME.py` with a `run(job)` function, add its config class to
`stage_configs.py`, and add a row here after the other aligning methods.

`trueup --help` reads this table, so this module must stay quick to import.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

lazy from trueup.configs import stage_configs

# The kinds of data that are read as prompts with their answers.
ExampleKind = Literal["sft", "preference", "prompts"]
# These are also the choices of `trueup data check --kind`.
DataKind = Literal["text", "finetune", "translate"] | ExampleKind
# Written out in the dataclass, this annotation would resolve the lazy import. An alias stays unevaluated.
type ConfigClassGetter = Callable[[], type[stage_configs.StageConfig]]


@dataclass(frozen=True, kw_only=True)
class StageSpec:
    """All that the pipeline knows about a stage.

    Attributes:
        name: The name of its command, its recipe section, its folder and its module in `trueup.stages`.
        title: Its name in a sentence or a heading.
        help: The help line of its command.
        config_class: Returns the class of its keys. It is a function so that pydantic loads only on use.
        data_kind: What its `data` key holds.
        enabled_by: The stage has its input when any of these keys is set.
        needs: Completes the message "NAME needs ..." for when none of them is.
        borrows_data_from: Without a `data` key, it reads the data of the first of these that has some.
        starts_from: It starts from the model of the first of these that runs, or else from `model`.
            A stage with none of them can make a new model.
        makes_policy: Its result is a language model that one can chat with.
        aligning: It is a choice of `align`, and ends by comparing its policy with the SFT model.
        on_policy: It trains on rollouts that it samples and scores as it goes.
        standalone: It makes no chat model, and no stage is built on it.
    """

    name: str
    title: str
    help: str
    config_class: ConfigClassGetter
    data_kind: DataKind
    enabled_by: tuple[str, ...]
    needs: str
    borrows_data_from: tuple[str, ...] = ()
    starts_from: tuple[str, ...] = ("sft", "pretrain")
    makes_policy: bool = False
    aligning: bool = False
    on_policy: bool = False
    standalone: bool = False

    @property
    def example_kind(self) -> ExampleKind | None:
        """The kind to give to `read_examples`, or None if the stage reads a corpus or labelled texts."""
        match self.data_kind:
            case "sft" | "preference" | "prompts":
                return self.data_kind
        return None

    @property
    def learns_answers(self) -> bool:
        """Whether the policy is trained on answers from the data, and so on any reasoning in them."""
        return self.makes_policy and self.data_kind in ("sft", "preference")


# Any of these gives a run preference pairs, and so a reward model. `feedback` holds people's judgements.
_PAIR_KEYS = ("reward.data", "label.scorer", "feedback.pairs")

# In the order in which a run goes through them.
_ROWS = (
    StageSpec(
        name="pretrain",
        title="Pretraining",
        help="Train a tokenizer and a new model on text, or continue to pretrain a given model.",
        config_class=lambda: stage_configs.PretrainConfig,
        data_kind="text",
        enabled_by=("pretrain.data",),
        needs="text: set pretrain.data",
        starts_from=(),
        makes_policy=True,
    ),
    StageSpec(
        name="sft",
        title="SFT",
        help="Fine-tune the model on example chats (supervised fine-tuning).",
        config_class=lambda: stage_configs.SftConfig,
        data_kind="sft",
        enabled_by=("sft.data", "feedback.chats"),
        needs="chats: set sft.data",
        starts_from=("pretrain",),
        makes_policy=True,
    ),
    StageSpec(
        name="label",
        title="Labelling",
        help="Sample answers and let a scorer rank them into preference pairs.",
        config_class=lambda: stage_configs.LabelConfig,
        data_kind="prompts",
        enabled_by=("label.scorer",),
        needs="a scorer: set label.scorer",
        borrows_data_from=("sft",),
    ),
    StageSpec(
        name="reward",
        title="Reward model",
        help="Train a reward model on preference pairs.",
        config_class=lambda: stage_configs.RewardConfig,
        data_kind="preference",
        enabled_by=_PAIR_KEYS,
        needs="pairs: set reward.data, or label.scorer to make some",
    ),
    StageSpec(
        name="ppo",
        title="PPO",
        help="Optimise the model for a reward with PPO. The result is compared with the SFT model.",
        config_class=lambda: stage_configs.PpoConfig,
        data_kind="prompts",
        enabled_by=("ppo.reward", *_PAIR_KEYS),
        needs="a reward: set ppo.reward, or reward.data to train one",
        borrows_data_from=("reward", "label", "sft"),
        makes_policy=True,
        aligning=True,
        on_policy=True,
    ),
    StageSpec(
        name="dpo",
        title="DPO",
        help="Train the model on preference pairs with DPO. The result is compared with the SFT model.",
        config_class=lambda: stage_configs.DpoConfig,
        data_kind="preference",
        enabled_by=("dpo.data", *_PAIR_KEYS),
        needs="pairs: set dpo.data, or label.scorer to make some",
        borrows_data_from=("reward",),
        makes_policy=True,
        aligning=True,
    ),
    StageSpec(
        name="grpo",
        title="GRPO",
        help="Optimise the model for a reward with GRPO. The result is compared with the SFT model.",
        config_class=lambda: stage_configs.GrpoConfig,
        data_kind="prompts",
        enabled_by=("grpo.reward", "ppo.reward", *_PAIR_KEYS),
        needs="a reward: set grpo.reward, or reward.data to train one",
        borrows_data_from=("ppo", "reward", "label", "sft"),
        makes_policy=True,
        aligning=True,
        on_policy=True,
    ),
    StageSpec(
        name="finetune",
        title="Fine-tuning",
        help="Fine-tune the model with a new head for one labelled task, as GPT-1 did.",
        config_class=lambda: stage_configs.FinetuneConfig,
        data_kind="finetune",
        enabled_by=("finetune.data",),
        needs="labelled texts: set finetune.data",
        standalone=True,
    ),
    StageSpec(
        name="translate",
        title="Translation",
        help="Train an encoder-decoder to translate. 'trueup predict' then uses it.",
        config_class=lambda: stage_configs.TranslateConfig,
        data_kind="translate",
        enabled_by=("translate.data",),
        needs="sentences with their translations: set translate.data",
        starts_from=(),
        standalone=True,
    ),
)

SPECS = {spec.name: spec for spec in _ROWS}

STAGES = tuple(SPECS)
ALIGNING = tuple(spec.name for spec in _ROWS if spec.aligning)
STANDALONE = tuple(spec.name for spec in _ROWS if spec.standalone)
CHAIN = tuple(spec.name for spec in _ROWS if not spec.standalone)
POLICY_STAGES = tuple(spec.name for spec in _ROWS if spec.makes_policy)

# This method runs unless `align` names others. The others borrow its prompts, reward, judge and answer
# length, so that their results can be compared.
DEFAULT_METHOD = "ppo"
