"""Jobs of several hosts: how they are recognised, and real pairs of processes on 127.0.0.1."""

import contextlib
import http.server
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time

import jax
import pytest
from jax._src import cloud_tpu_init
from jax._src.clusters import ClusterEnv, GceTpuCluster

import sft
from sft.config import load_config
from sft.sharding import cluster, hosts
from sft.storage.run_folder import RunFolder
from tests import reference, tiny

SLURM = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4"}
SLURM |= {"SLURM_PROCID": "1", "SLURM_LOCALID": "1", "SLURM_NODEID": "0", "SLURM_STEP_TASKS_PER_NODE": "2(x2)"}
ONE_A_NODE = {"SLURM_LOCALID": "0", "SLURM_NODEID": "1", "SLURM_STEP_TASKS_PER_NODE": "1(x4)"}

DORA_AND_A_TOKEN = {"lora.use_dora": True, "add_tokens": "[<new>]", "enable_checkpointing": True}


@pytest.fixture
def join(monkeypatch):
    """Joins in an environment, and returns the calls that were made to `jax.distributed.initialize`."""

    def run(environment):
        calls = []
        monkeypatch.setattr(jax.distributed, "initialize", lambda **keys: calls.append(keys))
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        hosts.join_hosts(load_config({"model": "a/b"}))
        return calls

    return run


@pytest.fixture(autouse=True)
def no_planned_tpu(monkeypatch):
    monkeypatch.delenv("TPU_WORKER_HOSTNAMES", raising=False)  # Planning for a TPU sets it.


@pytest.mark.parametrize(
    ("environment", "joins"),
    [
        ({}, False),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, False),
        ({"TPU_PROCESS_ADDRESSES": "local"}, False),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "1"}, False),
        ({"SLURM_STEP_NUM_TASKS": "1", "SLURM_NTASKS": "4"}, False),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, True),
        ({"TPU_PROCESS_ADDRESSES": "a:1,b:1"}, True),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, True),
        ({"MEGASCALE_NUM_SLICES": "2"}, True),
        ({"SLURM_STEP_NUM_TASKS": "2"}, True),
    ],
)
def test_only_a_job_of_several_hosts_looks_for_peers(join, environment, joins):
    assert bool(join(environment)) == joins


@pytest.mark.parametrize(
    ("workers", "slices", "joins"),
    [("a:b:127.0.0.1", 1, False), ("a:b:127.0.0.1,c:d:127.0.0.1", 1, True), ("a:b:127.0.0.1", 2, True)],
)
def test_a_tpu_vm_joins_only_if_its_metadata_lists_other_hosts(join, monkeypatch, workers, slices, joins):
    answers = {"worker-network-endpoints": workers, "tpu-env": f"MEGASCALE_NUM_SLICES: '{slices}'"}

    class Metadata(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(answers[self.path.rpartition("/")[2]].encode())

    jax.devices()
    monkeypatch.setattr(cloud_tpu_init, "running_in_cloud_tpu_vm", True)
    monkeypatch.setattr(GceTpuCluster, "is_env_present", lambda: True)
    monkeypatch.setattr(cluster, "has_backend_started", lambda: False)
    with http.server.HTTPServer(("127.0.0.1", 0), Metadata) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        calls = join({"GCE_METADATA_IP": f"127.0.0.1:{server.server_port}", "JAX_PLATFORMS": "tpu,cpu"})
        server.shutdown()
    assert bool(calls) == joins


def test_the_keys_of_a_job_come_together(monkeypatch):
    with pytest.raises(sft.UserError, match="Set coordinator_address and process_id"):
        hosts.join_hosts(load_config({"model": "a/b", "num_processes": 2}))
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "127.0.0.1,127.0.0.1")
    monkeypatch.setattr(jax.distributed, "initialize", lambda **keys: pytest.fail("one process joins nobody"))
    hosts.join_hosts(load_config({"model": "a/b", "num_processes": 1}))


def test_a_pod_whose_backend_has_started_is_told_what_to_run_first(monkeypatch):
    jax.devices()
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "127.0.0.1,127.0.0.1")
    with pytest.raises(sft.UserError, match=r"run jax.distributed.initialize\(\) first"):
        hosts.join_hosts(load_config({"model": "a/b"}))


def test_one_host_of_a_pod_generates_on_its_cpu_without_waiting_for_the_others(model_folder):
    keys = {"model": model_folder("llama"), "prompt": "the cat", "max_new_tokens": 1}
    with tiny.start("generate", keys, env=os.environ | {"TPU_WORKER_HOSTNAMES": "127.0.0.1,127.0.0.1"}) as process:
        log = process.communicate()[1]
    assert process.returncode == 0 and "uses the CPU" in log, log


def test_jax_tells_a_tpu_vm_and_a_started_backend_as_we_read_them():
    code = (
        "import jax; from sft.sharding import cluster; assert cluster.has_tpu() and not cluster.has_backend_started(); "
        "jax.devices(); assert cluster.has_backend_started()"
    )
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"JAX_FORCE_TPU_INIT": "1"}, cwd=tiny.ROOT, check=True
    )
    assert not cluster.has_tpu()


@pytest.mark.parametrize(
    ("environment", "gpus"),
    [
        (ONE_A_NODE | {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, [0, 1, 2, 3]),
        (ONE_A_NODE, []),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_GPUS_ON_NODE": "4"}, [2, 3]),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, [1]),
        ({"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_PER_TASK": "2"}, [0, 1]),
        ({"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_ON_NODE": "4"}, [0, 1]),
        ({"CUDA_VISIBLE_DEVICES": "0"}, [0]),
        ({}, [1]),
    ],
)
def test_a_slurm_task_gets_all_of_its_gpus_and_no_others(join, monkeypatch, environment, gpus):
    """What is compared is what JAX makes of our arguments. An empty list leaves all GPUs visible."""
    jax.devices()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (call,) = join(SLURM | environment)
    address, count, rank, found = ClusterEnv.auto_detect_unset_distributed_params(**call, initialization_timeout=1)
    assert (address.partition(":")[0], count, rank, found) == ("127.0.0.1", 4, 1, gpus)


@contextlib.contextmanager
def two_hosts(keys, folders=(tiny.ROOT, tiny.ROOT), second=(), command="train"):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    keys = {"per_device_batch_size": 1, "num_processes": 2, "coordinator_address": address} | keys
    env = os.environ | {
        "JAX_NUM_CPU_DEVICES": "2",
        "PYTHONPATH": str(tiny.ROOT),
        "JAX_COORDINATOR_BIND_ADDRESS": address,
    }
    processes = [
        tiny.start(command, keys | dict(changes) | {"process_id": i}, env=env, cwd=folders[i])
        for i, changes in enumerate([(), second])
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()


def endings(processes):
    return [(*process.communicate(timeout=240), process.returncode) for process in processes]


def test_hosts_that_do_not_share_the_run_folder_all_exit_2_before_training(keys, tmp_path):
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        folder.mkdir()
    with two_hosts(keys | {"base_output_directory": "runs", "enable_checkpointing": True}, folders) as processes:
        for _, log, code in endings(processes):
            assert code == 2 and "base_output_directory=runs is not shared" in log, log
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize(("data", "message"), [("missing", "missing.jsonl: no such file"), ("other", "train data: 24")])
def test_a_mistake_on_one_host_stops_all(keys, tmp_path, data, message):
    shutil.copy(keys["eval_file"], tmp_path / "other.jsonl")
    with two_hosts(keys, second={"train_file": tmp_path / f"{data}.jsonl"}) as processes:
        for _, log, code in endings(processes):
            assert code == 2 and message in log, log


def test_two_processes_predict_together(finetune, eval_chats, tmp_path):
    """With DoRA and a new token, whose values start from base weights that no one host holds."""
    trained = finetune(**DORA_AND_A_TOKEN, steps=1, eval_interval=-1)
    keys = {"run": trained.path, "input_file": eval_chats, "output": tmp_path / "out.jsonl", "max_new_tokens": 6}
    with two_hosts(keys, command="predict") as processes:
        leader, follower = endings(processes)
    assert (leader[2], follower[2]) == (0, 0) and "on 4 x cpu" in leader[1], (leader, follower)
    assert "Wrote 7 rows" in leader[0] and "Wrote" not in follower[0]
    trained.predict(eval_chats, tmp_path / "alone.jsonl", max_new_tokens=6)
    assert keys["output"].read_text() == (tmp_path / "alone.jsonl").read_text()


@pytest.mark.parametrize("command", tiny.in_ci(["train", "evaluate", "predict"], "train"))
def test_a_signal_to_one_process_during_start_up_stops_both(keys, eval_chats, tmp_path, command):
    if command == "predict":
        keys = {"model": keys["model"], "input_file": eval_chats, "output": tmp_path / "out.jsonl"}
    with two_hosts(keys, command=command) as processes:
        assert any("examples" in line or "reading the column" in line for line in processes[1].stderr)
        processes[1].terminate()
        for _, log, code in endings(processes):
            assert code == 128 + signal.SIGTERM and "Stopped by a signal to host 1" in log, log


@pytest.mark.exhaustive
def test_two_processes_evaluate_together(trained):
    with two_hosts({"run": trained.path, "eval_metrics": "exact_match"}, command="evaluate") as processes:
        leader, follower = endings(processes)
    assert (leader[2], follower[2]) == (0, 0) and "on 4 x cpu" in leader[1], (leader, follower)
    assert json.loads(leader[0].splitlines()[-1])["eval/avg_loss"] == pytest.approx(trained.evaluate()["eval/avg_loss"])


@pytest.mark.exhaustive
def test_two_processes_train_and_restore_dora_and_new_tokens_as_one_does(finetune, keys, tmp_path):
    def on_two_hosts(name, changes):
        with two_hosts(keys | changes | {"run_name": name, "dcn_fsdp_parallelism": 2}) as processes:
            for _, log, code in endings(processes):
                assert code == 0, log
        return sft.open_run(keys["base_output_directory"] / name)

    alone, together = finetune(**DORA_AND_A_TOKEN), on_two_hosts("together", DORA_AND_A_TOKEN)
    losses = tiny.column(alone, "eval/avg_loss")
    assert tiny.column(together, "eval/avg_loss") == pytest.approx(losses, rel=1e-5)
    together.export(tmp_path / "adapter", merge=False)
    restored = on_two_hosts("restored", {"lora.lora_restore_path": tmp_path / "adapter"})
    assert tiny.column(restored, "eval/avg_loss")[0] == pytest.approx(losses[-1], rel=1e-5)


@pytest.mark.exhaustive
def test_two_processes_sweep_past_a_divergence_and_write_one_report(keys, trained_once):
    with two_hosts(keys | {"learning_rate": "[1e30, 3e-3]"}, command="sweep") as processes:
        leader, follower = endings(processes)
    assert (leader[2], follower[2]) == (0, 0) and "The report is" in leader[0] and "report" not in follower[0], leader
    runs = sft.list_runs(keys["base_output_directory"])
    assert [row["status"] for row in runs.rows] == ["finished", "failed"]
    assert tiny.column(runs[0], "learning/loss") == pytest.approx(tiny.column(trained_once, "learning/loss"), rel=1e-4)


def test_two_processes_match_pytorch_stop_together_and_resume(keys, chats, eval_chats):
    keys |= {"enable_checkpointing": True, "dcn_data_parallelism": 2, "report_prompts": 2, "report_max_new_tokens": 12}
    folder = RunFolder(keys["base_output_directory"] / "run")

    def run_job(steps, stop_early):
        with two_hosts(keys | {"steps": steps}) as processes:
            while stop_early and len(folder.metrics()) < 6 and processes[0].poll() is None:
                time.sleep(0.05)
            if stop_early:
                processes[1].terminate()
            return endings(processes)

    leader, follower = run_job(2, stop_early=False)
    assert (leader[2], follower[2]) == (0, 0), (leader, follower)
    assert "step 2/2" in leader[1] and "step 2/2" not in follower[1] and "Results" not in follower[0]
    answers = folder.read_json("answers.json")
    assert len(answers["examples"]) == 2 and answers["forgetting"]["drift"] > 0 and not answers["notes"]
    assert answers["suspects"]["ranked"] == 8 and "answer" in answers["suspects"]["rows"][0]
    leader, follower = run_job(100_000, stop_early=True)
    assert (leader[2], follower[2]) == (128 + signal.SIGTERM,) * 2, (leader, follower)
    run, expected = sft.open_run(folder.path), reference.full(keys["model"], chats, eval_chats)
    assert "Resuming from step 2" in leader[1] and (folder.checkpoints / str(run.metrics[-1]["step"])).is_dir()
    for key in ("learning/loss", "learning/grad_norm", "perf/tokens"):
        assert tiny.column(run, key)[:3] == pytest.approx(expected[key], rel=1e-4)
    assert tiny.column(run, "eval/avg_loss")[0] == pytest.approx(expected["eval/avg_loss"][0], rel=1e-4)
    first = [reference.mean_loss(reference.load(keys["model"]), [row]).item() for row in reference.encode(chats)[:4]]
    assert tiny.visits(run)["loss"][:4].tolist() == pytest.approx(first, rel=1e-4)
