"""PORT SPEC_JSON: Fleetserve's chat engine without Ray, ingress or streaming.

It answers with the usage alone, so that HTTP costs it next to nothing.
"""

import sys

from aiohttp import web

from benchmarks.compare.servers.web import serve, usage_frame
from deployments.backends.loading import load_model
from deployments.protocol.messages import Conversation, GenerateRequest
from deployments.protocol.specs import ChatSpec
from deployments.sizing.shares import standalone_share
from deployments.text.model import TextModel


def main() -> None:
    spec = ChatSpec.model_validate_json(sys.argv[2])
    loaded = load_model(spec, [standalone_share(spec)])
    model = TextModel(loaded.model, spec, loaded.share)

    async def chat(request: web.Request) -> web.Response:
        body = await request.json()
        reply = await model.complete(
            GenerateRequest(
                Conversation(body["messages"]),
                {"temperature": body["temperature"]},
                max_tokens=body["max_tokens"],
                ignore_eos=body["ignore_eos"],
            )
        )
        return web.Response(body=usage_frame(reply.prompt_tokens, reply.completion_tokens))

    serve({"/v1/chat/completions": chat})


if __name__ == "__main__":
    main()
