"""Loading and saving stock Hugging Face folders."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    GenerationConfig,
)
from transformers.activations import NewGELUActivation

from trueup.configs.errors import UserError
from trueup.configs.schema import Precision
from trueup.data.chat.codec import ChatCodec
from trueup.data.chat.template_patches import scoring_template
from trueup.data.tokenizer import CONTINUATION_TEMPLATE, PAD, load_tokenizer
from trueup.stages.engine.modeling.compatibility import choose_forward
from trueup.stages.engine.modeling.network import HEADS, Network, head_of
from trueup.stages.engine.modeling.quiet import quiet_transformers
from trueup.stages.engine.runtime.device import pick_dtype, release_memory


@contextmanager
def _loading(folder: Path, kind: Any) -> Iterator[None]:
    """Turn transformers' failures to load into one message."""
    try:
        with quiet_transformers():
            yield
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(
            f"Cannot load {folder} with {kind.__name__}: {str(error).splitlines()[0]} "
            "Give a model of a stock transformers architecture that has this class, in safetensors."
        ) from None


def load_config_and_tokenizer(folder: Path) -> tuple[Any, Any]:
    """A language model's config and tokenizer, without its weights."""
    with _loading(folder, AutoModelForCausalLM):
        return AutoConfig.from_pretrained(folder, trust_remote_code=False), load_tokenizer(folder)


def load_pretrained(kind: Any, folder: Path, *, new_head: bool = False, **options: Any) -> tuple[Any, Any]:
    """A model in fp32 and its tokenizer. No code and no pickle in the folder is ever run."""
    with _loading(folder, kind):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False, **options)
        # A config may name an attention kernel to fetch from the hub, so the choice is never left to it.
        fused = getattr(kind._model_mapping.get(type(config), None), "_supports_sdpa", False)
        capped = getattr(config, "attn_logit_softcapping", None)
        model, report = kind.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            attn_implementation="sdpa" if fused and not capped else "eager",
            use_safetensors=True,
            use_kernels=False,  # by default, layers may be swapped for code that is fetched from the hub
            trust_remote_code=False,
            output_loading_info=True,
        )
        tokenizer = load_tokenizer(folder)
    missing = [name for name in report["missing_keys"] if not (new_head and name.partition(".")[0] in HEADS)]
    if missing:
        role = "a language model" if kind is AutoModelForCausalLM else "a reward model or classifier"
        raise UserError(
            f"{folder} lacks the weights {sorted(missing)[0]}, which would be random. Give {role}."
        )
    if len(tokenizer) > model.get_input_embeddings().weight.shape[0] and not new_head:
        raise UserError(f"The tokenizer in {folder} has more tokens than its model. Use the model's own.")
    return model, tokenizer


@quiet_transformers()
def as_network(
    model: Any, tokenizer: Any, device: torch.device, precision: Precision, folder: Path | None = None
) -> Network:
    """Move a loaded model to the device, and choose its precision and its forward pass."""
    # Eval mode throughout turns dropout off, which PPO's probability ratios need.
    model.to(device).eval()
    for name, module in list(model.named_modules()):
        if isinstance(module, NewGELUActivation):  # GPT-2's takes eight kernels, and this is the same in one
            model.set_submodule(name, nn.GELU("tanh"))
    dtype = pick_dtype(precision, device, model.config.hidden_size)
    network = Network(model, ChatCodec(tokenizer, eos_ids_of(model)), dtype, folder)
    choose_forward(network)
    release_memory()
    return network


def eos_ids_of(model: Any) -> list[int]:
    """The tokens at which transformers' `generate` would stop. A classifier has none."""
    eos = model.generation_config.eos_token_id if model.can_generate() else None
    if eos is None:
        return []
    return [eos] if isinstance(eos, int) else list(eos)


def as_translator(model: Any, tokenizer: Any, device: torch.device, precision: Precision) -> Network:
    """An encoder-decoder. It stays on the stock forward, in padded batches."""
    dtype = pick_dtype(precision, device, model.config.hidden_size)
    if device.type == "cpu":
        # On sentences, eager attention trains a quarter faster there than the fused kernel.
        model.set_attn_implementation("eager")
    return Network(model.to(device).eval(), ChatCodec(tokenizer), dtype)


def load_policy(folder: Path, device: torch.device, precision: Precision) -> Network:
    return as_network(*load_pretrained(AutoModelForCausalLM, folder), device, precision, folder)


def randomly_initialised_policy(folder: Path, device: torch.device, precision: Precision) -> Network:
    """A model with random weights, from its config and tokenizer."""
    config, tokenizer = load_config_and_tokenizer(folder)
    model = AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
    )
    return as_network(model, tokenizer, device, precision)


def save_config_and_tokenizer(network: Network, folder: Path) -> None:
    network.model.config.save_pretrained(folder)
    network.codec.tokenizer.save_pretrained(folder)


def new_reward_model(folder: Path, device: torch.device, precision: Precision) -> Network:
    """A language model's body under a scalar head that starts at zero."""
    model, tokenizer = load_pretrained(
        AutoModelForSequenceClassification, folder, new_head=True, num_labels=1
    )
    nn.init.zeros_(head_of(model).weight)
    # A stock head reads the last token that is not padding. So the template must stop at the end of the
    # turn, without the newline that usually follows, and padding must be another token.
    codec = ChatCodec(tokenizer)
    tokenizer.chat_template = scoring_template(tokenizer.get_chat_template(), codec.template.form)
    if tokenizer.pad_token_id is None or tokenizer.pad_token_id in codec.stop_tokens:
        tokenizer.add_special_tokens({"pad_token": PAD})
    fit_embeddings(model, tokenizer)
    model.config.pad_token_id = tokenizer.pad_token_id
    return as_network(model, tokenizer, device, precision, folder)


@quiet_transformers()
def save_model(network: Network, folder: Path) -> None:
    """Write a folder that plain transformers loads. Adapters must have been merged."""
    model = network.model
    codec = network.codec
    model.config.use_cache = True
    if model.can_generate():
        # Made anew, so that no top-k or repetition penalty is inherited that training never used.
        stops = sorted(codec.stop_tokens, key=lambda token: token != codec.end_of_turn)
        pad = stops[0] if codec.tokenizer.pad_token_id is None else codec.tokenizer.pad_token_id
        model.generation_config = GenerationConfig(
            bos_token_id=codec.tokenizer.bos_token_id, eos_token_id=stops, pad_token_id=pad
        )
    model.save_pretrained(folder)
    template = codec.tokenizer.chat_template
    if model.can_generate() and CONTINUATION_TEMPLATE in template:
        codec.tokenizer.chat_template = None  # other tools would take the model for one that chats
    codec.tokenizer.save_pretrained(folder)
    codec.tokenizer.chat_template = template


@quiet_transformers()
def save_plain(model: Any, tokenizer: Any, folder: Path) -> None:
    """Write a classifier or a translator, which reads plain text and has no template."""
    model.save_pretrained(folder)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)


@quiet_transformers()
def fit_embeddings(model: Any, tokenizer: Any) -> None:
    """Give the model an embedding for each of the tokenizer's tokens. New ones start at the mean."""
    known = model.get_input_embeddings().weight.shape[0]
    if len(tokenizer) > known:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
            layer.weight.data[known:] = layer.weight.data[:known].mean(0)
