"""The real ingress, router and step stream in one process, around replicas that only count."""

import asyncio
from contextlib import asynccontextmanager
from functools import cache
from types import SimpleNamespace

import httpx
import uvicorn
from ray.exceptions import ActorDiedError
from ray.serve._private.common import DeploymentHandleSource, DeploymentID, RequestMetadata
from ray.serve.request_router import PendingRequest, ReplicaID

from deployments.protocol.messages import Delta, Opening, PairScore
from deployments.protocol.specs import ChatSpec, Share
from deployments.protocol.step_stream import StepSender
from deployments.protocol.stopwatch import Stopwatch, Timed
from serve_app.config import parse_args
from serve_app.http.app import apply_config
from serve_app.ingress import build_api
from serve_app.planning.plan import TARGET_LOAD
from serve_app.routing.clients import Clients
from serve_app.routing.link import Link
from serve_app.routing.model_table import Fleet
from serve_app.routing.names import Names
from serve_app.routing.replica_router import ReplicaRouter
from serve_app.routing.router import Model
from serve_app.telemetry.stats_actor import StatsActor

DEPLOYMENT = DeploymentID("chat", "fleet")
PROMPT_TOKENS = 5


async def until(check):
    async with asyncio.timeout(60):
        while not (value := check()):  # noqa: ASYNC110
            await asyncio.sleep(0.002)
    return value


class CountingReplica:
    """Token n of every reply is n. With `hold_at`, replies stop before that token."""

    def __init__(self, name, slots=4, version="1", hold_at=None, dies_at=None):
        self.replica_id = ReplicaID(name, DEPLOYMENT)
        self.max_ongoing_requests = slots
        self.routing_stats, self.replica_metadata = {}, {"version": version}
        self.version, self.hold_at, self.dies_at = version, hold_at, dies_at
        self.frozen = self.dead = False
        self.requests, self.tasks = [], set()
        self._steps = StepSender()

    async def get_queue_len(self, deadline_s):
        await until(lambda: not self.frozen)
        if self.dead:
            raise ActorDiedError
        return len(self.tasks)

    def die(self):
        self.dead = True
        for task in self.tasks:
            task.cancel()

    async def deliver(self, request, address):
        self.requests.append(request)
        return await self._steps.deliver(self._generate(request), address)

    async def score(self, request):
        self.requests.append(request)
        await until(lambda: self.hold_at is None)
        return [PairScore(0.0, PROMPT_TOKENS) for _ in request.pairs]

    async def tokenize(self, prompt, add_bos):
        return [0] * PROMPT_TOKENS

    async def count_tokens(self, request, most):
        return PROMPT_TOKENS * len(request.pairs)

    async def _generate(self, request):
        opening = Opening(self.replica_id.unique_id, version=self.version)
        yield Delta(prompt_tokens=PROMPT_TOKENS, opening=opening)
        for n in range(len(request.resume_ids), request.max_tokens):
            await until(lambda n=n: n != self.hold_at)
            if request.prompt == "poison" and n == self.dies_at:
                await asyncio.sleep(0.02)
                self.die()
            await asyncio.sleep(0)
            end = "length" if n + 1 == request.max_tokens else None
            counts = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": n + 1}
            yield Delta(f"{n} ", (n,), finish_reason=end, **counts)


class StandInHandle:
    """Does what Serve's handle does with a request router, but for the transport."""

    def __init__(self, replicas):
        self.router = ReplicaRouter(
            DEPLOYMENT, DeploymentHandleSource.REPLICA, use_replica_queue_len_cache=True
        )
        self.router.update_replicas(replicas)

    def options(self, method_name, session_id):
        metadata = RequestMetadata("id", "shared by a request's calls", session_id=session_id)
        return SimpleNamespace(
            remote=lambda *args: asyncio.create_task(self._call(method_name, metadata, args))
        )

    async def _call(self, method, metadata, args):
        pending = PendingRequest(list(args), {}, metadata)
        replica = await self.router._choose_replica_for_request(pending)
        while replica.dead or len(replica.tasks) >= replica.max_ongoing_requests:
            self.router.on_replica_actor_unavailable(replica.replica_id)
            replica = await self.router._choose_replica_for_request(pending, is_retry=True)
        replica.tasks.add(task := asyncio.current_task())
        self.router.on_new_queue_len_info(replica.replica_id, len(replica.tasks))
        try:
            if method == "in_background":
                method, *args = args
            if method == "timed":
                return Timed(await getattr(replica, args[0])(*args[1:]), Stopwatch())
            return await getattr(replica, method)(*args)
        except asyncio.CancelledError:
            if replica.dead:
                raise ActorDiedError from None
            raise
        finally:
            replica.tasks.discard(task)
            self.router.decrement_queue_len_cache(replica.replica_id)


def model_on(*replicas, name="chat", spec_type=ChatSpec, **settings):
    slots = replicas[0].max_ongoing_requests if replicas else 4
    plan = SimpleNamespace(share=Share("transformers", "cpu", "float32", 4096, slots, 4096))
    plan.target_ongoing_requests = slots * TARGET_LOAD
    plan.vision, plan.vision_reason, plan.fallback_shares = settings.get("vision"), None, ()
    spec = spec_type(source="org/model", **settings)
    link = Link(name, spec, plan, StandInHandle(list(replicas)))
    link.replicas = len(replicas)
    return Model(link)


class StandInFleet(Fleet):
    """The real model table, with no Ray behind it."""

    def __init__(self, models, routes=None):
        Names.__init__(self)
        self.models = {model.name: model for model in models}
        self.specs = {model.name: model.spec for model in models}
        self.started_at, self.routes.specs = 0, routes or {}
        self._assign_aliases(self.specs)
        self.table = SimpleNamespace(planned_at=0)
        self._context = SimpleNamespace(replica_id=ReplicaID("ingress", DEPLOYMENT))
        actor = StatsActor()
        self._stats = SimpleNamespace(call=lambda method, *args: getattr(actor, method)(*args))


@cache
def _api():
    return build_api(parse_args({"models": {}}))


@asynccontextmanager
async def serving(*models, http="auto", **args):
    """An HTTP client of the ingress's application, which is its `api`."""
    entries = {model.name: model.spec for model in models}
    api = _api()
    fleet_config = parse_args({"models": entries, **args})
    api.state.fleet = StandInFleet(models, fleet_config.routes)
    api.state.clients, api.state.keys = Clients(), None
    apply_config(api, fleet_config)
    config = uvicorn.Config(api, port=0, http=http, log_config=None, lifespan="off")
    server = uvicorn.Server(config)
    running = asyncio.create_task(server._serve())
    await until(lambda: server.started)
    port = server.servers[0].sockets[0].getsockname()[1]
    try:
        url = f"http://127.0.0.1:{port}"
        async with httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as client:
            client.api, client.port = api, port
            yield client
    finally:
        server.servers[0].close()
        running.cancel()
        for model in models:
            model.link.close()
