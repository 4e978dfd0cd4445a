"""A chat in the terminal: its history, the replies as they stream, and the user's turns."""

import json
import sys
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, suppress
from typing import Any

import httpx

from deployments.errors import FleetError
from serve_app.cli.target import Target
from serve_app.cli.terminal import print_error, printable, stderr

_TIMEOUT = httpx.Timeout(None, connect=10)  # the fleet bounds a wait for a model itself
_QUOTES = '"""'
_HELP = f"""\
/clear   Forget the conversation
/bye     Leave, as does Ctrl-D
{_QUOTES}      Begin and end a message of several lines
Ctrl-C   Stop a reply"""


class Conversation:
    def __init__(self, fleet: Target, settings: Mapping[str, Any], system: str | None) -> None:
        self._fleet = fleet
        self._settings = {key: value for key, value in settings.items() if value is not None}
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []

    def clear(self) -> None:
        self._turns.clear()

    def ask(self, text: str) -> None:
        """Print the reply. What was said of it is remembered, even if it is cut short."""
        question, reply, last_piece = {"role": "user", "content": text}, "", "\n"
        is_thinking, finish_reason = False, None
        try:
            with closing(self._choices([*self._opening, *self._turns, question])) as choices:
                for choice in choices:
                    delta, finish_reason = choice["delta"], choice.get("finish_reason")
                    if thought := delta.get("reasoning_content") or delta.get("reasoning"):
                        stderr.out(printable(thought), style="dim", end="", highlight=False)
                        is_thinking = True
                    if piece := delta.get("content"):
                        if is_thinking:
                            stderr.line()
                        reply, last_piece, is_thinking = reply + piece, piece, False
                        print(printable(piece), end="", flush=True)
        finally:
            if is_thinking:
                stderr.line()
            if not last_piece.endswith("\n"):
                print(flush=True)
            if reply:
                self._turns += [question, {"role": "assistant", "content": reply}]
        if finish_reason == "length" and "max_tokens" not in self._settings:
            stderr.print("The reply has reached the model's limit.", style="dim")

    def _choices(self, messages: list[dict[str, str]]) -> Generator[dict[str, Any], None, None]:
        """Closing it hangs up, which ends the request in the fleet."""
        body = json.dumps({**self._settings, "messages": messages, "stream": True})
        headers = {"Content-Type": "application/json"}
        with self._fleet.request(
            "POST", "/v1/chat/completions", headers, content=body, timeout=_TIMEOUT
        ) as response:
            for data in _events(response):
                if data == b"[DONE]":
                    return
                if error := (chunk := json.loads(data)).get("error"):
                    raise FleetError(error["message"])
                yield from chunk["choices"]
        raise FleetError(f"the fleet at {self._fleet.url} hung up before the reply had ended")


def converse(conversation: Conversation, model: str) -> None:
    """Until the user leaves."""
    with suppress(ImportError):
        import readline  # noqa: F401  # gives `input` line editing, and recall of earlier lines

    stderr.print(f"Talking to {printable(model)}. /help lists the keys.", style="dim", markup=False)
    while True:
        try:
            match text := _read_message():
                case "":
                    pass
                case "/bye" | "/exit" | "/quit":
                    return
                case "/help" | "/?":
                    stderr.print(_HELP, style="dim")
                case "/clear":
                    conversation.clear()
                    stderr.print("The conversation is forgotten.", style="dim")
                case _ if text.startswith("/") and text[1:].isalpha():
                    print_error(f"there is no {text}. /help lists the commands")
                case _:
                    with suppress(KeyboardInterrupt):
                        conversation.ask(text)
                    print()
        except FleetError as error:
            print_error(str(error))
        except KeyboardInterrupt:
            stderr.print("\nCtrl-D or /bye leaves.", style="dim")
        except EOFError:
            return print(file=sys.stderr)


def _read_message() -> str:
    text = input(">>> ").strip()
    if not text.startswith(_QUOTES):
        return text
    text = text.removeprefix(_QUOTES)
    while not text.rstrip().endswith(_QUOTES):
        text += "\n" + input("... ")
    return text.rstrip().removesuffix(_QUOTES).strip()


def _events(response: httpx.Response) -> Iterator[bytes]:
    """The data of each. httpx's own lines also end at U+2028, which a reply may hold."""
    rest = b""
    for block in response.iter_bytes():
        *lines, rest = (rest + block).split(b"\n")
        yield from (line[5:].strip() for line in lines if line.startswith(b"data:"))
