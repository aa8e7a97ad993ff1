"""`sft serve` on 127.0.0.1, through the official OpenAI client and through plain HTTP."""

import contextlib
import json
import queue
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from sft import serve
from sft.inference.engine import Engine
from sft.inference.server import app
from sft.inference.server.address import Address
from tests import tiny
from tests.inference.test_calls import ASK, CALL, FUNCTION, TOOLS


@contextlib.contextmanager
def serving(model, api_key=None):
    """Gives a client, and the service."""
    address = Address("127.0.0.1", 0, api_key)
    service = app.Service(model._model, address)
    server = app.create_server(service)
    with address.listen() as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        url = address.url(listener)
        thread.start()
        try:
            with openai.OpenAI(base_url=url, api_key=api_key or "none", max_retries=0, timeout=120) as client:
                yield client, service
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def served(plain_model):
    with serving(plain_model) as both:
        yield both


@pytest.fixture
def ask(served):
    client, service = served
    return lambda messages=ASK, **keys: client.chat.completions.create(model=service.name, messages=messages, **keys)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_call_its_result_and_a_final_answer(served, ask, script):
    client, service = served
    assert [model.id for model in client.models.list()] == [client.models.retrieve(service.name).id] == [service.name]
    script(f"<think>why</think>so\n{CALL}\n{CALL}")
    (choice,) = ask(tools=TOOLS).choices
    assert (choice.finish_reason, choice.message.content, choice.message.reasoning_content) == (
        "tool_calls",
        "so",
        "why",
    )
    first, second = choice.message.tool_calls
    assert first.id != second.id and json.loads(first.function.arguments) == FUNCTION["arguments"]
    assert len(ask(tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    assert ask(tools=TOOLS, tool_choice="none").choices[0].message.tool_calls is None

    with client.chat.completions.stream(model=service.name, messages=ASK, extra_body={"tools": TOOLS}) as stream:
        (streamed,) = stream.get_final_completion().choices
    assert (streamed.finish_reason, streamed.message.content) == ("tool_calls", "so")
    assert [call.function.arguments for call in streamed.message.tool_calls] == [first.function.arguments] * 2

    prompts = script("It is high.")
    results = [{"role": "tool", "tool_call_id": call.id, "content": x} for call, x in [(first, "high"), (second, "")]]
    answer = ask([*ASK, choice.message, *results], tools=TOOLS)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("It is high.", "stop")
    assert prompts[0].count(CALL) == 2 and "### Tool:\nhigh" in prompts[0]
    assert 100 < answer.usage.prompt_tokens_details.cached_tokens < answer.usage.prompt_tokens


def test_tool_choice_starts_the_call(plain_model, ask, script):
    script(CALL.removeprefix(plain_model._model.renderer.call_opening("tide")))
    (choice,) = ask(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "tide"}}).choices
    assert choice.message.content is None and choice.message.tool_calls[0].function.name == "tide"


def test_a_stream_has_the_text_logprobs_and_usage_of_the_whole_answer_and_of_python(plain_model, ask):
    keys = {"temperature": 1.0, "seed": 3, "n": 2}
    own = {"max_tokens": 6, "logprobs": True, "top_logprobs": 2}
    whole = ask(**keys, **own)
    *chunks, last = ask(**keys, **own, stream=True, stream_options={"include_usage": True})
    assert last.usage.total_tokens == whole.usage.total_tokens == whole.usage.prompt_tokens + 12
    expected = plain_model.generate(ASK, max_new_tokens=6, **keys)
    for choice, reply in zip(whole.choices, expected, strict=True):
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content == reply
        assert [part.finish_reason for part in parts if part.finish_reason] == [choice.finish_reason] == ["length"]
        entries = [entry for part in parts if part.logprobs for entry in part.logprobs.content]
        assert [x.logprob for x in entries] == pytest.approx([x.logprob for x in choice.logprobs.content], abs=1e-4)
        assert [len(entry.top_logprobs) for entry in entries] == [2] * 6
    unseeded = {ask(temperature=2, max_tokens=6).choices[0].message.content for _ in range(3)}
    assert len(unseeded) > 1


def test_clients_at_once_get_the_answers_that_they_get_alone(ask):
    def answer(word):
        return ask([{"role": "user", "content": f"the {word}"}], max_tokens=8).choices[0].message.content

    alone = list(map(answer, tiny.WORDS[:4]))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, tiny.WORDS[:4])) == alone and len(set(alone)) > 1


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_slot(served, ask, monkeypatch, caplog, stream):
    (client, service), steps = served, queue.SimpleQueue()
    monkeypatch.setattr(Engine, "step", lambda self: steps.put(time.sleep(0.01)) or [])  # No reply ever ends.
    wait_until(lambda: service._free_places == service._model.engine.most_slots + app.MOST_WAITING)
    places = 2 * 128 - 1  # One too few for both requests.
    monkeypatch.setattr(service, "_free_places", places)
    body = json.dumps({"messages": ASK, "n": 128, "stream": stream})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
        connection.sendall((head + body).encode())
        steps.get(timeout=120)
        with pytest.raises(openai.RateLimitError):
            ask(n=128)
    wait_until(lambda: not service._model.engine.is_busy and service._free_places == places)
    assert not caplog.records


def test_a_failed_step_is_an_error_for_its_requests_alone(ask, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", lambda self: 1 / 0)
        with pytest.raises(openai.InternalServerError):
            ask()
        with pytest.raises(openai.APIError, match="Generation failed"):
            list(ask(stream=True))
    assert ask(max_tokens=2).usage.completion_tokens == 2


def test_mistakes_get_errors_in_the_shape_of_openai(served):
    url = f"{served[0].base_url}chat/completions"
    large = b" " * (app.MOST_BODY_BYTES + 1)
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    cases = [
        ({"content": b"{"}, 400, None, "Invalid JSON"),
        ({"content": b"[" * 10_000}, 400, None, "Invalid JSON"),
        ({"content": large}, 413, None, "limit of 4,194,304 bytes"),
        ({"content": iter([large])}, 413, None, "limit of"),
        ({"json": {}}, 400, "messages", "required"),
        ({"json": {"messages": [{"role": "wizard", "content": "a"}]}}, 400, "messages", "wizard"),
        ({"json": {"messages": picture}}, 400, "messages", "image"),
        ({"json": {"messages": [{"role": "user", "content": "cat " * 3000}]}}, 400, "messages", "context is 2,048"),
        ({"json": {"messages": ASK, "model": "gpt"}}, 404, "model", served[1].name),
        ({"json": {"messages": ASK, "temperature": -1}}, 400, "temperature", "greater"),
        ({"json": {"messages": ASK, "presence_penalty": 1}}, 400, "presence_penalty", "not supported"),
        ({"json": {"messages": ASK, "tool_choice": "required"}}, 400, "tool_choice", "no such tool"),
        ({"json": {"messages": ASK}, "headers": {"Host": "sft.example"}}, 403, None, "Host"),
        ({"json": {"messages": ASK}, "headers": {"Host": "localhost.sft.example:80"}}, 403, None, "Host"),
        ({"json": {"messages": ASK}, "headers": {"Origin": "https://sft.example"}}, 403, None, "origin"),
    ]
    with httpx.Client(trust_env=False) as http:
        for request, status, param, message in cases:
            response = http.post(url, **request)
            error = response.json()["error"]
            assert (response.status_code, error["param"]) == (status, param) and message in error["message"], error
        assert http.get(url).json()["error"]["type"] == "invalid_request_error"
        harmless = {"presence_penalty": 0, "temperature": 0, "top_p": 0.9, "stop": None, "user": "ann", "seed": -1}
        assert http.post(url, json={"messages": ASK, "max_tokens": 1} | harmless).status_code == 200


def test_an_api_key_is_asked_of_every_client(plain_model):
    with serving(plain_model, "made-up") as (client, _):
        assert client.models.list().data
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="made-u").models.list()


def test_the_command_refuses_an_open_address_with_no_key_and_a_taken_port(served, monkeypatch, capsys):
    monkeypatch.delenv("SFT_API_KEY", raising=False)
    assert serve.main(["model=a/b", f"port={served[0].base_url.port}"]) == 2
    assert "Cannot listen on host=127.0.0.1" in capsys.readouterr().err
    monkeypatch.setattr(Address, "listen", lambda self: pytest.fail("it must not listen"))
    for host in ("0.0.0.0", "", "::", "sft.example"):
        assert serve.main(["model=a/b", f"host={host}"]) == 2 and "needs an API key" in capsys.readouterr().err
