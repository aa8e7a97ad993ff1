"""Runs in an object store. A local folder stands in for the bucket, and no URL is ever opened.

The stand-in fails with the errors that gcsfs itself makes of an HTTP status.
"""

import json
import shutil
import signal
import time

import orbax.checkpoint as ocp
import pytest
from etils import epath
from etils.epath import backend
from gcsfs import retry

import sft
from sft import export, report, train
from sft.storage import checkpoints, remote
from sft.storage.run_folder import RunFolder
from tests import reference, tiny
from tests.tiny import learning, signal_at

URL = "gs://bucket/runs"


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "open_url", lambda url: epath.Path(tmp_path / url.removeprefix("gs://")))
    monkeypatch.setattr(remote, "RETRY_SECONDS", (0, 0))
    return tmp_path / "bucket/runs"


@pytest.fixture
def outage(bucket, monkeypatch):
    """Makes the next `times` requests for a name in the bucket answer with an HTTP status. Returns those left."""

    def start(status, times, name="", methods=("open", "exists", "isdir", "listdir", "glob")):
        left = [status] * times

        def failing(original):
            def call(path, *arguments, **options):
                if str(path).startswith(str(bucket.parent)) and name in str(path) and left:
                    retry.validate_response(left.pop(), b"no", str(path))
                return original(path, *arguments, **options)

            return call

        for method in methods:
            monkeypatch.setattr(backend.os_backend, method, failing(getattr(backend.os_backend, method)))
        return left

    return start


def wait_until(holds):
    deadline = time.time() + 60
    while not holds():
        assert time.time() < deadline
        time.sleep(0.01)


def test_a_run_in_a_store_resumes_and_exports_and_is_an_ordinary_run_folder(
    finetune, trained_once, bucket, tmp_path, monkeypatch
):
    whole = trained_once
    signal_at(monkeypatch, 2, signal.SIGTERM)
    with pytest.raises(sft.Interrupted, match="checkpoint of step 2"):
        finetune(base_output_directory=URL, enable_checkpointing=True)
    finetune(base_output_directory=URL, enable_checkpointing=True)
    assert learning(sft.open_run(f"{URL}/run")) == learning(sft.open_run(bucket / "run")) == learning(whole)
    assert len(list(bucket.glob("run/tensorboard/*"))) == 1 and not list(bucket.glob("run/.*"))
    assert sft.open_run(f"{URL}/run").export(tmp_path / "tuned") < 1e-5
    (bucket / "run/report.html").unlink()
    assert sft.write_report(f"{URL}/run").exists()


def test_a_live_run_uploads_as_it_goes_and_keeps_others_out_until_its_lease_ends(bucket, monkeypatch):
    folder, other = (RunFolder.at(f"{URL}/run") for _ in range(2))
    with folder.locked(), pytest.raises(sft.UserError, match="in use by a live run"), other.locked():
        pass
    (bucket / "run" / remote.LEASE_FILE).write_text(json.dumps({"until": time.time() - 1}))
    monkeypatch.setattr(remote, "UPLOAD_SECONDS", 0.01)
    with folder.locked():
        folder.write("data.txt", "written")
        wait_until((bucket / "run/data.txt").exists)


def test_a_checkpoint_that_a_store_has_not_marked_complete_is_not_listed(tmp_path, monkeypatch):
    for step in ("1", "2"):
        (tmp_path / step).mkdir()
    monkeypatch.setattr(ocp.step, "is_path_finalized", lambda path: path.name == "1")
    assert checkpoints.saved_steps(epath.Path(tmp_path)) == [1]


@pytest.mark.parametrize("status", [401, 403, 408, 429, 500, 502, 503])
def test_an_outage_is_told_from_a_missing_file(status):
    with pytest.raises(Exception) as refusal:
        retry.validate_response(status, b"no", "bucket/file")
    with pytest.raises(FileNotFoundError) as missing:
        retry.validate_response(404, b"no", "bucket/file")
    assert remote.is_outage(refusal.value) and not remote.is_outage(missing.value)
    assert isinstance(refusal.value, OSError) == (status in (403, 502))


@pytest.mark.parametrize("status", [401, 403, 429, 503])
def test_a_store_that_refuses_at_the_start_exits_2(keys, outage, capsys, status):
    outage(status, 100)
    assert train.main(tiny.arguments(keys | {"base_output_directory": URL})) == 2
    assert f"Cannot read {URL}/run" in capsys.readouterr().err


def test_the_lease_and_the_uploads_outlive_an_outage(bucket, outage, monkeypatch, logs):
    monkeypatch.setattr(remote, "UPLOAD_SECONDS", 0.01)
    folder, lease = RunFolder.at(f"{URL}/run"), bucket / "run" / remote.LEASE_FILE
    with folder.locked():
        left = outage(503, 20)
        (folder.path / "latest.log").symlink_to("nowhere")
        folder.write("data.txt", "written")
        wait_until(lambda: not left)
        lease.unlink()
        wait_until(lambda: lease.exists() and (bucket / "run/data.txt").exists())
    assert "503" in logs.text and not lease.exists()


def test_metrics_that_cannot_be_uploaded_cost_no_checkpoint_and_are_kept(finetune, bucket, outage):
    outage(503, 1000, "metrics.jsonl")
    with pytest.raises(sft.RunFailed, match="They are in") as failure:
        finetune(base_output_directory=URL, enable_checkpointing=True, checkpoint_period=1)
    kept = sft.open_run(str(failure.value).partition("They are in ")[2].partition(";")[0])
    assert len(tiny.column(kept, "learning/loss")) == 3 and (bucket / "run/checkpoints/3").is_dir()
    shutil.rmtree(kept.path.parent)


def test_a_checkpoint_is_not_set_aside_as_damaged_in_an_outage(finetune, bucket, monkeypatch):
    settings = {"base_output_directory": URL, "enable_checkpointing": True, "checkpoint_period": 1}
    finetune(steps=2, **settings)
    restore = ocp.Checkpointer.restore

    def restore_all_but_the_newest(self, path, **options):
        retry.validate_response(503 if path.name == "2" else 200, b"no", str(path))
        return restore(self, path, **options)

    monkeypatch.setattr(ocp.Checkpointer, "restore", restore_all_but_the_newest)
    with pytest.raises(sft.RunFailed, match="Cannot read the checkpoint"):
        finetune(**settings)
    assert sorted(path.name for path in bucket.glob("run/checkpoints/*")) == ["1", "2"]


def test_an_export_and_a_report_go_to_a_store_and_no_url_becomes_a_folder(
    finetune, bucket, outage, eval_chats, tmp_path, monkeypatch, capsys
):
    run = finetune(enable_checkpointing=True, lora=True)
    monkeypatch.chdir(tmp_path)
    arguments = [f"run={run.path}", f"output={URL}/tuned"]
    assert export.main([*arguments, "merge=false"]) == 0 and export.main(arguments) == 2
    outage(503, 3, "model.safetensors", ["open"])
    assert export.main([*arguments, "overwrite=true"]) == 1
    assert not list(bucket.glob("tuned/[ac]*config.json")), "half an export must not load"
    outage(429, 1)
    assert export.main([*arguments, "overwrite=true"]) == 0 and not list(bucket.glob("tuned/adapter*"))
    loss = reference.mean_loss(reference.load(bucket / "tuned"), reference.encode(eval_chats)).item()
    assert loss == pytest.approx(run.metrics[-1]["eval/avg_loss"], rel=1e-4)
    assert report.main([str(run.path), f"output={URL}/page.html"]) == 0 and (bucket / "page.html").is_file()

    for url in ("s3://bucket/x", "hf://me/x", "https://127.0.0.1/x", "s3:/bucket/x", "gs://"):
        assert export.main([f"run={run.path}", f"output={url}"]) == 2 and "gs://bucket/path" in capsys.readouterr().err
        assert report.main([str(run.path), f"output={url}"]) == 2
        for key in ("base_output_directory", "jax_cache_dir", "data_cache_dir"):
            assert train.main(["model=a/b", f"{key}={url}"]) == 2 and f"{key}={url}" in capsys.readouterr().err
    assert not list(tmp_path.glob("*:"))


def test_the_runs_in_a_store_are_listed_and_reported_and_an_export_beside_them_is_not_fetched(
    trained_once, bucket, outage
):
    for name in ("first", "second"):
        shutil.copytree(trained_once.path, bucket / name)
    (bucket / "export").mkdir()
    (bucket / "export/model.safetensors").touch()
    unused = outage(403, 1, "model.safetensors")
    assert [run.path.name for run in sft.list_runs(URL)] == ["first", "second"]
    assert report.main([URL]) == 0 and "second" in (bucket / "report.html").read_text() and unused
