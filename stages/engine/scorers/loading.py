"""Loading any scorer by its name. Only a scorer that is a local model imports torch."""

from collections.abc import Sequence
from pathlib import Path

lazy import torch
lazy from transformers import AutoModelForSequenceClassification

from trueup.configs.schema import Precision
from trueup.configs.scorers import Term, parse_scorer
from trueup.stages.engine.runtime.hub import model_folder
from trueup.stages.engine.scorers.base import Scorer, ScorerPart
from trueup.stages.engine.scorers.checks import Check
from trueup.stages.engine.scorers.function import load_function
from trueup.stages.engine.scorers.llm_judge import ChatJudge
lazy from trueup.stages.engine.modeling.inference_copy import inference_copy
lazy from trueup.stages.engine.modeling.loading import as_network, load_pretrained
lazy from trueup.stages.engine.runtime.device import pick_device
lazy from trueup.stages.engine.scorers.classifier import Classifier
lazy from trueup.stages.engine.scorers.local_judge import LocalJudge
lazy from trueup.stages.engine.scorers.reward_model import RewardModel
lazy from trueup.stages.engine.scorers.server_judge import ServerJudge


def open_scorer(
    terms: Sequence[Term], device: torch.device | None = None, precision: Precision = "auto"
) -> Scorer:
    """Load the weighted sum of the terms. Without a `device`, models go on the best one available."""
    return Scorer([(term.weight, _load_part(term, device, precision)) for term in terms])


def _load_part(term: Term, device: torch.device | None, precision: Precision) -> ScorerPart:
    name = parse_scorer(term.path)
    if name.kind == "function":
        return load_function(term.path)
    if name.kind == "check":
        return Check(name.source, name.column)
    if name.url:
        return ChatJudge(ServerJudge(name.source, name.url), term.question)
    folder = model_folder(name.source, "scorer")
    device = device or pick_device("auto")
    if name.kind == "chat_judge":
        return ChatJudge(LocalJudge(folder, device, precision), term.question)
    return load_scoring_model(folder, device, precision)


def load_scoring_model(folder: Path, device: torch.device, precision: Precision) -> RewardModel | Classifier:
    """Load a sequence classification model, as trueup's reward model if trueup trained it."""
    model, tokenizer = load_pretrained(AutoModelForSequenceClassification, folder)
    # Only for trueup's reward models is it known at which token the head was trained. Any other model
    # goes through its stock forward, which chooses that token itself.
    if hasattr(model.config, "reward_offset"):
        network = as_network(model, tokenizer, device, precision, folder)
        return RewardModel(inference_copy(network))
    return Classifier(model.to(device).eval(), tokenizer, folder)
