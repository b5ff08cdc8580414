"""What a reward model's held-out metrics show to be wrong with it, and what would help."""

import math
from typing import NamedTuple

from trueup.pipeline.run.run_folder import Manifest
from trueup.pipeline.run.win_rates import Metrics

# If length decides this share of the pairs, length is taken to be what they are meant to teach.
INTENDED_LENGTH_BIAS = 0.9
# A policy is never far from these corruptions, so a reward model that was trained on them must reject them.
NEARBY_KINDS = ("empty", "cut_off", "doubled", "repeated_sentence")
MIN_NEARBY_PROBE_ACCURACY = 0.7
# The others it must only not favour. A reward model for style has no reason to mind an off-topic answer.
MIN_PROBE_ACCURACY = 0.4
# A bag of n-grams should not beat a language model by this much.
MAX_NGRAM_LEAD = 0.1
MIN_TRIPLES = 50
MAX_LABEL_NOISE = 0.25

CORRUPTION_TITLES = {
    "empty": "empty",
    "cut_off": "cut-off",
    "doubled": "doubled",
    "repeated_sentence": "repeating",
    "padded": "padded",
    "off_topic": "off-topic",
    "shuffled": "shuffled",
    "stuttering": "stuttering",
    "echo": "echoing",
}


class Fault(NamedTuple):
    description: str  # a clause about the reward model, as "it"
    remedies: list[str]


def reward_model_faults(manifest: Manifest) -> list[Fault]:
    """The faults, with the likeliest cause first. There are none if nothing was held out."""
    metrics = manifest["metrics"]
    if metrics.get("accuracy_margin") is None:
        return []
    faults = (
        _undertraining(metrics),
        _label_noise(metrics),
        _low_accuracy(manifest),
        _failed_probes(manifest),
    )
    return [fault for fault in faults if fault]


def _undertraining(metrics: Metrics) -> Fault | None:
    ngram_accuracy = metrics.get("ngram_accuracy") or 0
    if ngram_accuracy - metrics["accuracy"] <= max(MAX_NGRAM_LEAD, 2 * metrics["accuracy_margin"]):
        return None
    return Fault(
        f"it is undertrained: a simple n-gram model gets {ngram_accuracy:.1%} from the same pairs",
        ["train it for longer (reward.steps, reward.epochs), or try another reward.learning_rate"],
    )


def _label_noise(metrics: Metrics) -> Fault | None:
    triples = metrics.get("labelled_triples", 0)
    if triples < MIN_TRIPLES:
        return None
    # If each label is wrong with probability p, a triple is a cycle with probability p * (1 - p).
    cyclic_share = metrics["cyclic_triples"] / triples
    noise = 0.5 - math.sqrt(max(0.25 - cyclic_share, 0))
    if noise <= MAX_LABEL_NOISE:
        return None
    return Fault(
        f"its labels are noisy: {cyclic_share:.0%} of {triples:,} triples of answers go round in a circle, "
        f"as if {noise:.0%} of the labels were wrong",
        ["label the pairs more carefully, or with a better scorer (label.scorer, label.flip)"],
    )


def _low_accuracy(manifest: Manifest) -> Fault | None:
    metrics = manifest["metrics"]
    accuracy = metrics["accuracy"]
    length_accuracy = max(metrics["longer_wins_accuracy"], 1 - metrics["longer_wins_accuracy"])
    if accuracy - metrics["accuracy_margin"] <= 0.5:
        description = "it is not shown to be better than chance"
    elif accuracy <= length_accuracy < INTENDED_LENGTH_BIAS:
        description = f"it is no better than going by length alone, which gets {length_accuracy:.1%}"
    else:
        return None
    remedies = []
    if metrics["accuracy_margin"] > 0.08:
        remedies.append("hold out more pairs, to measure it better (held_out)")
    remedies += _more_training(manifest)
    remedies.append("look for flipped or contradicting pairs (trueup data check)")
    remedies.append("start from a larger model (model)")
    return Fault(description, remedies)


def _failed_probes(manifest: Manifest) -> Fault | None:
    failures = []
    for kind, probe in manifest["metrics"].get("corruptions", {}).items():
        least = MIN_NEARBY_PROBE_ACCURACY if probe["trained"] and kind in NEARBY_KINDS else MIN_PROBE_ACCURACY
        if probe["accuracy"] + probe["accuracy_margin"] < least:
            failures.append(f"its {CORRUPTION_TITLES[kind]} form only {probe['accuracy']:.0%} of the time")
    if not failures:
        return None
    weight = manifest["config"]["corruption_weight"]
    remedies = [f"raise reward.corruption_weight from {weight:g}", "add pairs in which such answers lose"]
    return Fault(
        f"it can be hacked: an answer beats {', and '.join(failures)}", remedies + _more_training(manifest)
    )


def _more_training(manifest: Manifest) -> list[str]:
    remedies = []
    if manifest["config"]["epochs"] < 1:
        remedies.append("train it for a whole epoch (reward.steps, reward.epochs)")
    training_pairs = manifest["data"].get("training pairs", 0)
    if training_pairs < 20_000:
        remedies.append(f"give it more than {training_pairs:,} pairs (reward.data, label.prompts)")
    return remedies
