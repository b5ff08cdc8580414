"""Jinja that is added to a model's chat template. It is saved with the model, so other tools render alike."""

import json
from typing import Any

from jinja2 import TemplateError

from trueup.data.chat.answer_form import AnswerForm
from trueup.data.chat.reasoning import THINK_END, THINK_START

# What a template raises when it cannot render some messages.
RENDER_ERRORS = (TemplateError, TypeError, AttributeError, LookupError, ValueError)

# Made-up messages for finding out what a template shows.
PROBE_SYSTEM = {"role": "system", "content": "Answer as a grocer would."}
PROBE_QUESTION = {"role": "user", "content": "Which fruit is green?"}

_TEXT_AS_PARTS = """\
{%- set wrapped = namespace(messages=[]) %}
{%- for turn in messages %}
{%- set content = turn['content'] %}
{%- set parts = [{'type': 'text', 'text': content}] if content is string else content %}
{%- set wrapped.messages = wrapped.messages + [{'role': turn['role'], 'content': parts}] %}
{%- endfor %}
{%- set messages = wrapped.messages %}
"""
_SYSTEM_IN_USER_TURN = """\
{%- if messages | length > 1 and messages[0]['role'] == 'system' and messages[1]['role'] == 'user' %}
{%- set joined = messages[0]['content'] + '\\n\\n' + messages[1]['content'] %}
{%- set messages = [{'role': 'user', 'content': joined}] + messages[2:] %}
{%- endif %}
"""
_THINKING_SWITCHES = ("enable_thinking", "thinking")

_POLICY_START = "{%- macro policy_template(messages, add_generation_prompt) %}{# policy #}"
_POLICY_END = "{# end of policy #}{% endmacro %}"


def accept_plain_chats(tokenizer: Any) -> None:
    """Patch the template if it refuses string content, as a vision model's may, or has no system turn."""
    if not _shows_first_message(tokenizer, [PROBE_QUESTION]):
        _prepend_if_it_helps(tokenizer, _TEXT_AS_PARTS, [PROBE_QUESTION])
    if not _shows_first_message(tokenizer, [PROBE_SYSTEM, PROBE_QUESTION]):
        _prepend_if_it_helps(tokenizer, _SYSTEM_IN_USER_TURN, [PROBE_SYSTEM, PROBE_QUESTION])


def think_by_default(tokenizer: Any) -> bool:
    """Patch the template if it has a thinking mode that is off by default. Returns whether it did."""
    for switch in _THINKING_SWITCHES:
        if _prompt(tokenizer, [PROBE_QUESTION], **{switch: True}) != _prompt(tokenizer, [PROBE_QUESTION]):
            _prepend(tokenizer, f"{{%- set {switch} = {switch} if {switch} is defined else true %}}\n")
            return True
    return False


def scoring_template(template: str, form: AnswerForm) -> str:
    """A reward model's template, which renders a chat as trueup scores it and stops at the end of the turn.

    That is the prompt as the policy saw it and then the answer as the policy writes it, where many templates
    would drop the reasoning or the system turn from a finished chat.
    """

    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    policy = template.removesuffix("\n")  # Jinja drops one newline from the end of a whole template.
    start = quoted(THINK_START)
    end = quoted(THINK_END)
    answer = "answer"
    if form.trims_start:
        answer += ".lstrip()"
    if form.trims_end:
        answer += ".rstrip()"
    return f"""{_POLICY_START}{policy}{_POLICY_END}
{{%- set last = messages[-1] %}}
{{%- if add_generation_prompt or last['role'] != 'assistant' or last['tool_calls'] %}}
{{{{- policy_template(messages, add_generation_prompt) }}}}
{{%- else %}}
{{%- set thought, tag, rest = last['content'].partition({end}) %}}
{{%- set reasoning = (thought.replace({start}, '', 1) if tag else last['reasoning_content'] or '').strip() %}}
{{%- set answer = rest.lstrip() if tag else last['content'] %}}
{{{{- policy_template(messages[:-1], true) }}}}
{{%- if reasoning %}}
{{{{- {quoted(form.before_reasoning)} + reasoning + {quoted(form.after_reasoning)} }}}}
{{%- else %}}
{{{{- {quoted(form.before_answer)} }}}}
{{%- endif %}}
{{{{- {answer} + {quoted(form.after_answer)} }}}}
{{%- endif %}}"""


def policy_template(template: str) -> str:
    """The template that a `scoring_template` was made from. Any other is returned as it is."""
    if not template.startswith(_POLICY_START):
        return template
    # `scoring_template` already dropped the final newline, so Jinja must be given another one to drop.
    return template.removeprefix(_POLICY_START).rpartition(_POLICY_END)[0] + "\n"


def _prompt(tokenizer: Any, messages: list[dict[str, str]], **options: Any) -> str:
    try:
        return str(
            tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
        )
    except RENDER_ERRORS:
        return ""


def _shows_first_message(tokenizer: Any, messages: list[dict[str, str]]) -> bool:
    return messages[0]["content"] in _prompt(tokenizer, messages)


def _prepend_if_it_helps(tokenizer: Any, patch: str, messages: list[dict[str, str]]) -> None:
    original = tokenizer.chat_template
    _prepend(tokenizer, patch)
    if not _shows_first_message(tokenizer, messages):
        tokenizer.chat_template = original


def _prepend(tokenizer: Any, patch: str) -> None:
    templates = tokenizer.chat_template
    if isinstance(templates, dict):  # one for chats and another for tool use
        tokenizer.chat_template = {name: patch + template for name, template in templates.items()}
    else:
        tokenizer.chat_template = patch + templates
