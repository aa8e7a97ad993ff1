"""Runs in an object store. A local folder stands in for the bucket, and no URL is ever opened."""

import json
import signal
import time

import orbax.checkpoint as ocp
import pytest
from etils import epath

import sft
from sft import checkpoints, mirror
from sft.folder import RunFolder
from tests.test_endings import learning, signal_at

URL = "gs://bucket/runs"


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "open_url", lambda url: epath.Path(tmp_path / url.removeprefix("gs://")))
    return tmp_path / "bucket/runs"


def test_a_run_in_a_store_resumes_and_exports_and_is_an_ordinary_run_folder(finetune, bucket, tmp_path, monkeypatch):
    whole = finetune(run_name="whole")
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
    folder, other = (RunFolder._at(f"{URL}/run") for _ in range(2))
    with folder.locked(), pytest.raises(sft.UserError, match="in use by a live run"), other.locked():
        pass
    (bucket / "run" / mirror.LEASE_FILE).write_text(json.dumps({"until": time.time() - 1}))
    monkeypatch.setattr(mirror, "UPLOAD_SECONDS", 0.01)
    with folder.locked():
        folder.write("data.txt", "written")
        deadline = time.time() + 60
        while not (bucket / "run/data.txt").exists():
            assert time.time() < deadline


def test_a_checkpoint_that_a_store_has_not_marked_complete_is_not_listed(tmp_path, monkeypatch):
    for step in ("1", "2"):
        (tmp_path / step).mkdir()
    monkeypatch.setattr(ocp.step, "is_path_finalized", lambda path: path.name == "1")
    assert checkpoints.saved_steps(epath.Path(tmp_path)) == [1]
