"""A program that calls trueup keeps its own random generators and logging."""

import random
import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch
import transformers
from accelerate.utils import set_seed

from trueup.stages.engine.runtime.global_state import preserved_random_state, quiet_transformers


def draw_from_each_generator():
    return random.random(), np.random.rand(), torch.rand(1).item()


def test_random_generators_continue_where_they_were_even_after_an_error():
    set_seed(7)
    expected = [draw_from_each_generator(), draw_from_each_generator()]
    set_seed(7)
    first = draw_from_each_generator()
    with pytest.raises(KeyboardInterrupt), preserved_random_state():
        set_seed(0)
        draw_from_each_generator()
        raise KeyboardInterrupt
    assert [first, draw_from_each_generator()] == expected
    assert torch.initial_seed() == 7


def test_torch_is_not_imported_and_does_not_keep_a_seed_from_the_block():
    program = """
import sys
from trueup.stages.engine.runtime.global_state import preserved_random_state
with preserved_random_state():
    assert "torch" not in sys.modules
    import torch
    torch.manual_seed(0)
assert torch.initial_seed() != 0
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_transformers_is_quiet_only_within_the_block(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(transformers.logging, "_tqdm_active", True)
    model = tiny.model()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_info()
    try:
        with quiet_transformers():
            assert transformers.logging.get_verbosity() == transformers.logging.ERROR
            model.save_pretrained(tmp_path)
        assert transformers.logging.get_verbosity() == transformers.logging.INFO
    finally:
        transformers.logging.set_verbosity(verbosity)
    assert not capsys.readouterr().err
    model.save_pretrained(tmp_path)
    assert "100%" in capsys.readouterr().err
