"""The request bodies of OpenAI's API, with the parameters that trueup supports."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from trueup.data.types import Conversation

MAX_CHOICES = 16
# Ignoring one of these parameters would give an answer that was not asked for, so each is refused.
# It is accepted at the value below, at which it has no effect, because many clients always send it.
_UNSUPPORTED = {
    "tools": [],
    "functions": [],
    "response_format": {"type": "text"},
    "logprobs": False,
    "logit_bias": {},
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "best_of": 1,
    "echo": False,
    "suffix": "",
}


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _join_text_parts(content: Any) -> Any:
    """A message's content may be a string or a list of parts."""
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only parts of text are supported")
    return "".join(part["text"] for part in content)


# Any constraint makes pydantic refuse a lone surrogate, which JSON allows but no tokenizer accepts.
Text = Annotated[str, Field(min_length=0)]
StopString = Annotated[str, Field(min_length=1, max_length=1000)]


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Text, BeforeValidator(_join_text_parts)]


Messages = Annotated[list[Message], Field(min_length=1, max_length=2000)]


def turns_of(messages: Messages) -> Conversation:
    """Convert messages to a conversation. "developer" is OpenAI's newer name for the system role."""
    return [
        {"role": message.role.replace("developer", "system"), "content": message.content}
        for message in messages
    ]


class StreamOptions(BaseModel):
    include_usage: bool = False


class GenerationBody(BaseModel):
    """The parameters that /chat/completions and /completions share. A null one takes its default."""

    model_config = ConfigDict(allow_inf_nan=False)

    model: Text
    max_tokens: int | None = Field(default=None, gt=0)
    max_completion_tokens: int | None = Field(default=None, gt=0)
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=0, lt=2**24)
    n: int = Field(default=1, gt=0, le=MAX_CHOICES)
    seed: int | None = None
    stop: Annotated[list[StopString], Field(max_length=16), BeforeValidator(_as_list)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        parameters = {name: value for name, value in body.items() if value is not None}
        for name, neutral_value in _UNSUPPORTED.items():
            if parameters.get(name, neutral_value) != neutral_value:
                raise ValueError(f"'{name}' is not supported")
        return parameters


class ChatBody(GenerationBody):
    messages: Messages


class CompletionBody(GenerationBody):
    prompt: Annotated[list[Text], Field(min_length=1, max_length=MAX_CHOICES), BeforeValidator(_as_list)]


class ScoreBody(BaseModel):
    conversations: list[Messages] = Field(min_length=1, max_length=64)

    @model_validator(mode="after")
    def _check_ends_with_answer(self) -> Self:
        if any(len(turns) < 2 or turns[-1].role != "assistant" for turns in self.conversations):
            raise ValueError("each conversation needs a prompt, and the assistant's answer last")
        return self
