"""`format=maxtext`, against what MaxText's converter writes and what MaxText computes."""

import shlex

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import traverse_util

import sft
from sft import export
from sft.exporters.maxtext import differences
from sft.exporters.request import Request
from sft.models import maxtext_format
from sft.models.families import read_architecture
from sft.models.families.gemma import GEMMA3_IN_MAXTEXT
from tests import tiny
from tests.maxtext import cases


def read_with_orbax(folder):
    checkpointer = ocp.PyTreeCheckpointer()
    tree = checkpointer.metadata(folder).item_metadata.tree
    as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
    return traverse_util.flatten_dict(checkpointer.restore(folder, restore_args=as_numpy)["params"], sep=".")


def printed_keys(command):
    return dict(word.split("=", 1) for word in shlex.split(command) if "=" in word)


QUICK = ("llama3-scanned", "gemma2-unscanned", "gemma3-scanned", "gemma3_vision-unscanned", "qwen3_moe-scanned")


@pytest.mark.parametrize("fixture", tiny.in_ci(cases.CONVERTED, *QUICK))
def test_the_arrays_are_those_of_maxtexts_converter(fixture, folder_of, written, tmp_path):
    """But for two scales, with which MaxText would not give transformers' logits."""
    name, _, layout = fixture.partition("-")
    cases.write({"model": folder_of(name, True)}, tmp_path / "out", layout == "scanned")
    ours, theirs = (read_with_orbax(folder / "0/items") for folder in (tmp_path / "out", written / fixture))
    mended = {("gemma2", "query"): (6 / 10) ** 0.5, ("gemma3", "token_embedder"): 24**0.5 / 4.90625}
    assert ours.keys() == theirs.keys()
    for key, expected in theirs.items():
        module = key.split(".")[-2]
        expected = expected[: len(ours[key])] if module == "token_embedder" else expected
        np.testing.assert_allclose(
            ours[key],
            np.float32(expected) * mended.get((name.removesuffix("_vision"), module), 1),
            rtol=1e-6,
            err_msg=key,
        )


def test_experts_that_came_in_one_tensor_are_written_the_same(written, tmp_path):
    cases.make_model("mixtral").save_pretrained(tmp_path / "fused", save_original_format=False)
    exporter = cases.write({"model": tmp_path / "fused"}, tmp_path / "out")
    assert "model.layers.0.mlp.experts.gate_up_proj" in exporter.spec.base.files.tensors
    ours = read_with_orbax(tmp_path / "out/0/items")
    for key, expected in read_with_orbax(written / "mixtral-scanned/0/items").items():
        np.testing.assert_allclose(ours[key], expected, rtol=1e-6, err_msg=key)


def test_the_tables_get_maxtexts_size_and_come_back(folder_of, tmp_path, monkeypatch):
    original = cases.spec_of(keys := {"model": folder_of("gemma3", True)}).base.files.read("model.embed_tokens.weight")
    for rows in (32, 48):
        monkeypatch.setitem(GEMMA3_IN_MAXTEXT.vocab_sizes, 40, rows)
        exporter = cases.write(keys, folder := tmp_path / str(rows))
        assert printed_keys(exporter.commands(str(folder), "")[0])["vocab_size"] == str(rows)
        table = exporter.read_back(folder).embedding.get_raw_value()[()]
        np.testing.assert_allclose(table, original * (np.arange(40) < exporter.vocab_size)[:, None], rtol=1e-6)


def test_an_export_is_checked_replaced_and_loaded_as_a_model(trained, tmp_path, capsys, monkeypatch):
    (output := tmp_path / "out").mkdir()
    assert export.main([f"run={trained.path}", f"output={output}", "format=maxtext", "scan_layers=false"]) == 0
    printed, warnings = capsys.readouterr()
    assert f"load_parameters_path={output}/0/items" in printed and "scan_layers=False" in printed
    assert "Read back, its logits are within" in printed and "lacks this model's RoPE scaling" in warnings
    assert trained.export(output, format="maxtext", overwrite=True, rope_type="default") < 1e-5
    layout = cases.spec_of({"model": output}).base.files.layout
    assert layout.scanned_layers and not layout.interleaved

    encode = maxtext_format.Place.encode
    monkeypatch.setattr(maxtext_format.Place, "encode", lambda place, tensor: encode(place, tensor)[::-1])
    with pytest.raises(sft.RunFailed, match="It was not kept"):
        trained.export(tmp_path / "wrong", format="maxtext")


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("mistral", ["sliding windows"]),
        ("qwen3", ["RoPE scaling"]),
        ("gemma2", []),
        ("mixtral", ["sliding windows"]),
        ("gemma3_text", ["sliding windows", "query_pre_attn_scalar"]),
    ],
)
def test_what_maxtext_cannot_compute_is_named(family, expected):
    found, spec = read_architecture(tiny.SHAPE | tiny.FAMILIES[family] | {"model_type": family}, family)
    assert differences(found.maxtext, spec, interleaved=False) == expected


def test_a_family_that_is_not_covered_is_refused(model_folder, tmp_path):
    with pytest.raises(sft.UserError, match=r"format=maxtext: .* model_type olmo2 are not covered"):
        cases.write({"model": model_folder("olmo2")}, tmp_path / "out")
    with pytest.raises(sft.UserError, match="scan_layers=false needs format=maxtext"):
        Request.of("gguf", True, None, None, scan_layers=False)


@pytest.mark.exhaustive
@pytest.mark.skipif(not cases.PYTHON, reason="SFT_MAXTEXT_PYTHON names no Python with MaxText")
def test_maxtext_gives_our_logits_from_our_exports_and_trains_them(folder_of, finetune, tmp_path, logs):
    """MaxText gets the keys that each export prints."""
    exports, names = {}, [name for name in cases.MODELS if name != "gemma3_vision"]
    for name in names:
        for scan_layers in (True, False):
            folder = tmp_path / f"{name}-{scan_layers}"
            exports[folder] = cases.write({"model": folder_of(name, True)}, folder, scan_layers).commands(
                str(folder), ""
            )[0]
    run = finetune(model=folder_of("llama3", True), lora=True, learning_rate=0.03, enable_checkpointing=True)
    run.export(tuned := tmp_path / "tuned", format="maxtext")
    exports[tuned] = logs.messages[-1]
    assert "will differ" not in logs.text

    jobs = [
        {"do": "logits", "keys": printed_keys(command), "tokens": cases.TOKENS, "output": folder / "logits.npy"}
        for folder, command in exports.items()
    ]
    for trainer in ("pretrain", "finetune"):  # At a rate of 0, so that the weights must come back as they were.
        keys = printed_keys(exports[tuned]) | {"base_output_directory": tmp_path / trainer, "learning_rate": 0.0}
        jobs.append({"do": trainer, "keys": keys})
    cases.run_maxtext(jobs, tmp_path)

    gaps = {}
    for name in names:
        ours = cases.our_logits({"model": folder_of(name, True)})
        gaps |= {x.name: np.abs(np.load(x / "logits.npy") - ours).max() for x in tmp_path.glob(f"{name}-*")}
    for path in ("tuned/0/items", "pretrain/run/checkpoints/1/items", "finetune/run/checkpoints/2/model_params"):
        ours = cases.our_logits({"model": tuned, "load_parameters_path": tmp_path / path})
        gaps[path] = np.abs(np.load(tuned / "logits.npy") - ours).max()
    print(gaps)
    assert len(gaps) == len(exports) + 2 and max(gaps.values()) < 1e-4
