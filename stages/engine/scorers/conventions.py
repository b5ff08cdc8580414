"""The ways to call a reward function: trueup's, TRL's and verl's. Its parameters tell which it expects."""

import annotationlib
import asyncio
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from trueup.data.types import Conversation, Record, column_value

# What TRL passes beside the dataset's columns.
TRL_ARGUMENTS = {"prompts", "completions", "completion_ids", "log_extra", "log_metric", "trainer_state"}


@dataclass(frozen=True)
class Signature:
    names: frozenset[str]  # of the parameters, without *args and **kwargs
    takes_any_keyword: bool

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Signature:
        # Annotations stay strings, because one may name something that is imported only for type checking.
        parameters = inspect.signature(function, annotation_format=annotationlib.Format.STRING).parameters
        kinds = {name: parameter.kind for name, parameter in parameters.items()}
        starred = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        names = frozenset(name for name, kind in kinds.items() if kind not in starred)
        return cls(names, inspect.Parameter.VAR_KEYWORD in kinds.values())

    @property
    def convention(self) -> Literal["trueup", "trl", "verl"]:
        if "solution_str" in self.names:
            return "verl"
        # A lone parameter may have any name. One that TRL can call has **kwargs too.
        is_alone = len(self.names - {"record"}) == 1 and not self.takes_any_keyword
        return "trl" if self.names & TRL_ARGUMENTS and not is_alone else "trueup"

    @property
    def names_a_column(self) -> bool:
        """Whether the function asks for the record or one of its columns, as one that checks answers does."""
        if self.convention == "trl":
            return bool(self.names - TRL_ARGUMENTS)
        return bool(self.names & {"record", "ground_truth"})

    def accepted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {
            name: value for name, value in arguments.items() if self.takes_any_keyword or name in self.names
        }


def call_reward_function(
    function: Callable[..., Any],
    conversations: list[Conversation],
    records: list[Record],
    token_ids: list[list[int]] | None,
) -> Any:
    """What the function returns for these answers. `token_ids` are the answers', if a model sampled them."""
    signature = Signature.of(function)
    match signature.convention:
        case "verl":
            return [
                _call_as_verl(function, signature, *row) for row in zip(conversations, records, strict=True)
            ]
        case "trl":
            return _call_as_trl(function, signature, conversations, records, token_ids)
    keywords = {"record": records} if "record" in signature.names else {}
    return _finished(function(conversations, **keywords))


def _call_as_verl(
    function: Callable[..., Any], signature: Signature, conversation: Conversation, record: Record
) -> Any:
    ground_truth = column_value(record, "reward_model.ground_truth")
    if ground_truth is None:
        values = (column_value(record, column) for column in ("ground_truth", "answer", "solution"))
        ground_truth = next((value for value in values if value is not None), None)
    arguments = {
        "data_source": record.get("data_source"),
        "solution_str": conversation[-1]["content"],
        "ground_truth": ground_truth,
        "extra_info": record.get("extra_info") or {},
    }
    result = _finished(function(**signature.accepted(arguments)))
    return result["score"] if isinstance(result, Mapping) else result


def _call_as_trl(
    function: Callable[..., Any],
    signature: Signature,
    conversations: list[Conversation],
    records: list[Record],
    token_ids: list[list[int]] | None,
) -> Any:
    """TRL passes texts where the file's prompts are texts, and lists of messages where they are messages."""
    names = dict.fromkeys(
        name for record in records for name in record if name not in ("prompt", "completion")
    )
    arguments: dict[str, Any] = {str(name): [record.get(name) for record in records] for name in names}
    arguments |= dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None)
    if token_ids is not None:
        arguments["completion_ids"] = token_ids

    def call(prompts: list[Any], completions: list[Any]) -> Any:
        return _finished(
            function(**signature.accepted(arguments | {"prompts": prompts, "completions": completions}))
        )

    has_messages = any(isinstance(record.get("prompt"), list) for record in records)
    if not has_messages and all(len(turns) == 2 for turns in conversations):
        try:
            return call(*([turns[side]["content"] for turns in conversations] for side in (0, 1)))
        except TypeError, IndexError:
            pass  # It was written for messages, which people expect, since trueup makes a chat of any prompt.
    return call([turns[:-1] for turns in conversations], [turns[-1:] for turns in conversations])


def _finished(result: Any) -> Any:
    """The result, once the code of a coroutine or of a generator has run."""
    if inspect.isawaitable(result):
        result = asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop()).result()
        if isinstance(result, SystemExit):
            raise result
    return list(result) if isinstance(result, Iterator) else result


async def _awaited(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except SystemExit as exit_request:  # It would end the loop, and leave the caller waiting for ever.
        return exit_request


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, since a client that a function keeps is tied to the loop of its first use.

    It has its own thread, because a notebook's thread runs a loop already.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
