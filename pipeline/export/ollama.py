"""An Ollama Modelfile. Ollama's templates are Go's, so one is made from what the model's own renders."""

import json
import re

from jinja2 import TemplateError

from trueup.data.chat.codec import ChatCodec
from trueup.data.tokenizer import start_of_text

_MARK = "\ue000"


def modelfile(codec: ChatCodec, file_name: str) -> str:
    stops = codec.tokenizer.convert_ids_to_tokens(sorted(codec.stop_tokens))
    lines = [
        f"FROM {_quoted(f'./{file_name}')}",
        f'TEMPLATE """{_template(codec) if codec.is_chat else "{{ .Prompt }}"}"""',
    ]
    # Ollama's defaults would sample from another distribution than training measured.
    settings = {"repeat_penalty": 1, "top_k": 0, "top_p": 1, "temperature": 0.7}
    lines += [f"PARAMETER stop {_quoted(stop)}" for stop in stops]
    return "\n".join([*lines, *(f"PARAMETER {name} {value}" for name, value in settings.items())]) + "\n"


def _template(codec: ChatCodec) -> str:
    def around(*roles: str) -> list[str]:
        """The text before, between and after those turns' contents."""
        turns = [{"role": role, "content": _MARK} for role in roles]
        text = codec.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        start = codec.tokenizer.bos_token if start_of_text(codec.tokenizer) else ""  # llama.cpp adds it
        return [
            re.sub(r'\{\{|"""', lambda own: "{{ " + _quoted(own[0]) + " }}", part)
            for part in text.removeprefix(start).split(_MARK)
        ]

    opening, to_answer, to_question, ending = around("user", "assistant", "user")
    try:
        before, after, _ = around("system", "user")
        opening = "{{ if .System }}" + before + "{{ .System }}" + after + "{{ else }}" + opening + "{{ end }}"
    except TemplateError, ValueError:
        pass  # it takes no system prompt
    # What comes before a turn depends on whose the last one was.
    return "".join(
        [
            opening,
            '{{ $last := "" }}{{ range .Messages }}{{ if ne .Role "system" }}',
            '{{ if eq $last "user" }}' + to_answer,
            '{{ else if eq $last "assistant" }}' + to_question,
            "{{ end }}{{ .Content }}{{ $last = .Role }}{{ end }}{{ end }}",
            '{{ if eq $last "user" }}' + ending + "{{ end }}",
        ]
    )


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
