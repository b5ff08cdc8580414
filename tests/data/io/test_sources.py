import shutil

import pytest
import tiny

from trueup.configs.errors import UserError
from trueup.configs.recipe import build_recipe, parse_overrides, read_settings, save_recipe
from trueup.data.formats.load import read_examples
from trueup.data.io.sources import content_hash, files_of


def sources(*settings, stage="sft"):
    return build_recipe(parse_overrides(list(settings))).data_of(stage)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    base = tmp_path / "my [old] data"
    for name in (
        "b.jsonl",
        "more/a.JSONL",
        ".hidden/c.jsonl",
        "README.md",
        "~$a.xlsx",
        "logo.png",
        "run/x.json",
    ):
        (base / name).parent.mkdir(parents=True, exist_ok=True)
        tiny.write_jsonl(base / name, [{"prompt": name, "completion": "a"}])
    save_recipe(build_recipe({}), base / "run")
    monkeypatch.chdir(base)
    return base


@pytest.mark.parametrize("name", [".", "**/*.[jJ]*", "[b.jsonl, more]", "[{path: '*.jsonl'}, more/a.JSONL]"])
def test_a_folder_a_glob_and_a_list_find_the_data_and_nothing_else(folder, name):
    assert [path for path, _ in files_of(sources(f"sft.data={name}"))] == [
        folder / "b.jsonl",
        folder / "more/a.JSONL",
    ]


@pytest.mark.parametrize(
    ("name", "message"), [("data/chats", "does not exist"), ("*.csv", "has no data files")]
)
def test_a_source_without_files_is_a_mistake_and_never_goes_to_the_hub(folder, name, message):
    with pytest.raises(UserError, match=message):
        files_of(sources(f"sft.data={name}"))


def test_a_hub_dataset_is_loaded_once_by_name_and_split(tmp_path, monkeypatch):
    """`datasets` takes a folder of that name for the repository, so no hub is needed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    (tmp_path / "owner" / "chats").mkdir(parents=True)
    for split, count in (("train", 9), ("test", 4)):
        tiny.write_jsonl(tmp_path / "owner" / "chats" / f"{split}.jsonl", tiny.chats(count))
    assert len(read_examples(sources("sft.data=owner/chats:train[:7]"), "sft")[0]) == 7
    with pytest.raises(UserError, match="split 'dev'"):
        files_of(sources("sft.data=owner/chats:dev"))
    shutil.rmtree(tmp_path / "owner")
    assert len(read_examples(sources("sft.data=owner/chats:train[:7]"), "sft")[0]) == 7


def test_the_hash_follows_content_weights_and_columns(folder):
    shutil.copy("b.jsonl", "c.jsonl")
    forms = [
        "b.jsonl",
        "c.jsonl",
        ".",
        "{path: b.jsonl, weight: 2}",
        "{path: b.jsonl, columns: {answer: prompt}}",
    ]
    hashes = [content_hash(sources(f"sft.data={form}")) for form in forms]
    assert hashes[0] == hashes[1] and len(set(hashes)) == 4


def test_borrowed_data_is_read_as_its_owner_reads_it(folder):
    (source,) = sources(
        "reward.data=b.jsonl", "reward.columns.prompt=x", "reward.encoding=cp949", stage="ppo"
    )
    assert (source.columns.prompt, source.encoding) == ("x", "cp949")


def test_a_saved_list_of_sources_follows_its_folder(folder):
    settings = [
        "sft.data=[b.jsonl, {path: more, weight: 0.5}, 'org/b:train']",
        "sft.columns={prompt: [x, y]}",
    ]
    save_recipe(build_recipe(parse_overrides(settings)), folder)
    moved = folder.rename(folder.with_name("moved"))
    first, second, hub = build_recipe(read_settings(moved / "recipe.yaml")).data_of("sft")
    assert (first.path, second.path, hub.path) == (str(moved / "b.jsonl"), str(moved / "more"), "org/b:train")
    assert (second.weight, second.columns.prompt) == (0.5, ["x", "y"])
