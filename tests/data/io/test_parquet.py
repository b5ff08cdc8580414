import json

import pyarrow
import pyarrow.parquet
import pytest
import tiny
from tiny import assistant, user

from trueup.configs.sources import Source
from trueup.data.formats.load import read_examples
from trueup.data.io.parquet_records import PARQUET_NULLS
from trueup.data.io.records import ReadStats, read_records


def call(name, arguments):
    calls = [{"function": {"name": name, "arguments": arguments}}]
    return {"messages": [user(f"Ask for the {name}."), assistant("") | {"tool_calls": calls}]}


def offer(argument):
    tool = {"name": "find", "parameters": {"properties": {argument: {"type": "string"}}}}
    return {"tools": [{"type": "function", "function": tool}], "messages": [user(argument), assistant("Yes")]}


def result(content):
    return {"prompt": [{"role": "tool", "content": content}], "completion": "Done"}


CALLS = [call("weather", {"city": "Busan"}), call("stock", {"ticker": "ACME"})]


def read(path, table):
    pyarrow.parquet.write_table(table, path)
    stats = ReadStats()
    source = Source(path=str(path))
    return list(read_records(path, source, stats, bool, lambda record, _: record)), stats.notes


@pytest.mark.parametrize(
    "records", [CALLS, [offer("city"), offer("ticker")], [result({"degrees": 3}), result({"price": 4})]]
)
def test_tool_use_reads_as_from_json(tmp_path, records):
    assert read(tmp_path / "a.parquet", pyarrow.Table.from_pylist(records)) == (records, {PARQUET_NULLS: 2})


def test_nulls_that_were_never_learned_are_not_noted(tmp_path):
    records = [CALLS[0] | {"gold": None}, {"messages": [user("Hi"), assistant("Hello")], "gold": "a"}]
    assert read(tmp_path / "a.parquet", pyarrow.Table.from_pylist(records)) == (records, {})


def test_maps_and_json_columns_are_objects_and_keep_their_own_nulls(tmp_path):
    arguments = {"city": "Busan", "day": None}
    table = pyarrow.table(
        {
            "arguments": pyarrow.array([arguments], pyarrow.map_(pyarrow.string(), pyarrow.string())),
            "meta": pyarrow.array([json.dumps(arguments)], pyarrow.json_()),
            "votes": pyarrow.array([[1, None]], pyarrow.large_list(pyarrow.int8())),
        }
    )
    expected = {"arguments": arguments, "meta": arguments, "votes": [1, None]}
    assert read(tmp_path / "a.parquet", table) == ([expected], {PARQUET_NULLS: 1})


def test_a_hub_dataset_teaches_what_its_json_would(tmp_path, monkeypatch):
    """`datasets` takes a folder of that name for the repository, so no hub is needed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    path = tmp_path / "owner" / "calls" / "train.jsonl"
    path.parent.mkdir(parents=True)
    tiny.write_jsonl(path, [*CALLS, offer("city"), offer("ticker")])
    assert read_examples([Source(path="owner/calls:train")], "sft") == read_examples(path, "sft")
