"""A model as dialects call it: each request is admitted, sent to a replica, counted and charged."""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, aclosing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import PurePath
from typing import IO, Any

from deployments.errors import FleetError, InvalidRequest
from deployments.protocol.messages import (
    AdapterRef,
    ClassifyRequest,
    Conversation,
    Delta,
    EmbedRequest,
    GenerateRequest,
    LabelScores,
    PairScore,
    ScoreRequest,
    TextsRequest,
    TextVector,
)
from deployments.protocol.specs import ModelSpec, TranscriptionSpec
from deployments.protocol.speech import TranscribeRequest, Transcript
from serve_app.planning.plan import ModelPlan
from serve_app.routing.clients import Caller, Client, current_caller
from serve_app.routing.interleave import interleave
from serve_app.routing.link import Errand, Link
from serve_app.routing.recordings import transcribe_upload
from serve_app.routing.reservation import (
    Ask,
    estimate_texts,
    reserve_for_replies,
    reserve_for_texts,
)
from serve_app.telemetry.request_metrics import Meter, Timing

_BY_ADAPTER = ("tokenize", "tokenizer_info")  # the methods whose answer its template changes
_WARM_S = 10  # an adapter, after its last tokens
_OPERATIONS = {"embed": "embeddings"}  # where OpenTelemetry's name is not the method's


class Model:
    """An adapter is one too, with a name and counts of its own, on the link of its base model."""

    def __init__(
        self, link: Link, adapter: AdapterRef | None = None, meter: Meter | None = None
    ) -> None:
        self.link = link
        self.adapter = adapter
        self.name = adapter.name if adapter else link.name
        self.meter = meter or Meter(self.name)

    @property
    def deployment(self) -> str:
        return self.link.name

    @property
    def spec(self) -> ModelSpec:
        """That of its deployment. An adapter has its own `source`, and no `aliases`."""
        return self.link.spec

    @property
    def plan(self) -> ModelPlan:
        return self.link.plan

    @property
    def source(self) -> str:
        """As clients may know it."""
        return public_source(self.adapter or self.spec)

    @property
    def aliases(self) -> tuple[str, ...]:
        return () if self.adapter else self.spec.aliases

    @property
    def in_flight(self) -> int:
        return self.link.admission.in_flight

    @property
    def places(self) -> int:
        """The requests that its replicas work on at once."""
        return self.plan.share.max_concurrency * max(1, self.link.replicas)

    async def generate(
        self, requests: Sequence[GenerateRequest], deadline_ms: float | None = None
    ) -> AsyncGenerator[tuple[int, Delta], None]:
        """The deltas of all the replies, with each one's index. Closing the generator aborts them.

        Nothing is yielded until a replica has accepted every request that can run at once, so a
        refusal comes before any output.
        """
        width = min(len(requests), self.plan.share.max_concurrency)
        with self._admitted(width) as caller, ExitStack() as held:
            common = self._common_fields(caller, deadline_ms)
            tokens = await self._reserve(reserve_for_replies, requests, caller, common["deadline"])
            held.enter_context(caller.reserving(tokens))
            replies = [self._reply(replace(request, **common), caller) for request in requests]
            if len(replies) == 1:
                async with aclosing(replies[0]) as deltas:
                    async for delta in deltas:
                        caller.has_output = True
                        yield 0, delta
            else:
                async with aclosing(interleave(replies, width)) as items:
                    async for item in items:
                        caller.has_output = True
                        yield item

    async def complete(
        self, requests: Sequence[GenerateRequest], deadline_ms: float | None = None
    ) -> list[Delta]:
        """Each whole reply as one delta."""
        whole = [replace(request, stream=False) for request in requests]
        replies = {index: delta async for index, delta in self.generate(whole, deadline_ms)}
        return [replies[index] for index in range(len(requests))]

    async def score(
        self, request: ScoreRequest, deadline_ms: float | None = None
    ) -> list[PairScore]:
        return await self._read_texts("score", request, deadline_ms)

    async def embed(
        self, request: EmbedRequest, deadline_ms: float | None = None
    ) -> list[TextVector]:
        return await self._read_texts("embed", request, deadline_ms)

    async def classify(
        self, request: ClassifyRequest, deadline_ms: float | None = None
    ) -> list[LabelScores]:
        return await self._read_texts("classify", request, deadline_ms)

    async def transcribe(
        self, upload: IO[bytes], request: TranscribeRequest, deadline_ms: float | None = None
    ) -> AsyncGenerator[Transcript, None]:
        """The recording's windows, in order. Each is a call, which any replica may take."""
        assert isinstance(self.spec, TranscriptionSpec)
        with self._admitted(1) as caller, self._timing(caller) as timing:
            request = replace(request, **self._common_fields(caller, deadline_ms))

            async def send(window: TranscribeRequest) -> Transcript:
                errand = self._errand("transcribe", caller)
                part = await self.link.call(
                    "transcribe", (window,), window, window.deadline, errand
                )
                errand.records[-1].generated_tokens = part.tokens
                return part

            def width() -> int:
                """Open recordings divide the replicas' places, so none queues behind another."""
                return self.places // self.link.admission.count(caller.is_background)

            most_s = self.spec.max_audio_s
            parts = transcribe_upload(upload, request, most_s, send, width, caller.client, timing)
            async with aclosing(parts):
                async for part in parts:
                    caller.has_output = True
                    upload.close()  # no other model will need it now
                    yield part

    async def call(self, method: str, *args: Any) -> Any:
        """Any other method of a replica, such as `tokenize`."""
        with self._admitted(1) as caller:
            result = await self._ask(caller, None, method, *args)
            caller.has_output = True
            return result

    def _reply(self, request: GenerateRequest, caller: Caller) -> AsyncGenerator[Delta, None]:
        operation = "chat" if isinstance(request.prompt, Conversation) else "text_completion"
        request = replace(request, adapter=self.adapter) if self.adapter else request
        return self.link.reply(request, self._errand(operation, caller), self._timing(caller))

    async def _read_texts(
        self, method: str, request: TextsRequest, deadline_ms: float | None
    ) -> Any:
        with self._admitted(1) as caller:
            request = replace(request, **self._common_fields(caller, deadline_ms))
            tokens = await self._reserve(reserve_for_texts, request, caller, request.deadline)
            errand = self._errand(_OPERATIONS.get(method, method), caller)
            with caller.reserving(tokens), self._timing(caller) as timing:
                try:
                    results = await self.link.call(
                        method, (request,), request, request.deadline, errand
                    )
                except BaseException as error:  # a hang-up too
                    # A replica reports no progress, so texts that reached one are charged in full.
                    has_reached = any(record.replica for record in errand.records)
                    if has_reached and not isinstance(error, InvalidRequest):
                        context = self.plan.share.max_context
                        timing.abandoned(tokens or estimate_texts(request, context))
                    raise
                errand.records[-1].prompt_tokens = read = sum(each.tokens for each in results)
                timing.scored(read)
                caller.has_output = True
                return results

    async def _reserve(
        self,
        reserve: Callable[[Client, Any, int, Ask], Awaitable[int]],
        work: Any,
        caller: Caller,
        deadline: float | None,
    ) -> int:
        ask = partial(self._ask, caller, deadline)
        try:
            return await reserve(caller.client, work, self.plan.share.max_context, ask)
        except FleetError:
            self.meter.refused(caller.client.name)
            raise

    async def _ask(self, caller: Caller, deadline: float | None, method: str, *args: Any) -> Any:
        sent = (*args, self.adapter) if self.adapter and method in _BY_ADAPTER else args
        return await self.link.call(method, sent, args, deadline, self._errand(method, caller))

    def _errand(self, operation: str, caller: Caller) -> Errand:
        if self.adapter is None:
            return Errand(operation, caller, self.meter)
        is_cold = time.monotonic() - self.meter.answered_s > _WARM_S
        return Errand(operation, caller, self.meter, self.name, is_cold)

    def _common_fields(self, caller: Caller, deadline_ms: float | None) -> dict[str, Any]:
        deadline_ms = deadline_ms or (None if caller.is_background else self.spec.deadline_ms)
        deadline = None if deadline_ms is None else time.time() + deadline_ms / 1000
        if routing := caller.routing:  # falling back gains a request no time
            deadline = routing.deadline = routing.deadline or deadline
        return {
            "client": caller.client.name,
            "deadline": deadline,
            "background": caller.is_background,
        }

    def _timing(self, caller: Caller) -> Timing:
        return Timing(self.meter, caller.client.name, caller.count, caller.is_background)

    @contextmanager
    def _admitted(self, width: int) -> Iterator[Caller]:
        """Within the client's own limits, and then the model's."""
        caller = current_caller()
        client, room = caller.client.name, self.places + self.spec.max_queue
        admission, is_admitted = self.link.admission, False
        try:
            with caller.admitted(), admission.admitted(client, width, room, caller.is_background):
                is_admitted = True
                yield caller
        except FleetError as error:
            if caller.routing:
                caller.routing.model_error = error
            if not is_admitted:
                self.meter.refused(client)
            raise
        finally:
            self.link.close_if_drained()


def public_source(of: ModelSpec | AdapterRef) -> str:
    is_local = of.source.startswith(("/", "~", "."))
    return PurePath(of.source).name if is_local else of.source
