"""The tools of a conversation in which they are loaded, added and removed along the way.

Templates list tools at the top of the prompt, so a longer list would cost the cached prefix. A tool
that comes later is described where it came instead.
"""

import json
from collections.abc import Iterable

from deployments.errors import InvalidRequest
from serve_app.http.limits import MAX_TOOLS, MAX_TOOLS_BYTES
from serve_app.http.messages import Tool


class Toolbox:
    def __init__(self) -> None:
        self.known: dict[str, Tool] = {}  # also those that are deferred or removed
        self.offered: dict[str, Tool] = {}
        self.described: set[str] = set()  # among those offered
        self.removed: set[str] = set()
        self._described_chars = 0

    def declare(self, tool: Tool, is_deferred: bool = False) -> None:
        """One of the request's own `tools`."""
        if tool.function.name in self.known:
            raise InvalidRequest("two tools have the same name", "tools")
        self._learn(tool)
        if not is_deferred:
            self.offered[tool.function.name] = tool

    def load(self, tools: Iterable[Tool], is_listed: bool = False) -> str:
        """Offer these from here on. Returns the text that tells the model, if there are any."""
        describes = not is_listed and len(self.offered) > len(self.described)  # there is a list
        lines = []
        for tool in tools:
            name, before = tool.function.name, self.offered.get(tool.function.name)
            self._learn(tool)
            self.offered[name] = tool
            self.removed.discard(name)
            if describes and before is None:
                self.described.add(name)
            is_news = name in self.described and before is not tool and before != tool
            lines.append(self._describe(tool) if is_news else name)
        return "\n".join(["You can now call these functions:", *lines]) if lines else ""

    def require(self, names: Iterable[str]) -> None:
        """List the deferred tools among these, which `tool_choice` names."""
        for name in names:
            if name in self.known and name not in self.removed:
                self.offered.setdefault(name, self.known[name])

    def remove(self, name: str) -> None:
        self.offered.pop(name, None)
        self.described.discard(name)
        self.removed.add(name)

    def _learn(self, tool: Tool) -> None:
        self.known[tool.function.name] = tool
        if len(self.known) > MAX_TOOLS:
            raise InvalidRequest(f"there are more than the limit of {MAX_TOOLS} tools", "tools")

    def _describe(self, tool: Tool) -> str:
        function = tool.function.model_dump(exclude_none=True, exclude={"strict"})
        text = json.dumps(function, ensure_ascii=False)
        self._described_chars += len(text)
        if self._described_chars > MAX_TOOLS_BYTES:
            message = f"the tools that are loaded pass the limit of {MAX_TOOLS_BYTES} bytes"
            raise InvalidRequest(message, "messages")
        return text
