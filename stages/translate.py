"""The Transformer of Vaswani et al. (2017): an encoder-decoder that learns to translate.

Where this departs from the paper: the default model is smaller, Muon trains its matrices, a batch holds a
fixed number of sentence pairs instead of tokens, and the last weights are saved without checkpoint averaging.
"""

import itertools
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from tokenizers import processors
from torch import Tensor
from transformers import GenerationConfig, MarianConfig, MarianMTModel

from trueup.configs.schema import Recipe
from trueup.configs.stage_configs import TranslateConfig
from trueup.data.formats.labelled import LabelledText, labelled_split_hash, read_labelled_texts
from trueup.data.io.cache import cached
from trueup.data.io.records import ReadStats
from trueup.data.splits import split_train_held_out
from trueup.data.tokenizer import load_tokenizer, train_tokenizer
from trueup.data.types import Tokens, nothing_usable
from trueup.stages.engine.generation.translation import sentence_ids, translator
from trueup.stages.engine.job import Job, Result
from trueup.stages.engine.metrics.text import translation_scores
from trueup.stages.engine.modeling.architectures import vocabulary_for
from trueup.stages.engine.modeling.forward import next_logprobs, padded
from trueup.stages.engine.modeling.loading import as_translator, save_plain
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.runtime.distributed import map_across_ranks
from trueup.stages.engine.training.batches import TrainingLength
from trueup.stages.engine.training.loop import Trainer
from trueup.stages.engine.training.optim import inverse_sqrt_schedule, scratch_optimizers

MAX_HELD_OUT = 1000
SAMPLES_KEPT = 3
MAX_TOKENIZER_PAIRS = 200_000
BATCHES_PER_POOL = 50  # this many are sorted by length together, so that little of a batch is padding


@dataclass(frozen=True, slots=True)
class Sentence:
    """The token ids of a sentence and of its translation."""

    source: Tokens
    target: Tokens

    @property
    def sequences(self) -> list[Tokens]:
        return [self.source, self.target]

    @property
    def terms(self) -> int:
        return len(self.target)


@dataclass(frozen=True)
class TranslationData:
    train: list[LabelledText]
    held_out: list[LabelledText]
    tokenizer: Any


def run(job: Job[TranslateConfig]) -> Result:
    config = job.config
    stats = ReadStats()
    data = prepare_data(job.recipe, read_labelled_texts(job.data, stats, labelled=False))
    tokenizer = data.tokenizer
    train = encode(data.train, tokenizer, config.max_length)
    held_out = [pair for pair in data.held_out[:MAX_HELD_OUT] if encode([pair], tokenizer, config.max_length)]
    counts = stats.dropped + Counter({"dropped: longer than max_length": len(data.train) - len(train)})
    if not train:
        raise nothing_usable(job.data, counts, "Add pairs, raise translate.max_length or lower held_out.")
    counts.update({"training pairs": len(train), "held-out pairs": len(held_out)})

    model = new_model(job.recipe, tokenizer)
    network = as_translator(model, tokenizer, job.accelerator.device, job.recipe.precision)
    lr = config.learning_rate
    length = TrainingLength.of(config, len(train))
    trainer = Trainer(
        job,
        network,
        scratch_optimizers(model, lr, network.dtype, sharded=job.sharded),
        length.steps,
        lr_schedule=partial(inverse_sqrt_schedule, warmup_steps=config.warmup),
    )
    model.train()  # This is the one stage with dropout, since it passes over little data many times.
    with trainer.running():
        for batch in trainer.remaining(batches_of_similar_length(train, config.batch_size, job.recipe.seed)):
            seed_dropout(job, trainer.step)
            trainer.update(batch, partial(smoothed_loss, smoothing=config.label_smoothing))
    model.eval()

    metrics = evaluate(job, network, held_out)
    if job.accelerator.is_main_process:
        save_plain(model, tokenizer, job.folder)
    derived = length.derived | {"learning_rate": lr, "vocab_size": len(tokenizer)}
    return Result(metrics | trainer.metrics, derived, counts, network.parameter_count)


def prepare_data(recipe: Recipe, pairs: list[LabelledText]) -> TranslationData:
    """Split the sentence pairs, and train the tokenizer on the training side. Previews call this too."""
    train, held_out = split_train_held_out(pairs, recipe.held_out, labelled_split_hash)
    return TranslationData(train, held_out, new_tokenizer(recipe, train))


def smoothed_loss(network: Network, sentences: list[Sentence], smoothing: float) -> dict[str, Tensor]:
    """Cross-entropy with label smoothing, which spreads `smoothing` of a target's weight over all tokens."""
    model = network.model
    start = [model.config.decoder_start_token_id]
    decoder_inputs = [np.r_[start, sentence.target[:-1]] for sentence in sentences]
    source_ids, source_mask = padded([sentence.source for sentence in sentences], network.device, "right")
    decoder_ids, decoder_mask = padded(decoder_inputs, network.device, "right")
    with network.autocast():
        output = model.base_model(source_ids, source_mask, decoder_ids, use_cache=False)
    hidden = output.last_hidden_state[decoder_mask.bool()].float()
    targets = np.concatenate([sentence.target for sentence in sentences])

    # Smoothing needs the mean log-probability of all tokens. That is the target's plus the mean logit minus
    # the target's logit, and this difference is linear in the hidden state, so no logits need be kept.
    head = model.get_output_embeddings().weight
    target_rows = head.index_select(0, torch.as_tensor(targets, device=network.device))
    logit_differences = (hidden * (head.mean(0) - target_rows)).sum()
    return {"loss": -next_logprobs(network, hidden, targets).sum() - smoothing * logit_differences}


def batches_of_similar_length(
    sentences: list[Sentence], batch_size: int, seed: int
) -> Iterator[list[Sentence]]:
    """Endless batches, in a new order each epoch."""
    rng = random.Random(seed)
    while True:
        batches: list[list[Sentence]] = []
        shuffled = rng.sample(sentences, len(sentences))
        for pool in itertools.batched(shuffled, BATCHES_PER_POOL * batch_size, strict=False):
            by_length = sorted(pool, key=lambda sentence: max(map(len, sentence.sequences)))
            batches += map(list, itertools.batched(by_length, batch_size, strict=False))
        yield from rng.sample(batches, len(batches))


def seed_dropout(job: Job, step: int) -> None:
    """Seed torch by the step's number, so that a resumed run drops out the same units."""
    rng = random.Random(f"{job.recipe.seed} {step} {job.accelerator.process_index}")
    torch.manual_seed(rng.getrandbits(32))


def evaluate(job: Job, network: Network, held_out: list[LabelledText]) -> dict[str, Any]:
    """BLEU and chrF on the held-out pairs, with a few sample translations."""
    if not held_out:
        return {"bleu": None, "chrf": None}
    sources = [pair.texts[0] for pair in held_out]
    references = [pair.label for pair in held_out]
    translations = map_across_ranks(job.accelerator, translator(network), sources)
    samples = [
        {"source": source, "reference": reference, "translation": translation}
        for source, reference, translation in zip(sources, references, translations, strict=True)
    ]
    return {**translation_scores(translations, references), "samples": samples[:SAMPLES_KEPT]}


def encode(pairs: list[LabelledText], tokenizer: Any, max_length: int) -> list[Sentence]:
    """Tokenise the pairs, and drop those that are too long: half a translation would teach omissions."""
    sources = sentence_ids(tokenizer, [pair.texts[0] for pair in pairs])
    targets = sentence_ids(tokenizer, [pair.label for pair in pairs])
    sentences = map(Sentence, sources, targets, strict=True)
    return [sentence for sentence in sentences if max(map(len, sentence.sequences)) <= max_length]


def new_tokenizer(recipe: Recipe, pairs: list[LabelledText]) -> Any:
    """One vocabulary for both languages. It is cached, so that a preview and the stage train it only once."""
    config = recipe.translate
    stride = len(pairs) // MAX_TOKENIZER_PAIRS + 1
    texts = [text for pair in pairs[::stride] for text in (*pair.texts, pair.label)]
    vocab_size = config.vocab_size or vocabulary_for(sum(len(text.encode()) for text in texts) + 1)

    def build(folder: Path) -> None:
        tokenizer = train_tokenizer(texts, vocab_size, config.max_length)
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            f"$A {tokenizer.eos_token}", special_tokens=[(tokenizer.eos_token, tokenizer.eos_token_id)]
        )
        tokenizer.save_pretrained(folder)

    digest = xxhash.xxh3_128_hexdigest(repr(texts).encode())
    return load_tokenizer(cached("translation-tokenizer", [digest, vocab_size, config.max_length], build))


def new_model(recipe: Recipe, tokenizer: Any) -> Any:
    """A randomly initialised Marian model, which is the paper's architecture in transformers."""
    config = recipe.translate
    heads = config.width // 64
    special_tokens = {
        "eos_token_id": tokenizer.eos_token_id,
        "forced_eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        "decoder_start_token_id": tokenizer.pad_token_id,
    }
    model = MarianMTModel(
        MarianConfig(
            vocab_size=len(tokenizer),
            d_model=config.width,
            max_position_embeddings=config.max_length,
            activation_function="relu",
            scale_embedding=True,
            dropout=config.dropout,
            encoder_layers=config.size,
            encoder_attention_heads=heads,
            encoder_ffn_dim=4 * config.width,
            decoder_layers=config.size,
            decoder_attention_heads=heads,
            decoder_ffn_dim=4 * config.width,
            **special_tokens,
        )
    )
    # After scaling by the square root of the width, a token's embedding is then as large as its position's.
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=config.width**-0.5)
    model.generation_config = GenerationConfig(
        num_beams=config.beams,
        max_length=config.max_length,
        early_stopping=config.beams > 1,
        **special_tokens,
    )
    return model
