import json

import pytest
import tiny

from trueup.configs.errors import UserError
from trueup.configs.recipe import build_recipe
from trueup.data.corpus.corpus import open_corpus
from trueup.data.io.sources import files_of
from trueup.pipeline.preflight.check import check_files, check_steps

RECORDS = {
    "text": lambda number: {"text": f"Story {number} is about a fox."},
    "sft": lambda number: {"prompt": f"Say {number}", "completion": str(number)},
    "preference": lambda number: {"prompt": f"Say {number}", "chosen": str(number), "rejected": "No"},
    "prompts": lambda number: {"prompt": f"Say {number}"},
    "finetune": lambda number: {"text": f"Say {number}", "label": ["even", "odd"][number % 2]},
    "translate": lambda number: {"source": f"Say {number}", "target": f"Sag {number}"},
}


def folder_of(tmp_path, kind, *others):
    folder = tmp_path / "data"
    (folder / "more").mkdir(parents=True)
    tiny.write_jsonl(folder / "a.jsonl", [RECORDS[kind](number) for number in range(20)])
    for name in (*others, "README.rst", "LICENSE", ".DS_Store"):
        (folder / name).touch()
    return folder


@pytest.mark.parametrize("kind", RECORDS)
def test_a_check_names_the_files_that_a_folder_skips_now(tmp_path, capsys, kind):
    folder = folder_of(tmp_path, kind, "b.docx")
    check_files([str(folder)], kind, {}, as_json=False)
    assert "1 file of an unknown type: b.docx" in capsys.readouterr().out
    (folder / "b.docx").rename(folder / "more" / "c.pdf")
    check_files([str(folder)], kind, {}, as_json=True)
    assert json.loads(capsys.readouterr().out)["skipped_files"] == {"count": 1, "names": ["more/c.pdf"]}


def test_a_run_names_a_few_and_counts_the_rest(tmp_path, capsys):
    folder = folder_of(tmp_path, "text", *(f"{number}.pdf" for number in range(7)))
    recipe = build_recipe({"pretrain.data": str(folder), "held_out": 0})
    check_steps(recipe, {"pretrain": open_corpus(recipe)}, None)
    printed = " ".join("".join(capsys.readouterr()).split())
    assert "skipped: 7 files of unknown types: 0.pdf, 1.pdf, 2.pdf, 3.pdf, 4.pdf and 2 more" in printed


def test_a_folder_without_data_says_what_it_has(tmp_path):
    (tmp_path / "a.docx").touch()
    with pytest.raises(UserError, match=r"has no data files, only a\.docx\. .*\.zst"):
        files_of(tmp_path)
