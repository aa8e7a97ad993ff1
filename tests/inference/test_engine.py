"""The engine's shared prefix, reused slots and growing cache, against transformers with no cache."""

import jax
import numpy as np
import pytest
import torch

from sft.inference import batch, engine, sizes
from sft.inference.engine import Engine, Request
from sft.inference.sampling import Sampling
from sft.models.kernels.native.attention import TILE
from tests import reference, tiny

STOPS = set(range(0, tiny.VOCAB_SIZE, 9))
SMALL = sizes.ON_CPU._replace(most_slots=4, prefill_tokens=16, least_width=8, decode_tokens=5)
SMALL = SMALL._replace(least_capacity=16, least_open_capacity=16)
DRAW = np.random.default_rng(0)
PREFIX = DRAW.integers(3, 300, 11).tolist()
PROMPTS = [PREFIX + DRAW.integers(3, 300, length).tolist() for length in [0, 1, 9, 15, 2, 3, 8, 14, 5, 5]]


@pytest.fixture
def models(tmp_path, monkeypatch, use_devices):
    """Gives an engine for a family, and that model in transformers."""
    monkeypatch.setattr(sizes, "ON_CPU", SMALL)
    monkeypatch.setattr(sizes, "ON_ACCELERATOR", SMALL)
    monkeypatch.setattr(engine, "LEAST_PREFIX", 4)
    monkeypatch.setattr(batch, "LEAST_COPY", 4)

    def load(family, devices=1, compiles_ahead=False, shape=(), **keys):
        use_devices(devices)
        # Tied, a random model repeats one token.
        folder = tiny.save_model(family, tmp_path, tie_word_embeddings=False, **dict(shape))
        model, spec = tiny.load({"model": folder} | keys)
        return Engine.for_run(spec, model, STOPS, compiles_ahead), reference.load(folder)

    return load


def finish(steps):
    """The finished replies by number. On the way, each may only grow."""
    seen = {}
    for reply in (reply for replies in steps for reply in replies):
        if before := seen.get(reply.number):
            assert not before.finish_reason and reply.tokens[: len(before.tokens)] == before.tokens
        seen[reply.number] = reply
    return {number: reply for number, reply in sorted(seen.items()) if reply.finish_reason}


def greedy_replies(ours, prompts):
    requests = [Request(number, prompt, Sampling(12)) for number, prompt in enumerate(prompts)]
    return [reply.tokens for reply in finish(ours.run(requests)).values()]


def check_a_list_and_a_chat(ours, theirs):
    expected = [reference.greedy(theirs, prompt, 12, STOPS) for prompt in PROMPTS]
    assert greedy_replies(ours, PROMPTS) == expected and len(set(map(len, expected))) > 2

    # Each turn continues the last, but for the third, which rewrites the end of the second.
    text, draw = PREFIX[:3], np.random.default_rng(1)
    for turn in range(3):
        text = text[: -4 if turn == 2 else None] + draw.integers(3, 300, 3).tolist()
        reply = finish(ours.run([Request(0, text, Sampling(12))]))[0]
        assert reply.tokens == reference.greedy(theirs, text, 12, STOPS)
        assert turn != 1 or reply.reused_tokens >= len(text) - 4
        text += reply.tokens


@pytest.mark.parametrize("family", tiny.in_ci(tiny.FAMILIES, "gemma2", "qwen3_5_text"))
def test_many_prompts_and_then_a_chat_get_the_greedy_replies(models, family):
    check_a_list_and_a_chat(*models(family))


@pytest.mark.parametrize("attention", ["autoselected", "dot_product"])
def test_heads_that_the_native_kernel_reads_in_place_get_the_greedy_replies(models, attention):
    check_a_list_and_a_chat(*models("gemma2", shape={"head_dim": TILE}, attention=attention))


MESHES = {
    "replicas of fsdp": ("llama", {"ici_data_parallelism": 2}),
    "more tensor devices than KV heads": ("gemma2", {"ici_tensor_parallelism": 4}),
    "a recurrent state": ("qwen3_5_text", {"ici_data_parallelism": 2, "ici_tensor_parallelism": 2}),
    "experts": ("gpt_oss", {"ici_expert_parallelism": 2}),
    "latent attention": ("deepseek_v3", {"ici_context_parallelism": 2, "ici_tensor_parallelism": 2}),
    "LongRoPE": ("phi3", {}),
    "an eval mesh": ("llama", {"ici_tensor_parallelism_for_eval": 2}),
}


@pytest.mark.parametrize("case", tiny.in_ci(MESHES, "replicas of fsdp"))
def test_a_mesh_gives_the_same_replies_and_waits_for_several_tokens_at_once(models, monkeypatch, case):
    family, keys = MESHES[case]
    ours, theirs = models(family, 4, **keys)
    check_a_list_and_a_chat(ours, theirs)
    prompt = max(PROMPTS, key=lambda prompt: len(reference.greedy(theirs, prompt, 12, STOPS)))
    lengths = [len(reply.tokens) for replies in ours.run([Request(0, prompt, Sampling(12))]) for reply in replies]
    assert max(np.diff(lengths)) >= 4


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_quantized_weights_give_the_same_logprobs_on_a_mesh(models, family):
    def replies(devices):
        ours, _ = models(family, devices, **{"lora.lora_weight_qtype": "nf4"})
        return finish(ours.run(Request(n, prompt, Sampling(6)) for n, prompt in enumerate(PROMPTS[:3]))).values()

    for one, four in zip(replies(1), replies(4), strict=True):
        assert one.tokens == four.tokens and one.logprobs == pytest.approx(four.logprobs, abs=1e-4)


def test_requests_join_and_leave_a_running_batch_each_with_its_own_sampling(models, monkeypatch):
    ours, theirs = models("llama", compiles_ahead=True)
    prompts = [*PROMPTS[:4], [7, 8, 9]]
    requests = [Request(n, prompt, Sampling(12, temperature=n % 2 * 0.9, seed=n)) for n, prompt in enumerate(prompts)]
    listed = finish(ours.run(requests))

    def steps():
        for request in (*requests[:2], Request(9, PROMPTS[9], Sampling(12))):
            ours.add(request)
        yield ours.step()
        ours.remove(9)
        for request in requests[2:]:
            ours.add(request)
        while ours.is_busy:
            yield ours.step()

    together = finish(steps())
    assert {n: x.tokens for n, x in together.items()} == {n: x.tokens for n, x in listed.items()}
    assert {x.finish_reason for x in together.values()} == {"stop", "length"}
    assert [x.reused_tokens >= 8 for x in together.values()] == [False, True, True, True, False]
    for prompt, reply in zip(prompts, together.values(), strict=True):
        assert (reply.finish_reason == "length") == (len(reply.tokens) == 12)
        logits = theirs(torch.tensor([prompt + reply.tokens])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(reply.tokens)), reply.tokens]
        np.testing.assert_allclose(reply.logprobs, expected.detach(), atol=1e-4)

    compiled = []

    def listen(event, seconds, **details):
        compiled.extend([event] if event.endswith("backend_compile_duration") else [])

    for _ in range(2):  # The second finds its prompt in the cache.
        finish(ours.run([Request(0, [7, 8, 9], Sampling(2))]))
    jax.monitoring.register_event_duration_secs_listener(listen)
    finish(ours.run([Request(0, [7, 8, 9], Sampling(2, temperature=0.3, top_p=0.5, seed=5, top_k=7, logprobs=3))]))
    jax.monitoring.unregister_event_duration_listener(listen)
    assert not compiled, "no sampling value is part of a program"

    # Replies that outgrow the memory go on in fewer slots.
    monkeypatch.setattr(ours._sizes, "most_slots", lambda length: 4 if length <= 6 else 1)
    monkeypatch.setattr(batch, "USUAL_REPLY", 1)
    short = [PROMPTS[n] for n in (0, 1, 4, 5)]
    assert greedy_replies(ours, short) == [reference.greedy(theirs, prompt, 12, STOPS) for prompt in short]


def test_requests_that_come_and_go_at_random_get_the_replies_that_they_get_alone(models, monkeypatch):
    ours, theirs = models("llama")
    monkeypatch.setattr(ours._sizes, "most_slots", lambda length: 4 if length <= 16 else 1)
    expected = [reference.greedy(theirs, prompt, 6, STOPS) for prompt in PROMPTS]
    draw, asked, answered = np.random.default_rng(2), [], 0
    while len(asked) < 80 or ours.is_busy:
        for _ in range(draw.choice(4, p=[0.85, 0.05, 0.05, 0.05]) if len(asked) < 80 else 0):
            asked.append(draw.integers(len(PROMPTS)))
            ours.add(Request(len(asked) - 1, PROMPTS[asked[-1]], Sampling(6)))
        if draw.random() < 0.05:
            ours.remove(len(asked) - draw.integers(1, 4))
        for reply in ours.step() if ours.is_busy else ():
            assert reply.tokens == expected[asked[reply.number]][: None if reply.finish_reason else len(reply.tokens)]
            answered += bool(reply.finish_reason)
    assert 50 < answered < len(asked)


@pytest.mark.parametrize("replicas", tiny.in_ci([1, 2], 1))
def test_the_replies_to_a_prompt_share_its_prefill(models, monkeypatch, replicas):
    ours, _ = models("gemma2", replicas, ici_data_parallelism=replicas)
    prefill, fed = Engine._prefill, []

    def counted(self, running, slots, width):
        fed.append(sum(slot in running.active for slot in slots))
        return prefill(self, running, slots, width)

    monkeypatch.setattr(Engine, "_prefill", counted)
    prompts = [PROMPTS[2][-7:]] * 2 + [PROMPTS[3][-7:]] * 2
    replies = finish(ours.run([Request(n, prompt, Sampling(12)) for n, prompt in enumerate(prompts)]))
    assert fed == [2] and [reply.reused_tokens for reply in replies.values()] == [0, 6, 0, 6]
    assert replies[0].tokens == replies[1].tokens != replies[2].tokens == replies[3].tokens
