"""`streaming=true` below the level of a job: its batches, from any source, resumed anywhere, in any number of parts."""

import collections
import csv
import gzip
import io
import itertools
import json
import types
from pathlib import Path

import datasets
import fsspec
import jax
import numpy as np
import pyarrow
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile
from pyarrow import parquet

import sft
from sft.data.batching.batches import train_batches
from sft.data.batching.epochs import Epochs
from sft.data.dialects.header import TrainingHeader
from sft.data.files import json_rows, sources
from sft.data.files.reading import Cursor
from sft.data.prepare import prepare_data
from sft.data.streaming import advice, pipeline, sample
from sft.setup.settings import for_training
from sft.training import stream
from sft.training.source import Start
from tests import tiny

ROWS = [{"prompt": f"the cat {number}", "completion": "a dog " * (1 + number % 3)} for number in range(120)]
IN_ORDER = {"enable_data_shuffling": False}


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_csv(rows):
    text = io.StringIO()
    csv.writer(text).writerows([["A title"], list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue()


def as_parquet(rows):
    content = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(rows), content, row_group_size=25)
    return content.getvalue()


FORMATS = {
    "a.jsonl": lambda rows: as_lines(rows).encode(),
    "windows.jsonl": lambda rows: as_lines(rows).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "wide.jsonl": lambda rows: as_lines(rows).encode("utf-16"),
    "array.json": lambda rows: json.dumps(rows, ensure_ascii=False).encode(),
    "indented.json": lambda rows: json.dumps(rows, indent=2).replace("\n", "\r\n").encode(),
    "a.csv": lambda rows: as_csv(rows).encode("utf-8-sig"),
    "a.parquet": as_parquet,
    "a.jsonl.gz": lambda rows: gzip.compress(as_lines(rows).encode()),
}


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    """A sample and a chunk of 16 records, and a window of 48."""
    monkeypatch.setattr(sample, "SAMPLE_RECORDS", 16)
    monkeypatch.setattr(pipeline, "SAMPLES_PER_WINDOW", 3)
    monkeypatch.setattr(pipeline, "ROWS_PER_CHUNK", 1)
    monkeypatch.setattr(json_rows, "WINDOW_CHARACTERS", 100)


@pytest.fixture
def write(tmp_path):
    def run(name, rows=ROWS):
        (tmp_path / name).write_bytes(FORMATS.get(name, FORMATS["a.jsonl"])(rows))
        return str(tmp_path / name)

    return run


@pytest.fixture
def streamed(model_folder):
    """Gives the source for these keys. Without packing, each update has four examples."""

    def make(objects=None, **keys):
        base = {"model": model_folder("llama"), "streaming": True, "steps": 30, "per_device_batch_size": 4}
        config = for_training(base | {"max_target_length": tiny.LENGTH, "packing": False} | keys).config
        return stream.StreamedBatches(prepare_data(config, objects or {}), config, 1, 10_000)

    return make


def batches(source, step=0, state=None):
    """The state goes through JSON, as in a checkpoint."""
    return source.batches(Start(step, json.loads(json.dumps(state)), None, lambda batch: batch))


def places(source, found=None):
    return [source.where(number) for batch in found or batches(source) for number in batch.examples]


def arrays(found):
    return [[x.tolist() for x in jax.tree.leaves(batch.tokens)] for batch in found]


@pytest.mark.parametrize("name", [name for name in FORMATS if not name.endswith(".gz")])
def test_a_reader_goes_on_from_its_cursor_without_reading_what_came_before(write, tmp_path, name):
    rows = [row | {"prompt": f"größer\n{row['prompt']} 猫"} for row in ROWS[:60]]
    write(name, rows)
    source, header, cursor = sources.file_source(tmp_path / name, None), TrainingHeader(()), Cursor()
    found = [(record, cursor.tell()) for record in source.records_from(header, lambda *_: None, cursor)]
    records = [record for record, _ in found]
    assert [record for _, record in records] == rows
    for at in (24, 25, 41, 59):
        assert found[at][1] and list(source.records_from(header, print, Cursor(found[at][1]))) == records[at + 1 :]


def test_an_error_after_a_seek_into_an_array_has_the_files_own_line(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps(ROWS, indent=1).replace('"the cat 90"', "the cat 90"))
    source, cursor, messages = sources.file_source(path, None), Cursor(), []
    reader = source.records_from(TrainingHeader(()), print, cursor)
    list(itertools.islice(reader, 50))
    for records in (source.records_from(TrainingHeader(()), print, Cursor(cursor.tell())), reader):
        with pytest.raises(sft.UserError, match=r"a\.json:91: .* at line 363, column 13") as error:
            list(records)
        messages.append(str(error.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"gradient_accumulation_steps": 2, "per_device_batch_size": 3},
        {"enable_rampup_batch_size": True, "per_device_batch_size_start": 2, "global_rampup_samples": 10},
        {"use_dpo": True, "dpo.algo": "orpo"},
    ],
)
def test_in_file_order_the_batches_are_those_of_a_run_that_does_not_stream(streamed, write, keys):
    rows = [row | {"weight": 1 + number % 2} for number, row in enumerate(ROWS)]
    if keys.get("use_dpo"):
        rows = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "the"} for row in rows]
    source = streamed(
        train_file=[write("a.jsonl", rows[:50]), write("b.jsonl", rows[50:])], steps=40, **keys, **IN_ORDER
    )
    config = source._config.model_copy(update={"streaming": False})
    assert arrays(batches(source)) == arrays(train_batches(Epochs(prepare_data(config, {}).train), config, 1))


def test_each_epoch_has_every_row_of_every_file_once_in_an_order_of_its_own(streamed, write, tmp_path):
    for number in range(12):
        write(f"{number}.jsonl", ROWS[10 * number : 10 * number + 10])
    found = places(streamed(train_file=str(tmp_path / "*.jsonl"), steps=60))
    first, second = found[:120], found[120:]
    assert len(set(first)) == 120 and set(first) == set(second) and first != second
    assert len({place.partition(":")[0] for place in first[:16]}) > 4
    assert found[:8] != places(streamed(train_file=str(tmp_path / "*.jsonl"), steps=2, data_shuffle_seed=1))


@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "a.csv", "a.parquet", "a.jsonl.gz"])
def test_a_mixed_and_packed_stream_goes_on_exactly_from_any_step(streamed, write, name):
    shares = {write(name): 3, write("b.jsonl", ROWS[:7]): 1}
    source = streamed(train_file=shares, packing=True, system_prompt="the cat", steps=24, per_device_batch_size=3)
    whole, report = list(batches(source)), source.report()
    counts = collections.Counter(place.rpartition(":")[0] for place in places(source, whole))
    assert counts.total() > 160 and counts[next(iter(shares))] / counts.total() == pytest.approx(0.75, abs=0.02)
    assert all(len(batch.work.positions) < batch.total_length for batch in whole)
    for step in (5, 14, 23):
        assert arrays(batches(source, step, whole[step - 1].source_state)) == arrays(whole[step:])
        assert source.report() == report


def test_neither_the_start_nor_a_resume_parses_more_than_a_few_windows(streamed, write, monkeypatch):
    parsed, parse = [], json_rows.parse_json
    monkeypatch.setattr(json_rows, "parse_json", lambda text: parsed.append(text) or parse(text))
    source = streamed(train_file=write("a.jsonl", ROWS * 50), steps=101)
    found = batches(source)
    next(found)
    assert len(parsed) <= 17 + 2 * 48
    *_, before, last = found
    parsed.clear()
    assert arrays(batches(source, 100, before.source_state)) == arrays([last]) and len(parsed) <= 3 * 48


def test_a_window_of_records_that_are_far_longer_than_the_samples_holds_fewer(streamed, write, monkeypatch):
    monkeypatch.setattr(pipeline, "SAMPLE_BYTES", 1000)  # So a window has room for 12,000.
    source = streamed(train_file=write("a.jsonl", ROWS[:48] + [row | {"note": "x" * 1000} for row in ROWS[48:]]))
    lines = [int(place.rpartition(":")[2]) for place in places(source)]
    assert [sorted(lines[start : start + 12]) for start in (48, 60)] == [list(range(n, n + 12)) for n in (49, 61)]


@pytest.mark.parametrize(("sizes", "by_file"), [([120], False), ([60, 60], True), ([110, 10], False)])
def test_the_parts_of_two_hosts_have_no_row_in_common(streamed, write, tmp_path, monkeypatch, sizes, by_file):
    for number, size in enumerate(sizes):
        write(f"{number}.jsonl", ROWS[:size])
    source = streamed(train_file=str(tmp_path / "*.jsonl"))
    with monkeypatch.context() as patch:
        patch.setattr(stream, "jax", types.SimpleNamespace(process_count=lambda: 2))
        found = batches(source)
    found = list(found)  # One host goes on with both parts.
    assert found[0].source_state["by_file"] == [by_file] and len(set(places(source, found))) == 120


def test_a_bad_row_is_named_and_a_mended_file_goes_on_from_the_same_row(streamed, write, logs):
    rows = [*ROWS[:40], ROWS[40] | {"note": "x"}, *ROWS[41:]]
    path = write("a.jsonl", [*rows[:70], {"prompt": "no reply", "completion": ""}, *rows[71:]])
    source, found = streamed(train_file=path, **IN_ORDER), []
    with pytest.raises(sft.UserError, match=r"a\.jsonl:71: "):
        found.extend(batches(source))
    assert len(found) == 16 and logs.text.count("Columns not used: note") == 1
    skipping = streamed(train_file=path, skip_bad_rows=True, **IN_ORDER)
    assert f"{path}:71" not in places(skipping, batches(skipping, 16, found[-1].source_state))
    assert "skipped as bad" in logs.text and "a.jsonl:71" in skipping.report()[1]

    Path(path).write_text(as_lines(rows), newline="\r\n")  # An editor may save every line anew.
    mended = streamed(train_file=path, **IN_ORDER)
    assert places(mended, batches(mended, 16, found[-1].source_state)) == [f"{path}:{n}" for n in range(65, 121)]


def test_a_late_token_that_the_model_lacks_is_named(streamed, write):
    source = streamed(train_file=write("a.jsonl", [{"input_ids": [5, 6]}] * 30 + [{"input_ids": [5, 20]}]), **IN_ORDER)
    source._vocab_size = 20
    with pytest.raises(sft.UserError, match=r"a\.jsonl:31 has token id 20"):
        list(batches(source))


@pytest.fixture
def bucket(monkeypatch):
    """A file system in memory answers for `gs://`, so no URL is ever opened."""

    class Bucket(MemoryFileSystem):
        store, pseudo_dirs, cachable = {}, [""], False

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("gs://"))

        def _open(self, path, mode="rb", **options):
            """To read, the kind of file that gcsfs and the Hub give."""
            return (
                AbstractBufferedFile(self, path, block_size=500)
                if mode == "rb"
                else super()._open(path, mode, **options)
            )

    monkeypatch.setattr(fsspec, "url_to_fs", lambda url: (Bucket(), Bucket._strip_protocol(url)))
    return Bucket()


@pytest.mark.parametrize(
    ("name", "url"),
    [("a.parquet", "gs://b/test/a.parquet"), ("a.jsonl.gz", "gs://b/test/"), ("a.csv", "gs://b/test/*")],
)
def test_a_bucket_gives_the_batches_of_local_files(streamed, read, write, bucket, name, url):
    bucket.pipe({f"b/test/{name}": FORMATS[name](ROWS), "b/test/valid.jsonl": as_lines(ROWS[:3]).encode()})
    source = streamed(train_file=url)
    assert len(read(train_file=url, eval_file="gs://b/test", streaming=True).eval.examples) == 3
    whole = list(batches(source))
    assert arrays(whole) == arrays(batches(streamed(train_file=write(name))))
    assert arrays(batches(source, 20, whole[19].source_state)) == arrays(whole[20:])
    bucket.rm(f"b/test/{name}")
    with pytest.raises(sft.UserError, match=f"gs://b/test/{name}: "):
        list(batches(source))
    with pytest.raises(sft.UserError, match=r"gs://b/none: no such file"):
        streamed(train_file="gs://b/none")
    with pytest.raises(sft.UserError, match="streaming=true reads gs://"):
        streamed(train_file=url, streaming=False)


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "python"])
def test_a_data_set_streams_shard_by_shard(streamed, write, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    keys = {"hf_path": tmp_path / "set"}
    if kind == "python":
        keys = {
            "train_file": "given",
            "objects": {"train_file": datasets.Dataset.from_list(ROWS).to_iterable_dataset(2)},
        }
    for number in range(2 if kind != "python" else 0):
        (tmp_path / f"set/train-{number}.{kind}").write_bytes(FORMATS[f"a.{kind}"](ROWS[60 * number :][:60]))
    source = streamed(steps=35, **keys, **IN_ORDER)
    whole = list(batches(source))
    assert arrays(whole) == arrays(batches(streamed(train_file=write("a.jsonl"), steps=35, **IN_ORDER)))
    assert arrays(batches(source, 22, whole[21].source_state)) == arrays(whole[22:])
    assert not list(tmp_path.glob("cache/**/*.arrow"))


@pytest.mark.parametrize(("seconds", "is_suggested"), [(0, True), (600, False)])
def test_streaming_is_suggested_for_data_that_takes_long(read, write, monkeypatch, logs, seconds, is_suggested):
    monkeypatch.setattr(advice, "SMALLEST_TIMED_BYTES", 0)
    monkeypatch.setattr(advice, "LONG_SECONDS", seconds)
    assert len(np.unique(read(train_file=write("a.jsonl")).train.examples.index["row"])) == 120
    assert ("With streaming=true" in logs.text) == is_suggested


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"steps": None}, "needs steps"),
        ({"eval_holdout_fraction": 0.1}, "Set eval_file"),
        ({"reward": "exact_match"}, "reward and streaming"),
        ({"use_dpo": True}, "dpo.algo=orpo"),
        ({"train_file": iter(ROWS)}, "IterableDataset"),
    ],
)
def test_what_cannot_stream_is_refused_before_anything_is_read(keys, message):
    with pytest.raises(sft.UserError, match=message):
        sft.finetune(**{"model": "a/b", "train_file": "none.jsonl", "streaming": True, "steps": 1} | keys)
