"""What `import trueup` offers: running a recipe, and scoring answers."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trueup.configs.errors import UserError
from trueup.data.types import Conversation
from trueup.pipeline.execution.runner import run_chain
from trueup.pipeline.inference.score import groups_in, score_groups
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
    """As `trueup run`, with `settings` for its keys. Returns each finished stage's manifest."""
    overrides = [f"{key}={_as_typed(value)}" for key, value in (settings or {}).items()]
    arguments = [os.fspath(recipe), *overrides] if recipe else overrides
    resolved, folder = resolve(arguments, Path(out) if out else None)
    run_chain(resolved, folder, until=until, base=without_overrides(arguments, folder))
    return finished_stages(folder)


def score(scorer: Any, data: Name | Sequence[Conversation]) -> list[Any]:
    """As `trueup score`, on a file or on conversations that end with the answer. Returns its `scores`."""
    if isinstance(data, str | os.PathLike):
        return score_groups(_as_typed(scorer), groups_in(os.fspath(data)))[0]
    for number, turns in enumerate(data):
        whole = isinstance(turns, list) and len(turns) > 1 and all(_is_turn(turn) for turn in turns)
        if not (whole and turns[-1]["role"] == "assistant"):
            raise UserError(
                f"Conversation {number} must be a list of role/content messages, the answer last."
            )
    return score_groups(_as_typed(scorer), [Group([turns]) for turns in data])[0]


def _is_turn(turn: Any) -> bool:
    return isinstance(turn, dict) and all(isinstance(turn.get(key), str) for key in ("role", "content"))


def _as_typed(value: Any) -> str:
    """A value as it would be written on the command line."""
    plain = isinstance(value, str | os.PathLike)
    return os.fspath(value) if plain else json.dumps(value, ensure_ascii=False, default=os.fspath)
