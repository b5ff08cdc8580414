"""The requests of OpenAI's API, as far as trueup can honour them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from trueup.data.types import Conversation

MAX_CHOICES = 16
# Ignoring one of these would give an answer that was not asked for. At these values they ask for nothing.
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


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only parts of text are supported")
    return "".join(part["text"] for part in content)


# A constraint makes pydantic refuse half of a surrogate pair, which JSON allows and no tokenizer takes.
Text = Annotated[str, Field(min_length=0)]


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Text, BeforeValidator(_joined)]


Messages = Annotated[list[Message], Field(min_length=1, max_length=2000)]


def turns_of(messages: Messages) -> Conversation:
    return [{"role": own.role.replace("developer", "system"), "content": own.content} for own in messages]


class StreamOptions(BaseModel):
    include_usage: bool = False


class Sampling(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    model: Text
    max_tokens: int | None = Field(default=None, gt=0)
    max_completion_tokens: int | None = Field(default=None, gt=0)
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=0, lt=2**24)
    n: int = Field(default=1, gt=0, le=MAX_CHOICES)
    seed: int | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=1000)]],
        Field(max_length=16),
        BeforeValidator(_listed),
    ] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _only_what_is_honoured(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        given = {name: value for name, value in body.items() if value is not None}
        for name, idle in _UNSUPPORTED.items():
            if given.get(name, idle) != idle:
                raise ValueError(f"'{name}' is not supported")
        return given


class ChatBody(Sampling):
    messages: Messages


class CompletionBody(Sampling):
    prompt: Annotated[list[Text], Field(min_length=1, max_length=MAX_CHOICES), BeforeValidator(_listed)]


class ScoreBody(BaseModel):
    conversations: list[Messages] = Field(min_length=1, max_length=64)

    @model_validator(mode="after")
    def _answered(self) -> Self:
        if any(len(turns) < 2 or turns[-1].role != "assistant" for turns in self.conversations):
            raise ValueError("each conversation needs a prompt, and the assistant's answer last")
        return self
