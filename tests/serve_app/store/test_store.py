from serve_app.store import quota


async def test_it(store):
    await store.write(quota.charge, "a", 5, 10)
    assert await store.read(quota.used_bytes, "a") == 5
    await store.sweep()
