"""Making and loading tokenizers, and the templates and special tokens that the stages add to them."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
lazy from transformers import AutoTokenizer, PreTrainedTokenizerFast

from trueup.data.io.fields import END_OF_TEXT

TURN_START = "<|im_start|>"
TURN_END = "<|im_end|>"
PAD = "<|pad|>"

# This is Qwen2's pre-tokenizer pattern. llama.cpp knows it, which keeps GGUF export possible.
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# ChatML, which a base model is given when it is first trained on chats.
CHAT_TEMPLATE = (
    "{% for turn in messages %}"
    "{{ '<|im_start|>' + turn['role'] + '\\n' + turn['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# For a model that was never taught to chat: the answer simply continues the prompt.
CONTINUATION_TEMPLATE = (
    "{% for turn in messages %}{{ turn['content'] }}"
    "{% if turn['role'] == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
)


def train_tokenizer(documents: Iterable[str], vocab_size: int, context: int) -> Any:
    """Train a byte-level BPE, which can encode any text. `context` is the model's maximum length."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLIT_PATTERN), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT, TURN_START, TURN_END, PAD],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(documents, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END_OF_TEXT, pad_token=PAD, model_max_length=context
    )


def load_tokenizer(folder: Path) -> Any:
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def has_chat_template(tokenizer: Any) -> bool:
    return bool(tokenizer.chat_template) and CONTINUATION_TEMPLATE not in tokenizer.chat_template


def start_of_text(tokenizer: Any) -> list[int]:
    """The BOS token, for a tokenizer that puts one before plain text."""
    first_token = tokenizer("a")["input_ids"][0]
    return [first_token] if first_token == tokenizer.bos_token_id else []


def set_template(tokenizer: Any, template: str) -> None:
    """Give the tokenizer a chat template, which starts with BOS if its plain text does."""
    bos = "{{ bos_token }}" if start_of_text(tokenizer) else ""
    tokenizer.chat_template = bos + template


def add_chat_template(tokenizer: Any) -> list[int]:
    """Give a base model's tokenizer ChatML. Returns the ids of the start and end tokens of a turn."""
    tokenizer.add_tokens([TURN_START, TURN_END], special_tokens=True)
    set_template(tokenizer, CHAT_TEMPLATE)
    return list(tokenizer.convert_tokens_to_ids([TURN_START, TURN_END]))


def token_ids(tokenizer: Any, text: str) -> list[int]:
    """The text's token ids, without BOS or EOS added. A special token's name becomes that token."""
    backend = tokenizer.backend_tokenizer
    # The wrapper leaves its last call's settings on the backend.
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = False
    return list(backend.encode(text, add_special_tokens=False).ids)


def markup_tokens(tokenizer: Any) -> dict[int, str]:
    """The added tokens that are special or look like a tag. DeepSeek's turn tokens are not marked special."""
    return {
        index: token.content
        for index, token in tokenizer.added_tokens_decoder.items()
        if token.special or re.fullmatch(r"<.+>|\[.+\]", token.content)
    }
