"""Names and messages as they may appear in a report or an export: without folders, and without URLs."""

import os
import re
from pathlib import Path, PurePosixPath, PureWindowsPath

from trueup.configs.scorers import CHAT, split_chat

_URL = re.compile(r"https?://[^\s'\"]+")
# From the root to the last separator. A folder's name may have spaces, as long as none ends it.
_FOLDERS = re.compile(r"(?<![\w./\\])(?:[A-Za-z]:)?[/\\](?:[^\s/\\]+(?: [^\s/\\]+)*[/\\])+")


def is_absolute(name: str) -> bool:
    """Whether it is an absolute path on any system, since a run folder may come from another."""
    return PurePosixPath(name).is_absolute() or PureWindowsPath(name).is_absolute()


def public_name(name: str) -> str:
    """A file, model or scorer without its folder, and a chat judge without its URL."""
    if judge := split_chat(name):
        return CHAT + public_name(judge[0])
    return PureWindowsPath(name).name if is_absolute(name) else name


def public_text(text: str) -> str:
    """A message with only the last part of each absolute path in it, and with no URL."""
    return _FOLDERS.sub("", _URL.sub("URL", text))


def path_from(run: Path, name: str) -> str:
    """A path relative to the run folder, or only its last part if the way there would spell it out."""
    path = Path(name)
    if not path.is_absolute():
        return public_name(name)
    shares_a_folder = path.parts[:2] == run.parts[:2]
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 - Path.home() fails for a user without one
    enters_home = path.is_relative_to(home) and not run.is_relative_to(home)
    if enters_home or not shares_a_folder:
        return f".../{path.name}"
    return path.relative_to(run, walk_up=True).as_posix()
