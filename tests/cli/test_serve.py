"""`opweld serve` on a loopback port, with OpenAI's own client."""

import contextlib
import json
import queue
import socket
import sys
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest
import uvicorn

from opweld.cli import main
from opweld.hf.serving import server
from tests.cli import chat_model
from tests.cli.chat_model import plain_answer

pytestmark = [pytest.mark.newest, pytest.mark.filterwarnings("ignore:deprecated$")]  # the client's completions

CHAT = [{"role": "user", "content": "tell me"}]
PATIENCE = 60
streaming_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def running(folder):
    started, run, server_for, seen = queue.Queue(), uvicorn.Server.run, server.server_for, SimpleNamespace()

    def note_served(served):
        seen.served = served
        return server_for(served)

    def note_server(self, sockets):
        started.put((self, sockets[0].getsockname()))
        run(self, sockets)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(server, "server_for", note_served)
        patch.setattr(uvicorn.Server, "run", note_server)
        options = ["--port=0", "--name=tiny", "--dtype=float32", "--max-new-tokens=9"]
        status = pool.submit(main, ["serve", folder, *options])
        status.add_done_callback(started.put)
        ready = started.get(timeout=PATIENCE)
        assert ready is not status, status.result()
        web, seen.address = ready
        seen.url = "http://{}:{}".format(*seen.address)
        try:
            with openai.OpenAI(
                base_url=f"{seen.url}/v1", api_key="none", max_retries=0, timeout=PATIENCE
            ) as seen.client:
                yield seen
        finally:
            web.should_exit = web.force_exit = True
        assert status.result() == 0


@pytest.fixture
def client(running):
    return running.client


@pytest.fixture
def manager(running):
    return running.served.manager


def complete(client, prompt="once upon", stream=False, **settings):
    """The text, and why it ended."""
    response = client.completions.create(model="tiny", prompt=prompt, stream=stream, **settings)
    choices = [choice for chunk in (response if stream else [response]) for choice in chunk.choices]
    return "".join(choice.text for choice in choices), choices[-1].finish_reason


def chat(client, messages=CHAT, stream=False, field="content", **settings):
    response = client.chat.completions.create(model="tiny", messages=messages, stream=stream, **settings)
    choices = [choice for chunk in (response if stream else [response]) for choice in chunk.choices]
    parts = [getattr(choice.delta if stream else choice.message, field, None) for choice in choices]
    return "".join(filter(None, parts)), choices[-1].finish_reason


def status_of(running, path, body=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(running.url + path, data, {"content-type": "application/json"})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.status
    except urllib.error.HTTPError as error:
        with error:
            return error.code


@streaming_or_not
def test_each_endpoint_gives_transformers_greedy_text(client, folder, stream):
    assert complete(client, stream=stream, max_tokens=12) == (plain_answer(folder, "once upon", 12), "length")
    assert chat(client, stream=stream, max_completion_tokens=5) == (plain_answer(folder, CHAT, 5), "length")
    assert chat(client, stream=stream) == (plain_answer(folder, CHAT, 9), "length")
    response = client.responses.create(model="tiny", input="tell me", max_output_tokens=7, stream=stream)
    response = list(response)[-1].response if stream else response
    assert (response.output_text, response.usage.output_tokens) == (plain_answer(folder, CHAT, 7), 7)


@streaming_or_not
def test_a_completion_keeps_the_space_before_its_first_word(client, stream):
    bias = {str(chat_model.VOCABULARY.index("▁q")): 100}
    assert complete(client, stream=stream, max_tokens=2, logit_bias=bias)[0] == " q q"


def test_concurrent_requests_keep_their_own_settings(client, folder):
    def ask(number):
        settings = {"temperature": 1.5, "seed": number % 4} if number % 2 else {"temperature": 0}
        return complete(client, stream=number % 3 == 0, max_tokens=10 + number, **settings)[0]

    alone = [ask(number) for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == alone
    assert alone[::2] == [plain_answer(folder, "once upon", 10 + number) for number in range(0, 8, 2)]
    assert alone[5].startswith(alone[1]) and not alone[3].startswith(alone[1]) and not alone[2].startswith(alone[1])


def test_each_setting_changes_the_answer_as_it_should(client, folder):
    greedy = plain_answer(folder, "once upon", 40)
    for narrow in ({"top_p": 1e-6}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}):
        assert complete(client, max_tokens=40, temperature=2, extra_body=narrow)[0] == greedy
    penalised = complete(client, max_tokens=40, extra_body={"repetition_penalty": 1.8})[0]
    assert penalised == plain_answer(folder, "once upon", 40, repetition_penalty=1.8) != greedy
    by_frequency, by_presence = (
        complete(client, max_tokens=40, **{penalty: -2})[0] for penalty in ("frequency_penalty", "presence_penalty")
    )
    assert len({greedy, by_frequency, by_presence}) == 3


@streaming_or_not
@pytest.mark.parametrize("ask", [complete, chat])
def test_the_text_ends_before_a_stop_string(client, ask, stream):
    whole, _ = ask(client, max_tokens=20)
    stop = whole[9:14]
    assert ask(client, stream=stream, max_tokens=20, stop=["never", stop]) == (whole.partition(stop)[0], "stop")
    assert ask(client, stream=stream, max_tokens=20, stop=whole[-2:] + "never") == (whole, "length")


@streaming_or_not
def test_a_response_template_parts_the_reasoning_from_the_answer(running, client, monkeypatch, stream):
    whole = complete(client, "user: tell me assistant:", max_tokens=30)[0]
    opening, closing, stop = whole[:6].strip(), whole[12:17], whole[26:31]
    assert [whole.count(mark) for mark in (opening, closing, stop)] == [1, 1, 1]
    name = "thinking" if hasattr(sys.modules["transformers.cli.serving.utils"], "CBStreamer") else "reasoning_content"
    fields = {name: {"open": opening, "close": closing, "content": "text"}, "content": {"content": "text"}}
    template = {"defaults": {"role": "assistant"}, "start_anchor": "assistant:", "fields": fields}
    monkeypatch.setattr(running.served.tokenizer, "response_template", template, raising=False)
    reasoning, _, answer = whole.partition(opening)[2].partition(closing)
    settings = {"stream": stream, "max_tokens": 30, "stop": stop}
    assert chat(client, field="reasoning_content", **settings)[0].strip() == reasoning.strip() != ""
    assert chat(client, **settings)[0].strip() == answer.partition(stop)[0].strip() != ""


@streaming_or_not
@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"n": 2}, "n is 2, and only 1 is supported"),
        ({"logprobs": True}, "logprobs is true"),
        ({"response_format": {"type": "json_object"}}, "response_format is"),
        ({"temprature": 1}, "'temprature' is not supported"),
        ({"temperature": -1}, "temperature is -1, but must be a number of at least 0"),
        ({"max_tokens": "9"}, "must be a whole number"),
        ({"max_tokens": chat_model.POSITIONS}, f"the model has {chat_model.POSITIONS} positions"),
        ({"logit_bias": {"999": 1}}, "999"),
        ({"messages": [{"content": "a"}]}, "message 1 must be an object with a role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "content must be text"),
        ({"messages": [{"role": "jester", "content": "a"}]}, "jesters"),
        ({"chat_template_kwargs": {"chat_template": "a"}}, "cannot set chat_template"),
    ],
)
def test_a_bad_request_is_an_http_error_with_its_reason(client, fields, reason, stream):
    with pytest.raises(openai.BadRequestError) as raised:
        chat(client, stream=stream, extra_body=fields)
    assert reason in raised.value.body["message"]
    assert chat(client, max_tokens=1, n=1, logprobs=False, user="me", stop=[], top_p=None)[1] == "length"


def test_a_templates_own_variables_reach_it(client, folder):
    answer, _ = chat(client, extra_body={"chat_template_kwargs": {"opening": "well "}})
    assert answer == plain_answer(folder, "user: tell me well assistant:", 9).removeprefix(" ")


@streaming_or_not
def test_a_full_queue_asks_the_client_to_try_again(client, manager, monkeypatch, stream):
    def full(*_, **__):
        raise queue.Full

    monkeypatch.setattr(manager, "add_request", full)
    with pytest.raises(openai.RateLimitError, match="queue is full"):
        complete(client, stream=stream)


def test_a_dead_engine_is_reported(running, client, monkeypatch):
    assert status_of(running, "/health") == 200
    monkeypatch.setattr(type(running.served), "fatal_error", RuntimeError("out of memory"))
    assert status_of(running, "/health") == 503
    with pytest.raises(openai.InternalServerError, match="the engine has stopped: out of memory"):
        complete(client)


@streaming_or_not
def test_a_client_that_leaves_cancels_its_request(running, manager, monkeypatch, stream):
    calls = queue.Queue()

    def noted(method):
        def call(*given, **keywords):
            result = method(*given, **keywords)
            calls.put((method.__name__, keywords.get("request_id") or given[0]))
            return result

        return call

    for method in (manager.add_request, manager.cancel_request):
        monkeypatch.setattr(manager, method.__name__, noted(method))
    body = json.dumps({"prompt": "a", "max_tokens": 4000, "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with socket.create_connection(running.address) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        _, key = calls.get(timeout=PATIENCE)
        if stream:
            assert connection.recv(12) == b"HTTP/1.1 200"
    assert calls.get(timeout=PATIENCE) == ("cancel_request", key)
    assert complete(running.client, max_tokens=1)[1] == "length"


def test_requests_with_one_id_get_their_own_answers(client, folder):
    barrier = threading.Barrier(2)

    def ask(prompt):
        barrier.wait()
        return complete(client, prompt, max_tokens=20, extra_headers={"x-request-id": "same"})[0]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(ask, "ab")) == [plain_answer(folder, prompt, 20) for prompt in "ab"]


def test_it_serves_one_model_on_the_loopback_and_loads_no_other(running, client, folder):
    assert running.address[0] == "127.0.0.1"
    assert [model.id for model in client.models.list()] == ["tiny"]
    with pytest.raises(openai.NotFoundError, match="only the model 'tiny'"):
        client.completions.create(model=folder, prompt="a")
    for path in ("/load_model", "/reset", "/v1/audio/transcriptions", "/v1/systemone"):
        assert status_of(running, path, {"model": folder}) == 404


def test_a_port_in_use_and_a_missing_package_are_named_before_the_model_is_read(monkeypatch, capsys):
    with contextlib.closing(socket.create_server(("127.0.0.1", 0))) as taken:
        assert main(["serve", "no/model", f"--port={taken.getsockname()[1]}"]) == 2
    assert "cannot listen on 127.0.0.1" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve", "no/model"]) == 2
    assert "this needs uvicorn: install it, or opweld's extra [serve]" in capsys.readouterr().err
