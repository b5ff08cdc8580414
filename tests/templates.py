"""Tiny tokenizers with the real chat templates that TRL ships."""

import functools
import re
from importlib.resources import files

import tiny
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

FOLDER = files("trl") / "chat_templates"
NAMES = sorted(path.name.removesuffix(".jinja") for path in FOLDER.iterdir() if path.name.endswith(".jinja"))

# What the families' tokenizers have a token for.
_TOKEN = re.compile(
    r"<\|[\w\"]+\|>|<｜[\w▁]+｜>|<\|\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]"
    r"|</?(?:start_of_turn|end_of_turn|end_of_utterance|think|tool_call|tool_response|assistant)>"
)
# Some templates put their tokens' names together from parts.
_ASSEMBLED = [
    "</s>",
    "<|START_OF_TURN_TOKEN|>",
    "<|system|>",
    "<|user|>",
    "<|assistant|>",
    "<｜User｜>",
    "<｜Assistant｜>",
]

# The token with which each family's models end a turn. The first name that fits counts.
_ENDS = {
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek": "<｜end▁of▁sentence｜>",
    "(diffusion_gemma|gemma4)": "<turn|>",
    "gemma": "<end_of_turn>",
    "glm": "<|user|>",
    "gptoss": "<|return|>",
    "(idefics|smolvlm)": "<end_of_utterance>",
    "inkling": "<|content_model_end_sampling|>",
    "laguna": "</assistant>",
    "llama3": "<|eot_id|>",
    "muse": "<|eot|>",
    "(phi3|phi4_mini)": "<|end|>",
    "olmo3_instruct.*_training": "<|im_end|>",
    "llava": "</s>",
    "(mistral|olmo3|tinyllama)": "<|endoftext|>",
    "": "<|im_end|>",
}


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def end_of_turn(name):
    return next(end for pattern, end in _ENDS.items() if re.match(pattern, name))


@functools.cache
def _untemplated():
    return tiny.tokenizer(chat=False).backend_tokenizer.to_str()


def tokenizer(name, template=None):
    template = template or source(name)
    fast_tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_untemplated()), eos_token="<|endoftext|>", bos_token="<s>"
    )
    names = sorted({*_TOKEN.findall(template), *_ASSEMBLED})
    # As in DeepSeek's and Qwen's tokenizers, some are added tokens without being special.
    fast_tokenizer.add_tokens([name for name in names if name.startswith(("<｜", "<t", "</t"))])
    fast_tokenizer.add_tokens(
        [name for name in names if name not in fast_tokenizer.get_vocab()], special_tokens=True
    )
    fast_tokenizer.chat_template = template
    return fast_tokenizer
