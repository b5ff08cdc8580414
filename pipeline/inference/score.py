"""`trueup score`: a scorer's number for every answer in a file."""

import json
import time
from pathlib import Path
from typing import Any

from trueup.configs.errors import UserError
from trueup.configs.recipe import build_recipe, parse_overrides, sources_in
from trueup.configs.scorers import Term, split_chat, terms_of
from trueup.data.formats.load import read_conversations
from trueup.pipeline.run.run_folder import read_manifest
from trueup.stages.engine.runtime.console import progress, say
from trueup.stages.engine.scorers.base import Group, open_scorer

CHUNK = 256  # answers


def score_file(name: str, data: str, as_json: bool) -> None:
    scores, seconds = score_groups(name, groups_in(data))
    if as_json:
        print(json.dumps({"scores": scores, "seconds": seconds}))
        return
    rows = [own if isinstance(own, list) else [own] for own in scores]
    print("\n".join("\t".join(f"{score:.4f}" for score in own) for own in rows))
    count = sum(map(len, rows))
    say(f"Mean {sum(map(sum, rows)) / count:.4f} over {count:,} answers.")


def groups_in(data: str) -> list[Group]:
    sources = sources_in(data, "reward")
    records = read_conversations([source.model_copy(update={"skip_malformed": False}) for source in sources])
    return [Group(*record) for record in records]


def score_groups(name: str, groups: list[Group]) -> tuple[list[Any], float]:
    """A number for each lone answer and a list for each group of several, and the seconds they took."""
    terms, sizes = named_scorer(name), [len(group.conversations) for group in groups]
    if 1 in sizes and any(split_chat(term.path) for term in terms):
        raise UserError(
            f"A chat judge compares answers, and record {sizes.index(1) + 1} has only one. "
            "Give pairs or rankings."
        )
    scorer, size = open_scorer(terms), max(CHUNK // max(sizes, default=1), 1)
    started = time.perf_counter()
    scores: list[list[float]] = []
    with progress("scoring", len(groups)) as advance:
        for start in range(0, len(groups), size):
            scores += scorer(groups[start : start + size])
            advance(len(scores) - start)
    return [own if len(own) > 1 else own[0] for own in scores], time.perf_counter() - started


def named_scorer(name: str) -> list[Term]:
    """A scorer as a command names it, where a run folder stands for its reward model."""
    terms = terms_of(build_recipe(parse_overrides([f"label.scorer={name}"])).label.scorer)
    return [
        term.model_copy(update={"path": str(own)})
        if read_manifest(own := Path(term.path) / "reward")
        else term
        for term in terms
    ]
