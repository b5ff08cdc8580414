"""Writes an Ollama Modelfile.

Ollama's chat templates are Go templates, and a model's own is Jinja. So the Jinja template is rendered with
placeholder messages, and the text around the placeholders is put into a Go template.
"""

import json
import re
from contextlib import suppress

from jinja2 import TemplateError

lazy from trueup.data.chat.codec import ChatCodec
lazy from trueup.data.tokenizer import start_of_text

_PLACEHOLDER = "\ue000"  # No template contains this private-use character.
# Ollama's defaults would sample from a different distribution than the one that training measured.
_SAMPLING_PARAMETERS = {"repeat_penalty": 1, "top_k": 0, "top_p": 1, "temperature": 0.7}


def modelfile(codec: ChatCodec, gguf_name: str) -> str:
    """Return the Modelfile for a GGUF file that is in the same folder."""
    template = _go_template(codec) if codec.is_chat else "{{ .Prompt }}"
    stop_tokens = codec.tokenizer.convert_ids_to_tokens(sorted(codec.stop_tokens))
    lines = [f"FROM {_quoted(f'./{gguf_name}')}", f'TEMPLATE """{template}"""']
    lines += [f"PARAMETER stop {_quoted(token)}" for token in stop_tokens]
    lines += [f"PARAMETER {name} {value}" for name, value in _SAMPLING_PARAMETERS.items()]
    return "\n".join(lines) + "\n"


def _go_template(codec: ChatCodec) -> str:
    opening, after_user, after_assistant, generation_prompt = _text_around(codec, "user", "assistant", "user")
    with suppress(TemplateError, ValueError):  # Some templates refuse or drop a system prompt.
        before_system, after_system, _ = _text_around(codec, "system", "user")
        with_system = before_system + "{{ .System }}" + after_system
        opening = "{{ if .System }}" + with_system + "{{ else }}" + opening + "{{ end }}"
    # The text before a message depends on the role of the previous one, which `$last` holds.
    return "".join(
        [
            opening,
            '{{ $last := "" }}{{ range .Messages }}{{ if ne .Role "system" }}',
            '{{ if eq $last "user" }}' + after_user,
            '{{ else if eq $last "assistant" }}' + after_assistant,
            "{{ end }}{{ .Content }}{{ $last = .Role }}{{ end }}{{ end }}",
            '{{ if eq $last "user" }}' + generation_prompt + "{{ end }}",
        ]
    )


def _text_around(codec: ChatCodec, *roles: str) -> list[str]:
    """Return what the chat template puts before, between and after messages of these roles."""
    turns = [{"role": role, "content": _PLACEHOLDER} for role in roles]
    text = codec.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    if start_of_text(codec.tokenizer):
        text = text.removeprefix(codec.tokenizer.bos_token)  # llama.cpp adds the BOS token itself.
    return [_escape(part) for part in text.split(_PLACEHOLDER)]


def _escape(text: str) -> str:
    """Escape what would open a Go template action or close the Modelfile's string."""
    return re.sub(r'\{\{|"""', lambda match: "{{ " + _quoted(match[0]) + " }}", text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
