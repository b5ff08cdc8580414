"""Replacing a file atomically."""

import errno
from unittest import mock

import pytest

from trueup.configs.atomic import write_atomically


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    path = tmp_path / "recipe.yaml"
    write_atomically(path, "예전")
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left")), pytest.raises(OSError):
        write_atomically(path, "new")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text(encoding="utf-8") == "예전"
