"""`trueup score`: score every answer in a file with a reward model, a function or an LLM judge."""

import json
from pathlib import Path
from typing import Any

from trueup.configs.errors import UserError
from trueup.configs.recipe import build_recipe, parse_overrides, sources_in
from trueup.configs.scorers import Term, parse_scorer, terms_of
from trueup.data.formats.load import read_conversations
from trueup.pipeline.inference.chunks import CHUNK_SIZE, map_in_chunks
from trueup.pipeline.run.run_folder import read_manifest
from trueup.stages.engine.runtime.console import say
from trueup.stages.engine.scorers.base import Group
from trueup.stages.engine.scorers.loading import open_scorer


def score_file(scorer_name: str, data: str, as_json: bool) -> None:
    """Print a line of scores for each record of a file."""
    scores, seconds = score_groups(scorer_name, read_groups(data))
    if as_json:
        print(json.dumps({"scores": scores, "seconds": seconds}))
        return
    rows = [entry if isinstance(entry, list) else [entry] for entry in scores]
    for row in rows:
        print("\t".join(f"{score:.4f}" for score in row))
    count = sum(map(len, rows))
    total = sum(map(sum, rows))
    say(f"The mean score is {total / count:.4f} over {count:,} answers.")


def read_groups(data: str) -> list[Group]:
    """Read each record of `--data` as a group of answers to one prompt."""
    # Skipping a malformed record would put the later scores on the wrong lines.
    sources = [source.model_copy(update={"skip_malformed": False}) for source in sources_in(data, "reward")]
    return [Group(*record) for record in read_conversations(sources)]


def score_groups(scorer_name: str, groups: list[Group]) -> tuple[list[Any], float]:
    """Return the scores and the seconds that they took.

    A group of one answer gets a number, and a group of several gets a list of numbers.
    """
    terms = scorer_terms(scorer_name)
    sizes = [len(group.conversations) for group in groups]
    if 1 in sizes and any(parse_scorer(term.path).kind == "chat_judge" for term in terms):
        raise UserError(
            f"A chat judge compares answers, and record {sizes.index(1) + 1} has only one. "
            "Give pairs or rankings."
        )
    groups_per_chunk = max(CHUNK_SIZE // max(sizes, default=1), 1)
    rows, seconds = map_in_chunks("scoring", open_scorer(terms), groups, groups_per_chunk)
    return [row if len(row) > 1 else row[0] for row in rows], seconds


def scorer_terms(name: str) -> list[Term]:
    """Parse a command's scorer as a recipe's would be. A run folder stands for its reward model."""
    recipe = build_recipe(parse_overrides([f"label.scorer={name}"]))
    terms = []
    for term in terms_of(recipe.label.scorer):
        reward_stage = Path(term.path) / "reward"
        path = str(reward_stage) if read_manifest(reward_stage) else term.path
        terms.append(term.model_copy(update={"path": path}))
    return terms
