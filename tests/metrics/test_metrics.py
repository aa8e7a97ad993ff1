"""The clock and the logger under Tunix's real loop, with a simulated device and simulated time."""

import dataclasses
import json
import signal
import threading
from concurrent.futures import Future
from unittest import mock

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import wandb
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.pallas import tpu as pallas_tpu
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sft
from sft.adapters.hooks import Hooks
from sft.adapters.loop import SftTrainer
from sft.data.batching.batches import Batch, Work
from sft.metrics.chips import peak_tflops
from sft.metrics.clock import StepClock, Timed
from sft.metrics.logger import BufferedLogger, Counts
from sft.metrics.sinks import Sink, WandbSink
from sft.models.flops import FlopCount
from sft.models.kernels import blas
from sft.models.mixers.attention import AttentionMixer
from sft.training.callbacks import Evaluation
from sft.training.feed import TrainFeed
from sft.training.steps import Steps
from tests import tiny
from tests.tiny import signal_at


class Recorder(Sink):
    def __init__(self, events):
        self.events, self.lines = events, []

    def write(self, line):
        self.lines.append(line)
        self.events.append(f"write {'eval' if 'eval/avg_loss' in line else 'train'} {line['step']}")


class Device:
    """Runs work in order. The host's time passes only when it is told to, and the waiter's is when its work ended."""

    def __init__(self):
        self.host = self.free = 0.0
        self._thread = threading.local()

    def now(self):
        return getattr(self._thread, "time", self.host)

    def dispatch(self, seconds):
        device, self.free = self, max(self.free, self.host) + seconds
        ready = self.free

        class Output:
            def block_until_ready(self):
                device._thread.time = ready

            def __array__(self, *_, **__):
                return np.array(2.0)

        return Output()


def simulate(steps, eval_batches):
    device, events = Device(), []
    clock, recorder = StepClock(device.now), Recorder(events)
    logger = BufferedLogger([recorder], devices=1)

    def train_step(tokens):
        events.append("train")
        keys = ("learning/loss", "learning/grad_norm", "learning/total_weights")
        return jnp.ones(()), dict.fromkeys(keys, device.dispatch(1.0)), jnp.ones(())

    def eval_step(tokens):
        events.append("eval")
        return jnp.ones(()), dict.fromkeys(("avg_loss", "total_weights"), device.dispatch(0.3))

    eval_step.end_pass = lambda: None

    def batches(count):
        return grain.MapDataset.source([Batch((1,), np.arange(1), 10, Work(np.arange(10), 10))] * count)

    feed = TrainFeed((batch for batch in batches(steps)), 0, clock, logger)
    hooks = Hooks(clock, logger, lambda *_: 1e12, feed, batches(eval_batches) if eval_batches else None)
    callbacks = [Evaluation(logger, 1 if eval_batches else None, steps)]
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    SftTrainer(model, None, Steps(train_step, eval_step), hooks, callbacks, skip_sharding_optimizer=True).run()
    clock.close()
    return events, recorder.lines


@pytest.mark.parametrize("eval_batches", [0, 2])
def test_a_train_step_holds_no_eval_time(eval_batches):
    lines = simulate(3, eval_batches)[1]
    train, evals = ([line for line in lines if key in line] for key in ("learning/loss", "eval/avg_loss"))
    assert [line["perf/step_time_seconds"] for line in train] == pytest.approx([1.0] * 3)
    assert [line["perf/per_device_tokens_per_sec"] for line in train] == pytest.approx([10.0] * 3)
    assert [(line["eval/seconds"], line["eval/step_time_seconds"]) for line in evals] == [pytest.approx((0.6, 0.3))] * (
        4 if eval_batches else 0
    )


def test_the_next_step_is_dispatched_before_the_last_one_is_written():
    assert ", ".join(simulate(2, 1)[0]) == (
        "eval, train, write eval 0, eval, write train 1, train, write eval 1, eval, write train 2, write eval 2"
    )


def test_the_parts_add_up_and_only_an_idle_device_counts_as_waiting_for_data():
    device = Device()
    clock = StepClock(device.now)
    device.host += 5
    with clock.part("compile"):
        device.host += 7
    clock.end_startup()
    timed = []
    for loading in (0.5, 0.4, 2.6):  # The second is hidden behind the first step; 1.6 s of the third is too.
        with clock.loading():
            device.host += loading
        clock.start()
        timed.append(clock.stop("train", device.dispatch(1.0)).result())
    device.host = device.free + 0.25
    with clock.part("checkpoints"):
        device.host += 3
    assert [step.seconds for step in timed] == pytest.approx([1, 1, 1])
    assert clock.split() == pytest.approx(
        {"startup": 5, "compile": 7, "train": 3, "eval": 0, "data_wait": 1.5, "checkpoints": 3, "other": 0.25}
    )


@given(seconds=st.sampled_from([0, 1e-9, 1, 1e9]), tokens=st.integers(0, 9), loss=st.floats(0, 1e30))
def test_no_duration_or_count_breaks_the_logger(seconds, tokens, loss):
    def done(**outputs):
        future = Future()
        future.set_result(Timed(0, seconds, {key: np.array(value) for key, value in outputs.items()}))
        return future

    recorder = Recorder([])
    logger = BufferedLogger([recorder], devices=2, peak_tflops=100)
    outputs = {"learning/loss": loss, "learning/grad_norm": 0, "learning/total_weights": tokens}
    logger.add_train(1, done(**outputs), np.arange(1), Counts(tokens, tokens, 1e12 * tokens))
    logger.add_eval(1, done(avg_loss=loss, total_weights=tokens), np.arange(1), 0, 1)
    logger.flush()
    assert len(json.loads(json.dumps(recorder.lines, allow_nan=False))) == 2
    assert recorder.lines[0]["perf/mfu"] == pytest.approx(tokens / 2 / seconds / 100 if seconds else 0)


@pytest.mark.parametrize("lora", [False, True])
def test_the_flop_count_agrees_with_xla(tmp_path, use_devices, monkeypatch, lora):
    """XLA counts a loop's body once, so this is one layer, one attention tile and one chunk of the loss."""
    use_devices(1)
    monkeypatch.setattr(blas, "is_faster", lambda *_: False)  # XLA cannot count inside a library.
    shape = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 1, "vocab_size": 2048}
    (tmp_path / "config.json").write_text(json.dumps(tiny.SHAPE | shape | {"model_type": "llama"}))
    keys = {
        "model": tmp_path,
        "weights": "random",
        "remat_policy": "none",
        "attention": "dot_product",  # XLA cannot count inside a native kernel.
        "lora.enable_lora": lora,
        "lora.lora_rank": 64,
    }
    model, spec = tiny.load(keys | {"weight_dtype": "float32"})
    step, count = tiny.train_step(model, spec, (1, 1, 128), optax.identity())[0], FlopCount.of(model)
    # The tile computes its masked half too, and its scores a second time.
    whole_tile = dataclasses.replace(count, mixers=dict.fromkeys(count.mixers, 2 * 7 / 6))
    # A frozen first layer needs no gradient for the inputs of q, k and v.
    skipped = 2 * 128 * (512 * 1024 + 3 * 512 * 64) if lora else 0
    assert step.compiled.cost_analysis()["flops"] == pytest.approx(whole_tile(np.arange(128), 128) - skipped, rel=0.03)


@given(lengths=st.lists(st.integers(1, 20), min_size=1, max_size=4), window=st.none() | st.integers(1, 25))
def test_attention_flops_count_the_pairs_that_see_each_other(lengths, window):
    pairs = sum(q - k < (window or 99) for length in lengths for q in range(length) for k in range(q + 1))
    mixer = AttentionMixer(
        heads=3, kv_heads=1, head_dim=5, value_dim=5, rotary_dim=5, query_scale=1, rope=None, window=window
    )
    assert FlopCount(0, 0, {mixer: 7})(np.concatenate([np.arange(n) for n in lengths]), 0) == pairs * 7 * 6 * 3 * (
        5 + 5
    )


def test_chips_with_similar_names_get_their_own_peak():
    peaks = {"H100 PCIe": 756, "H100 80GB HBM3": 989, "L40S": 362, "L4": 121, "A100-SXM4-80GB": 312, "A10": 125}
    peaks |= {"A10G": 70, "B200": 2250, "GB200": 2500, "GeForce RTX 4090": 165.2, "GeForce RTX 5090": 209.5, "T4": 65}
    peaks |= dict.fromkeys(["RTX A1000", "T400", "GeForce RTX 4090 Laptop GPU", "A100-SXM4-40GB MIG 1g.5gb"])
    assert {name: peak_tflops(f"NVIDIA {name}") for name in peaks} == peaks


@pytest.mark.parametrize(
    ("kind", "version", "cores"),
    [
        ("TPU v4", "v4", 2),
        ("TPU v5", "v5p", 2),
        ("TPU v5 lite", "v5e", 1),
        ("TPU v6 lite", "v6e", 1),
        ("TPU7x", "7x", 1),
    ],
)
def test_the_peak_of_a_tpu_is_the_one_that_jax_knows(kind, version, cores):
    per_core = pallas_tpu.get_tpu_info_for_chip(pallas_tpu.ChipVersion(version), cores).bf16_ops_per_second
    assert peak_tflops(kind) == pytest.approx(cores * per_core / 1e12, rel=0.005)


def test_an_unknown_chip_says_once_that_mfu_is_left_out(finetune, logs):
    run = finetune(dtype="bfloat16")
    assert logs.text.count("MFU is left out") == 1 and not tiny.column(run, "perf/mfu")


def read_tensorboard(run):
    events = EventAccumulator(str(run.path / "tensorboard"), purge_orphaned_data=False).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def assert_tensorboard_equals_metrics(run):
    tags = {tag for line in run.metrics for tag in line} - {"step"}
    expected = {tag: [(line["step"], pytest.approx(line[tag])) for line in run.metrics if tag in line] for tag in tags}
    assert read_tensorboard(run) == expected


def test_a_run_reaches_every_sink_and_the_profiler(finetune):
    run = finetune(eval_interval=2, profiler="xplane", enable_wandb=True)
    assert [line["step"] for line in run.metrics if "eval/avg_loss" in line] == [0, 2, 3]
    assert min(tiny.column(run, "perf/step_time_seconds")) > 0
    assert_tensorboard_equals_metrics(run)
    assert b"learning/grad_norm" in next(run.path.glob("wandb/offline-*/*.wandb")).read_bytes()
    trace = jax.profiler.ProfileData.from_file(str(next(run.path.rglob("*.xplane.pb"))))
    assert {"train", "eval"} <= {event.name for plane in trace.planes for line in plane.lines for event in line.events}


def test_a_resumed_run_continues_its_wandb_run(finetune, monkeypatch):
    sent, log = [], wandb.Run.log
    monkeypatch.setattr(wandb.Run, "log", lambda self, line: (sent.append((self.id, line)), log(self, line)))
    signal_at(monkeypatch, 2, signal.SIGTERM)
    with pytest.raises(sft.Interrupted):
        finetune(enable_wandb=True, enable_checkpointing=True)
    before = len(sent)
    run = finetune(enable_wandb=True, enable_checkpointing=True, steps=4)
    # Offline, W&B starts each attempt empty, so the latest is given the whole run.
    assert len({run_id for run_id, _ in sent}) == 1 and [line for _, line in sent[before:]] == run.metrics


@pytest.mark.parametrize(("held", "last_step", "missing"), [(2, 1, 3), (3, 1, 2), (5, 2, 0), (9, 6, 0)])
def test_wandb_is_sent_the_lines_that_a_kill_kept_from_it(tmp_path, monkeypatch, held, last_step, missing):
    history = [{"step": step, "line": number} for number, step in enumerate([0, 1, 1, 2, 2])]
    resumed = mock.create_autospec(wandb.Run, id="kept", resumed=True, step=held, summary={"step": last_step})
    init = mock.create_autospec(wandb.init, return_value=resumed)
    monkeypatch.setattr(wandb, "init", init)
    (tmp_path / "wandb_id.txt").write_text("kept")
    WandbSink(tmp_path, "project", {}).begin(history)
    assert (init.call_args.kwargs["id"], init.call_args.kwargs["resume"]) == ("kept", "allow")
    assert [call.args[0] for call in resumed.log.call_args_list] == history[len(history) - missing :]
