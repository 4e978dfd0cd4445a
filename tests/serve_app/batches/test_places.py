import asyncio
from collections import Counter

from serve_app.batches.places import Claim, Places
from serve_app.routing.clients import Client


async def test_places_are_shared_among_clients_first_and_then_among_their_batches():
    places, running = Places(lambda queue: 8), []
    ann, bob = Client("ann"), Client("bob")

    async def start_lines(client, batch_id):
        while True:
            await places.take(claim := Claim("chat", client, batch_id, 100))
            running.append(claim)

    tasks = []
    for client, batch_id, shares in [(ann, "a", [8]), (ann, "b", [4, 4]), (bob, "c", [2, 2, 4])]:
        tasks.append(asyncio.create_task(start_lines(client, batch_id)))
        for _ in range(40):
            await asyncio.sleep(0)
            await asyncio.sleep(0)
            places.release(running.pop(0))
        await asyncio.sleep(0.01)
        assert sorted(Counter(claim.batch_id for claim in running).values()) == shares
    for task in tasks:
        task.cancel()
