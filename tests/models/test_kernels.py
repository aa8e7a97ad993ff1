"""The fused attention kernels: emulated against the plain formula, and lowered for their real targets."""

import dataclasses
import math
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sft.config import load_config
from sft.config.presets import presets
from sft.errors import UserError
from sft.models.families import read_architecture
from sft.models.kernels import loops, native, splash, triton
from sft.models.kernels.attention import Kernel
from sft.models.kernels.mask import TokenPositions
from sft.models.mixers.attention import AttentionMixer, attend
from sft.models.spec import AttentionSpec, RopeSpec
from sft.setup import kernel_choice
from sft.sharding import Layout
from sft.sharding.mesh import create_mesh
from sft.sharding.rules import train_rules
from tests import reference, tiny

LENGTH = 256
KERNEL_CALLS = {"gpu": "__gpu$xla.gpu.triton", "tpu": "tpu_custom_call"}


def positions_of(rows, shared=0, width=LENGTH):
    """Each row's examples have these lengths. With `shared`, they are branches after a prefix of that many tokens."""
    segment, position, end = np.zeros((3, len(rows), width), np.int32)
    for row, lengths in enumerate(rows):
        size, lengths = sum(lengths), [shared, lengths[0] - shared, *lengths[1:]]
        segment[row, :size] = 1 if shared else np.repeat(np.arange(len(lengths)), lengths)
        position[row, :size] = np.concatenate([np.arange(shared), *(shared + np.arange(n) for n in lengths[1:])])
        end[row, :size] = np.repeat([size, *np.cumsum(lengths)[1:]], lengths)
    order = np.broadcast_to(np.arange(width), segment.shape)
    return TokenPositions(order, position, segment, end if shared else None).map(jnp.asarray)


def plain_attention(q, k, v, positions, spec, sinks=None):
    k, v = (jnp.repeat(x, spec.heads // spec.kv_heads, axis=2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * spec.query_scale
    scores = jnp.tanh(scores / spec.soft_cap) * spec.soft_cap if spec.soft_cap else scores
    distance = np.arange(q.shape[1])[:, None] - np.arange(q.shape[1])
    visible = (positions.segment[:, :, None] == positions.segment[:, None]) & (distance >= 0)
    visible &= positions.position[:, :, None] - positions.position[:, None] < (spec.window or q.shape[1])
    if positions.subtree_end is not None:
        visible &= (np.arange(q.shape[1])[:, None] < positions.subtree_end[:, None]) | (distance == 0)
    visible |= positions.order[:, :, None] == positions.order[:, None]
    scores = jnp.where(visible[:, None], scores, -jnp.inf)
    extra = [] if sinks is None else [jnp.broadcast_to(sinks[:, None, None], scores[..., :1].shape)]
    weights = jax.nn.softmax(jnp.concatenate([scores, *extra], axis=-1))[..., : q.shape[1]]
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(*q.shape[:2], -1)


@pytest.mark.parametrize("platform", ["tpu", "gpu"])
@settings(max_examples=1)
@example(rows=[[256], [70, 85, 85]], window=None, cap=None, mesh={"ici_fsdp_parallelism": 2}, shared=0)
@example(rows=[[3, 250], [130, 100]], window=40, cap=2.0, mesh={"ici_context_parallelism": 2}, shared=0)
@example(rows=[[60, 150, 40], [99, 9]], window=70, cap=2.0, mesh={"ici_context_parallelism": 2}, shared=50)
@given(
    rows=st.lists(st.lists(st.integers(1, 85), min_size=1, max_size=3), min_size=2, max_size=2),
    window=st.sampled_from([7, 129, None]),
    cap=st.sampled_from([2.0, None]),
    mesh=st.sampled_from([{"ici_context_parallelism": 2}, {"ici_tensor_parallelism": 2}]),
    shared=st.just(1),
)
def test_a_kernel_gives_the_plain_formulas_values_and_gradients(platform, rows, window, cap, mesh, shared):
    assert_equals_the_plain_formula(
        Kernel(platform, True, interpret=True), positions_of(rows, shared), window, cap, mesh
    )


@pytest.mark.parametrize("platform", ["tpu", "gpu"])
def test_the_paths_of_a_long_row_and_a_wide_head_give_the_same(monkeypatch, platform):
    monkeypatch.setattr(splash, "SPLASH_QUERIES", 128)
    monkeypatch.setattr(splash, "LARGEST_BLOCK", 128)
    # Eight inner tiles in spans of three, and both query heads of a key head in one program.
    monkeypatch.setattr(triton, "TILINGS", {128: triton.Tiling(64, 32, 4, has_separate_d_v=True)})
    monkeypatch.setattr(triton, "MOST_SPANS", 3)
    monkeypatch.setattr(triton, "ENOUGH_PROGRAMS", 1)
    positions = positions_of([[60, 150, 46], [99, 9]], shared=50)
    kernel = Kernel(platform, True, interpret=True)
    assert_equals_the_plain_formula(kernel, positions, 70, None, {"ici_fsdp_parallelism": 2})


def test_plain_attention_on_a_gpu_visits_every_tile_and_gives_the_same(monkeypatch):
    monkeypatch.setattr(loops, "waits_for_host", lambda: True)
    positions = positions_of([[60, 150, 46], [99, 9]], shared=50)
    assert_equals_the_plain_formula(Kernel("cpu"), positions, 70, None, {"ici_fsdp_parallelism": 2})


@pytest.mark.parametrize("name", tiny.in_ci(["native", "dot_product", "triton", "splash"], "native", "dot_product"))
def test_an_images_tokens_see_each_other_both_ways_whatever_the_window(name):
    positions = positions_of([[200, 56], [99, 120]], shared=50)
    order = np.array(positions.order)
    order[0, 5:45], order[0, 60:190], order[1, 101:200] = 5, 60, 101
    platform = {"triton": "gpu", "splash": "tpu"}.get(name, "cpu")
    kernel = Kernel(platform, name != "dot_product", interpret=True)
    if name == "native" and not native.is_built("attention"):
        pytest.skip("the native kernel is not built")
    mesh = {"ici_context_parallelism": 2}
    assert_equals_the_plain_formula(kernel, positions._replace(order=jnp.asarray(order)), 7, None, mesh)


def assert_equals_the_plain_formula(kernel, positions, window, cap, mesh):
    spec = AttentionSpec(4, 2, 24, 0.3, RopeSpec(1e4), window, cap)
    config, draw = load_config({"model": "a/b"} | mesh), np.random.default_rng(0)
    q, k, v = (draw.normal(size=(2, LENGTH, *size)).astype("f4") for size in [(4, 24), (2, 24), (2, 12)])
    real = (positions.segment != 0)[..., None]
    d_y = draw.normal(size=(2, LENGTH, 48)).astype("f4") * real
    assert kernel.is_fused == (kernel.name(LENGTH // 2) != "dot_product")

    def values_and_gradients(function):
        y, pull_back = jax.vjp(function, q, k, v, np.arange(4, dtype="f4") if window else None)
        return jax.tree.leaves((y * real, pull_back(d_y)))

    def fused(q, k, v, sinks):
        return attend(q, k, v, positions, [], spec, kernel, sinks)

    expected = values_and_gradients(lambda q, k, v, sinks: plain_attention(q, k, v, positions, spec, sinks))
    with Layout(create_mesh(config, jax.devices()[:2]), train_rules(config)).active():
        found = jax.jit(lambda: values_and_gradients(fused))()
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=3e-5)


@pytest.mark.parametrize("platform", tiny.in_ci(["tpu", "gpu"], "tpu"))
def test_training_through_a_kernel_matches_pytorch_and_the_run_opens_without_it(
    finetune, model_folder, chats, eval_chats, monkeypatch, platform
):
    with monkeypatch.context() as patch:
        patch.setattr(kernel_choice, "choose_kernel", lambda *_: Kernel(platform, True, interpret=True))
        patch.setattr(kernel_choice, "verified", lambda kernel, spec: kernel)
        run = finetune(
            model=model_folder("gemma2"), max_target_length=128, attention="flash", enable_checkpointing=True
        )
    assert run.evaluate()["eval/avg_loss"] == pytest.approx(run.metrics[-1]["eval/avg_loss"], rel=1e-5)
    reference.assert_matches(run, reference.full(model_folder("gemma2"), chats, eval_chats))


def lower(spec, platform, length=None):
    """The module of a trie's attention and its gradient. It takes no compiler for the platform."""
    # The GPU kernel must pad to whole tiles. Splash takes only those.
    length = length or {"gpu": 1000, "tpu": 4096}[platform]
    value_dim = getattr(spec, "value_dim", spec.head_dim)
    sizes = [(spec.heads, spec.head_dim), (spec.kv_heads, spec.head_dim), (spec.kv_heads, value_dim)]
    arrays = [jax.ShapeDtypeStruct((2, length, *size), jnp.bfloat16) for size in sizes]
    sinks = jax.ShapeDtypeStruct((spec.heads,), jnp.float32) if getattr(spec, "sinks", False) else None
    positions = TokenPositions(*[jax.ShapeDtypeStruct((2, length), jnp.int32)] * 4)

    def total(qkv, sinks, positions):
        return Kernel(platform, True).run(*qkv, positions, positions, spec, sinks).sum(dtype="f4")

    target, device = {"gpu": ("cuda", ("NVIDIA H100", None)), "tpu": ("tpu", ("TPU v4", 2))}[platform]
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=jax.sharding.AbstractDevice(*device, platform))
    unchecked = [jax.export.DisabledSafetyCheck.custom_call(KERNEL_CALLS["gpu"])]
    export = jax.export.export(jax.jit(jax.grad(total, (0, 1))), platforms=[target], disabled_checks=unchecked)
    with jax.sharding.use_abstract_mesh(mesh):
        return export(arrays, sinks, positions).mlir_module()


@pytest.mark.parametrize("platform", KERNEL_CALLS)
@pytest.mark.parametrize("preset", tiny.in_ci(presets(), "gemma2-2b", "smollm2-135m", "gpt-oss-20b", "deepseek3-test"))
def test_a_presets_attention_lowers_to_three_fused_kernels(preset, platform):
    mixers = {layer.mixer for layer in read_architecture(presets()[preset].hf_config, "")[1].layers}
    modules = [lower(mixer, platform) for mixer in mixers if isinstance(mixer, AttentionSpec)]
    assert {module.count(f"custom_call @{KERNEL_CALLS[platform]}") for module in modules} == {3}


@pytest.mark.parametrize("platform", KERNEL_CALLS)
def test_no_array_grows_faster_than_a_tries_length(platform):
    def largest_array(length):
        module = lower(AttentionSpec(1, 1, 16, 0.25, RopeSpec(1e4), None, None), platform, length)
        return max(math.prod(map(int, shape.split("x"))) for shape in re.findall(r"tensor<([\dx]+)x[a-z]", module))

    assert largest_array(2**21) == 2 * largest_array(2**20)


def test_a_gpu_kernel_is_used_only_if_it_passes_a_trial(monkeypatch):
    spec, emulated = (
        AttentionMixer(2, 1, 16, 0.25, None, value_dim=16, rotary_dim=16),
        Kernel("gpu", True, interpret=True),
    )
    assert kernel_choice.trial_failure(spec, emulated) is None
    assert "does not compile here" in kernel_choice.trial_failure(spec, Kernel("gpu", True))
    monkeypatch.setattr(Kernel, "run", lambda self, *arguments: 0.9 * self.run_portable(*arguments))
    assert "wrong values" in kernel_choice.trial_failure(dataclasses.replace(spec, window=9), emulated)


@pytest.mark.parametrize(
    ("dtype", "capability", "reason"),
    [("float32", "9.0", "dtype=bfloat16"), ("bfloat16", "7.5", "capability 8.0"), ("bfloat16", "9.0", "not compile")],
)
def test_a_gpu_that_cannot_run_the_kernel_falls_back(dtype, capability, reason):
    device = types.SimpleNamespace(platform="gpu", compute_capability=capability, device_kind="a card")
    spec = read_architecture(presets()["smollm2-135m"].hf_config, "")[1]
    kernel = kernel_choice.verified(kernel_choice.choose_kernel("autoselected", dtype, device), spec)
    assert not kernel.is_fused and reason in kernel.unsupported_reason


def test_a_fallback_says_why_and_flash_refuses_it(logs, monkeypatch):
    config = load_config({"model": "a/b", "max_target_length": 1000})
    layout = Layout(create_mesh(config, jax.devices()), train_rules(config))
    kernel_choice.announce(Kernel("tpu", True), layout, 1000, "training")
    assert "falls back" in logs.text and "max_target_length=1024" in logs.text
    monkeypatch.setitem(native.LIBRARIES, "attention", None)
    kernel_choice.announce(tiny.run_spec({"model": "smollm2-135m"}).options.kernel, layout, 1000, "training")
    assert "no C++ compiler" in logs.text
    with pytest.raises(UserError, match="attention=flash: the CPU kernel was not built"):
        tiny.run_spec({"model": "smollm2-135m", "attention": "flash"})
