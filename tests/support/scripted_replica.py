"""The real ingress around a replica that writes a fixed reply, a few characters at a time."""

import asyncio
import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

import anthropic
import openai

from deployments.errors import EngineFailure
from deployments.protocol.messages import Delta, Opening, merge
from tests.support.stand_in_fleet import CountingReplica, model_on, serving

HI = [{"role": "user", "content": "Hi"}]
PORT = {"type": "object", "properties": {"port": {"type": "string"}}}
FUNCTION = {"type": "function", "name": "tide", "parameters": PORT, "strict": False}
TOOL = {"name": "tide", "input_schema": PORT}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


CALLS = call("tide", port="Dover") + "\n" + call("tide", port="Île")
REPLY = f"<think>\nHm, two.\n</think>\n\nOne moment.\n{CALLS}"


class ScriptedReplica(CountingReplica):
    def __init__(self, text, ending):
        super().__init__("scripted")
        self.text, self.ending, self.pause_s = text, ending, 0.002

    async def _generate(self, request):
        counts = {"prompt_tokens": 9, "cached_tokens": 4}
        deltas = [Delta(**counts, opening=Opening("scripted", tool_format="hermes"))]
        for count, at in enumerate(range(0, len(self.text), 3), 1):
            deltas.append(
                Delta(self.text[at : at + 3], (count,), completion_tokens=count, **counts)
            )
        if self.ending != "failure":
            deltas.append(Delta(completion_tokens=count, finish_reason=self.ending, **counts))
        for delta in deltas if request.stream else [merge(deltas)]:
            yield delta
            await asyncio.sleep(self.pause_s)  # so that deltas are not merged on their way
        if self.ending == "failure":
            raise EngineFailure("the model broke")


@asynccontextmanager
async def scripted(text=REPLY, ending="stop"):
    replica = ScriptedReplica(text, ending)
    async with serving(model_on(replica)) as http:
        url, options = str(http.base_url).rstrip("/"), {"api_key": "unused", "max_retries": 0}
        yield SimpleNamespace(
            http=http,
            replica=replica,
            requests=replica.requests,
            openai=openai.AsyncOpenAI(base_url=f"{url}/v1", **options),
            claude=anthropic.AsyncAnthropic(base_url=url, **options),
        )


async def events_of(server, path, **body):
    """Each frame's data. Its `event:` line must name its type."""
    response = await server.http.post(path, json={"stream": True, **body})
    events = []
    for frame in response.raise_for_status().text.strip().split("\n\n"):
        if frame.startswith(":"):
            continue
        name, data = frame.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events
