"""Removes local folders and URLs from names and messages, so that a report or an export can be shared."""

import os
import re
from pathlib import Path, PurePosixPath, PureWindowsPath

from trueup.configs.scorers import CHAT_PREFIX, parse_scorer

_URL = re.compile(r"https?://[^\s'\"]+")
# This matches an absolute path from its root to its last separator.
# A folder's name may contain spaces, as long as it does not end with one.
_FOLDERS = re.compile(r"(?<![\w./\\])(?:[A-Za-z]:)?[/\\](?:[^\s/\\]+(?: [^\s/\\]+)*[/\\])+")


def is_absolute(name: str) -> bool:
    """Whether a name is an absolute path on POSIX or on Windows. A run folder may come from either."""
    return PurePosixPath(name).is_absolute() or PureWindowsPath(name).is_absolute()


def public_name(name: str) -> str:
    """Return the name of a file, model or scorer without its folder, or of an LLM judge without its URL."""
    scorer = parse_scorer(name)
    if scorer.kind == "chat_judge":
        return CHAT_PREFIX + public_name(scorer.source)
    return PureWindowsPath(name).name if is_absolute(name) else name


def public_text(text: str) -> str:
    """Shorten each absolute path in a message to its last part, and replace each URL with a placeholder."""
    return _FOLDERS.sub("", _URL.sub("URL", text))


def public_path(run: Path, name: str) -> str:
    """Return a path relative to the run folder.

    A relative path that passes through the root or enters the home folder would reveal as much as the
    absolute one. In that case only the last part is returned.
    """
    path = Path(name)
    if not path.is_absolute():
        return public_name(name)
    shares_a_folder = path.parts[:2] == run.parts[:2]
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 - Path.home() fails for a user without one
    enters_home = path.is_relative_to(home) and not run.is_relative_to(home)
    if enters_home or not shares_a_folder:
        return f".../{path.name}"
    return path.relative_to(run, walk_up=True).as_posix()
