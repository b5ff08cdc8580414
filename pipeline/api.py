"""What `import trueup` offers: running a recipe, and scoring answers."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trueup.configs.errors import UserError
from trueup.data.types import Conversation
from trueup.pipeline.execution.caller_state import preserving_caller_state
from trueup.pipeline.execution.runner import run_chain
from trueup.pipeline.inference.score import read_groups, score_groups
from trueup.pipeline.run.resolve import resolve, without_overrides
from trueup.pipeline.run.run_folder import Manifest, finished_stages
from trueup.stages.engine.scorers.base import Group

Name = str | os.PathLike[str]


def run(
    recipe: Name | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    out: Name | None = None,
    until: str | None = None,
) -> dict[str, Manifest]:
    """Do what `trueup run` does, and return the manifest of each finished stage.

    The caller's random generators and loggers are left as they were.

    Args:
        recipe: A YAML file or a built-in name. By default, the recipe that is saved in `out`.
        settings: Dotted keys that override the recipe, such as `{"ppo.episodes": 2048}`.
        out: The run folder. By default, `runs/<recipe name>`.
        until: The last stage to run.

    Raises:
        UserError: For a mistake in the recipe or the data.
    """
    overrides = [f"{key}={_as_typed(value)}" for key, value in (settings or {}).items()]
    arguments = [os.fspath(recipe), *overrides] if recipe else overrides
    with preserving_caller_state():
        resolved, folder = resolve(arguments, Path(out) if out else None)
        run_chain(resolved, folder, until=until, base=without_overrides(arguments, folder))
    return finished_stages(folder)


def score(scorer: Any, data: Name | Sequence[Conversation]) -> list[Any]:
    """Do what `trueup score` does, and return one entry for each record.

    Args:
        scorer: Anything that `ppo.reward` takes, or a run folder for its reward model.
        data: A file, or conversations that each end with the answer to score.
    """
    if isinstance(data, str | os.PathLike):
        groups = read_groups(os.fspath(data))
    else:
        _check_conversations(data)
        groups = [Group([turns]) for turns in data]
    with preserving_caller_state():
        return score_groups(_as_typed(scorer), groups)[0]


def _check_conversations(conversations: Sequence[Conversation]) -> None:
    for number, turns in enumerate(conversations):
        is_chat = isinstance(turns, list) and len(turns) > 1 and all(_is_turn(turn) for turn in turns)
        if not is_chat or turns[-1]["role"] != "assistant":
            raise UserError(
                f"Conversation {number} must be a list of role/content messages, the answer last."
            )


def _is_turn(turn: Any) -> bool:
    return isinstance(turn, dict) and all(isinstance(turn.get(key), str) for key in ("role", "content"))


def _as_typed(value: Any) -> str:
    """A value as it would be written on the command line."""
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    return json.dumps(value, ensure_ascii=False, default=os.fspath)
