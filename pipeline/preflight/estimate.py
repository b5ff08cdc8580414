"""`run --dry-run`: each stage's time, memory and disk, from its tokens and a benchmark on this device."""

import copy
import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from trueup.configs.schema import Recipe
from trueup.configs.stage_specs import SPECS
from trueup.data.chat.codec import codec_for_training
from trueup.data.stats import Report
from trueup.pipeline.preflight.microbench import measure_token_costs, seconds_of, shallow_model
from trueup.pipeline.preflight.preview import Outline
from trueup.pipeline.preflight.workload import trained_records, workload_of
from trueup.pipeline.run.fingerprints import Step
from trueup.pipeline.run.formatting import duration
from trueup.stages import translate
from trueup.stages.engine.generation.sampler import rows_that_fit
from trueup.stages.engine.modeling.loading import as_network, as_translator
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.runtime.console import say
from trueup.stages.engine.runtime.device import pick_device
from trueup.stages.engine.training import supervised

# This factor covers what a benchmark of two layers leaves out: the optimizer, and cache misses on weights.
OVERHEAD = 1.25
TOKENISED_PER_SECOND = 500_000
PROCESS_BYTES = 0.7e9  # the memory of Python and the libraries
FP32_BYTES = 4
TRAINED_WEIGHT_BYTES = 4 * FP32_BYTES  # the weight, its gradient and Adam's two moments


@dataclass(frozen=True)
class Estimate:
    seconds: float
    memory_bytes: float
    disk_bytes: float


def print_estimates(
    recipe: Recipe, due: list[Step], outline: Outline | None, reports: dict[str, Report]
) -> None:
    estimates = estimate_steps(recipe, due, outline, reports)
    say("Estimates for one process on this machine")
    for stage, estimate in estimates.items():
        say(
            f"  {stage:<8} {duration(estimate.seconds):>8}{estimate.memory_bytes / 1e9:>7.1f} GB of memory"
            f"{estimate.disk_bytes / 1e6:>8,.0f} MB of disk"
        )
    total_seconds = sum(estimate.seconds for estimate in estimates.values())
    say(f"  {'in all':<9}{duration(total_seconds):>8}")


def estimate_steps(
    recipe: Recipe, due: list[Step], outline: Outline | None, reports: dict[str, Report]
) -> dict[str, Estimate]:
    estimates = {}
    decoder_steps = [step for step in due if step.stage != "translate"]
    if decoder_steps and outline:
        shallow, full_size = _networks(recipe, outline)
        for step in decoder_steps:
            estimates[step.stage] = _estimate_decoder(
                recipe, step, reports.get(step.stage), shallow, full_size
            )
    if "translate" in reports:
        estimates["translate"] = _estimate_translator(recipe, reports["translate"])
    return estimates


def _networks(recipe: Recipe, outline: Outline) -> tuple[Network, Network]:
    """A model of two layers to run, and one of the full size that has no weights and is only measured."""
    tokenizer = codec_for_training(outline.tokenizer, chats=recipe.enables("sft")).tokenizer
    device = pick_device(recipe.device)
    shallow = as_network(shallow_model(outline.config), tokenizer, device, recipe.precision)
    with torch.device("meta"):
        full_size = AutoModelForCausalLM.from_config(
            copy.deepcopy(outline.config), attn_implementation="eager", trust_remote_code=False
        )
    return shallow, replace(shallow, model=full_size)


def _estimate_decoder(
    recipe: Recipe, step: Step, report: Report | None, shallow: Network, full_size: Network
) -> Estimate:
    spec = SPECS[step.stage]
    layers = full_size.model.config.num_hidden_layers
    parameters = full_size.parameter_count
    only_samples = step.stage == "label"
    uses_lora = not only_samples and supervised.uses_lora(recipe, step.stage, parameters)

    workload = workload_of(recipe, step, report, full_size)
    sequence_length = round(workload.sequence_length)
    tokens_per_forward = min(workload.tokens_per_step or math.inf, shallow.budget_for(layers))
    costs = measure_token_costs(
        shallow,
        layers=layers,
        sequence_length=max(sequence_length, 2),
        tokens_per_forward=int(tokens_per_forward),
        decode_rows=min(workload.decode_rows, rows_that_fit(full_size, sequence_length)),
        lora_rank=recipe.lora.rank if uses_lora else None,
    )
    compute_seconds = (
        workload.read * costs.read
        + workload.trained * costs.train
        + workload.decoded * (costs.decode + costs.read_logits)
        + workload.read_with_logits * costs.read_logits
        + workload.trained_with_logits * costs.train_logits
    )
    seconds = OVERHEAD * compute_seconds + _setup_seconds(step, report, parameters)

    bytes_per_parameter = FP32_BYTES if uses_lora or only_samples else TRAINED_WEIGHT_BYTES
    # Sampling takes a copy of the model in the compute precision. Aligning adds a reference and a scorer.
    if spec.aligning:
        bytes_per_parameter += 3 * shallow.dtype.itemsize
    elif only_samples:
        bytes_per_parameter += shallow.dtype.itemsize
    activations_per_token = shallow.activation_bytes * layers * shallow.dtype.itemsize / FP32_BYTES
    activation_bytes = max(tokens_per_forward, workload.sequence_length) * activations_per_token
    memory_bytes = PROCESS_BYTES + bytes_per_parameter * parameters + activation_bytes

    # The label stage writes text, at about 8 bytes for each sampled token, and the others write a model.
    disk_bytes = 8 * workload.decoded if only_samples else FP32_BYTES * parameters
    return Estimate(seconds, memory_bytes, disk_bytes)


def _setup_seconds(step: Step, report: Report | None, parameters: int) -> float:
    """The time to load and save the model, and to tokenise the data."""
    seconds = 0.5 + 2e-8 * parameters
    if report and not SPECS[step.stage].on_policy:
        seconds += report.facts.get("tokens", 0) / TOKENISED_PER_SECOND + len(report.examples) * 3e-4
    return seconds


def _estimate_translator(recipe: Recipe, report: Report) -> Estimate:
    """An encoder-decoder is benchmarked whole, on as many pairs of the mean length as one forward takes."""
    config = recipe.translate
    model = translate.new_model(recipe, report.tokenizer)
    network = as_translator(model, report.tokenizer, pick_device(recipe.device), recipe.precision)
    model.train()
    tokens_per_pair = report.facts["tokens_per_record"]
    pairs_per_forward = min(math.ceil(network.token_budget / tokens_per_pair), config.batch_size)
    token_ids = np.ones(round(tokens_per_pair / 2), np.int32)
    batch = [translate.Sentence(token_ids, token_ids)] * pairs_per_forward

    def forward_and_backward() -> torch.Tensor:
        loss = translate.smoothed_loss(network, batch, config.label_smoothing)["loss"]
        loss.backward()
        return loss

    seconds_per_pair = seconds_of(forward_and_backward) / pairs_per_forward
    # Beam search on a held-out sentence costs about as much as training on one pair for each beam.
    held_out = min(report.facts["records"] * recipe.held_out, translate.MAX_HELD_OUT)
    pairs = trained_records(config, report) + held_out * config.beams
    activation_bytes = pairs_per_forward * tokens_per_pair * network.activation_bytes * config.size
    return Estimate(
        seconds=OVERHEAD * seconds_per_pair * pairs,
        memory_bytes=PROCESS_BYTES + TRAINED_WEIGHT_BYTES * network.parameter_count + activation_bytes,
        disk_bytes=FP32_BYTES * network.parameter_count,
    )
