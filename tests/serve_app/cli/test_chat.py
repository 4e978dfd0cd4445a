"""`fleetserve chat` against the real ingress. `test_installs.py` has it start a fleet."""

import asyncio
import os
import pty
import signal

import pytest

from serve_app.cli import chat as chat_command
from serve_app.cli.target import find_target
from serve_app.local.machine import free_port
from tests.support.commands import assert_one_error, fleetserve, start_fleetserve
from tests.support.scripted_replica import scripted
from tests.support.stand_in_fleet import until


async def chat(server, *words, stdin=""):
    url = server.http.base_url
    return await asyncio.to_thread(fleetserve, "chat", "--url", url, *words, stdin=stdin)


def said(request):
    return [(message["role"], message["content"]) for message in request.prompt.messages]


async def test_piped_text_is_one_prompt_and_only_the_reply_goes_to_stdout():
    async with scripted("<think>\nHm.\n</think>\n\nFine.") as server:
        words = ("chat", "Sum", "up", "--system", "Be brief", "--max-tokens", 50)
        done = await chat(server, *words, stdin=b"\xef\xbb\xbfone\ntwo \xff\n")
    assert (done.exit_code, done.stdout, done.stderr.strip()) == (0, "Fine.\n", "Hm.")
    assert said(server.requests[0]) == [("system", "Be brief"), ("user", "one\ntwo �\n\nSum up")]
    assert server.requests[0].max_tokens == 50


async def test_a_reply_is_never_taken_for_escapes_or_markup():
    async with scripted("\x1b[2J\x1b]52;c;eA==\x07\x9b1m\r[red]a[/b] :smile: \u2028é\tb") as server:
        done = await chat(server, stdin="Hi")
    assert done.stdout == "�[2J�]52;c;eA==��1m[red]a[/b] :smile: \u2028é\tb\n"


async def test_each_failure_is_one_line():
    async with scripted("Half", ending="failure") as server:
        assert_one_error(await chat(server, "other", "Hi"), "no chat model 'other'. It has chat")
        assert_one_error(await chat(server), "there is no prompt")
        assert_one_error(await chat(server, "--temperature", 99, stdin="Hi"), "temperature")
        broken = await chat(server, stdin="Hi")
    assert (broken.exit_code, broken.stdout) == (1, "Half\n") and "the model broke" in broken.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [((), "Run `fleetserve up`"), (("builtin:sumobot",), "cannot chat"), (("/no",), "not exist")],
)
def test_without_a_fleet_it_needs_a_model_that_can_chat(monkeypatch, words, cause):
    nothing = find_target(f"127.0.0.1:{free_port()}", None)
    monkeypatch.setattr(chat_command, "_candidates", lambda *_: [nothing])
    assert_one_error(fleetserve("chat", *words, stdin="Hi"), cause)


async def test_a_terminal_keeps_the_history_and_ctrl_c_stops_only_the_reply():
    ours, theirs = pty.openpty()
    screen = bytearray()
    loop = asyncio.get_running_loop()
    loop.add_reader(ours, lambda: screen.extend(os.read(ours, 4096)))

    async def answer(prompts, text):
        await until(lambda: screen.count(b">>> ") == prompts)
        os.write(ours, text.encode())

    async with scripted("Yes") as server:
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        process = start_fleetserve("chat", "--url", server.http.base_url, **streams)
        try:
            await answer(1, '"""one\ntwo"""\n')
            await until(lambda: b"Yes" in screen)
            server.replica.text, server.replica.pause_s = "No!" * 1000, 0.05
            await answer(2, "three\n")
            await until(lambda: b"No!No!" in screen)
            process.send_signal(signal.SIGINT)
            await until(lambda: not server.replica.tasks)
            server.replica.text = "Yes"
            for prompts, text in enumerate(["four\n", "/clear\n", "five\n", "/bye\n"], 3):
                await answer(prompts, text)
            assert await asyncio.to_thread(process.wait, 60) == 0
        finally:
            process.kill()
            loop.remove_reader(ours)
            os.close(ours), os.close(theirs)
    one, yes, three, (_, cut_short), four = said(server.requests[2])
    assert [one[1], yes[1], three[1], four[1]] == ["one\ntwo", "Yes", "three", "four"]
    assert cut_short.startswith("No!") and len(cut_short) < 3000
    assert said(server.requests[3]) == [("user", "five")] and b"Traceback" not in screen
