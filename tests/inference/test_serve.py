"""Real requests to examples/serve.py, on a port of the loopback interface that the test opens."""

import asyncio
import gzip
import io
import threading
from types import SimpleNamespace

import pytest
from aiohttp import FormData
from aiohttp.test_utils import TestClient, TestServer
from PIL import Image

from examples import serve


class Watched:
    """A captioner that notes its batches, and works only while its gate is open."""

    def __init__(self, captioner):
        self.captioner, self.batches, self.gate, self.fails = captioner, [], threading.Event(), False
        self.gate.set()

    def describe(self, pictures, **options):
        self.batches.append(len(pictures))
        assert self.gate.wait(60) and not self.fails
        yield from self.captioner.describe(pictures, **options)


def test_the_service(captioner, pictures, monkeypatch):
    monkeypatch.setattr(serve, "BATCHES_WAITING", 1)
    watched, bodies, expected = Watched(captioner), [p.read_bytes() for p in pictures], captioner.describe(pictures)
    answers = {
        body: (found.captions[0], found.log_prob, found.cut) for body, found in zip(bodies, expected, strict=True)
    }

    async def drive():
        async with TestClient(TestServer(serve.make_app(watched, 4, 10_000), host="127.0.0.1")) as client:

            async def post(body):
                response = await client.post("/caption", data=body)
                if response.status == 200:
                    found = await response.json()
                    assert (found["caption"], pytest.approx(found["log_prob"], abs=1e-4), found["cut"]) == answers[body]
                return response.status

            assert watched.batches == [1, 2, 4]  # Warm before the first request.
            assert [await post(body) for body in (b"", b"<html>", bodies[0][:60], bytes(10_001))] == [422] * 3 + [413]

            watched.batches.clear()
            watched.gate.clear()
            first = asyncio.create_task(post(bodies[0]))
            while not watched.batches:
                await asyncio.sleep(0.01)
            more = [asyncio.create_task(post(body)) for body in (*bodies, bodies[1])]
            await asyncio.wait(more, return_when=asyncio.FIRST_COMPLETED)  # The one for which there was no room.
            watched.gate.set()
            assert sorted(await asyncio.gather(first, *more)) == [200] * 5 + [503] and watched.batches == [1, 4]

            watched.fails = True
            assert await post(bodies[0]) == 500
            watched.fails = False
            assert await post(bodies[0]) == 200

    asyncio.run(drive())


def test_bad_and_oversized_bodies_never_reach_the_model(monkeypatch, caplog):
    monkeypatch.setattr(serve, "UPLOAD_SECONDS", 0.5)
    watched = Watched(SimpleNamespace(describe=lambda pictures: []))
    large = io.BytesIO()
    Image.new("1", (1001, 1000)).save(large, "PNG")

    async def stalled():
        yield b"a start"
        await asyncio.Event().wait()

    async def drive():
        async with TestClient(TestServer(serve.make_app(watched, 1, 10_000, 10**6), host="127.0.0.1")) as client:
            watched.batches.clear()
            for body, encoding, status in (
                (b"not gzip", "gzip", 400),
                (gzip.compress(bytes(10**6)), "gzip", 413),
                (large.getvalue(), "identity", 413),
                (stalled(), "identity", 408),
            ):
                headers = {"Content-Encoding": encoding, "Connection": "close"}
                response = await client.post("/caption", data=body, headers=headers)
                assert response.status == status and (await response.json())["error"]
            assert not watched.batches and "Traceback" not in caplog.text

    asyncio.run(drive())


def form(*pictures, **fields):
    data = FormData(fields, default_to_multipart=True)
    for picture in pictures:
        data.add_field("image", picture, filename="photo.png")
    return data


def test_forms_prefixes_and_health(captioner, pictures):
    body = pictures[0].read_bytes()
    expected = {prefix: captioner(body, prefix=prefix) for prefix in ("", "über cat", "dog dog")}
    assert len(set(expected.values())) == 3

    async def drive():
        async with TestClient(TestServer(serve.make_app(captioner, 2, 10_000), host="127.0.0.1")) as client:

            async def post(data, **options):
                response = await client.post("/caption", data=data, **options)
                found = await response.json()
                return found["caption"] if response.status == 200 else f"{response.status} {found['error']}"

            health = await client.get("/health")
            assert (health.status, await health.json()) == (200, {"status": "ok"})
            together = [post(form(body)), post(form(body, prefix="über cat")), post(body, params={"prefix": "dog dog"})]
            assert await asyncio.gather(*together) == list(expected.values())

            assert (await post(form(body, prefix="dog " * 6))).startswith("400 The prefix has 6 words")
            assert (await post(form(body, prefix="a"), params={"prefix": "b"})).startswith("400 Give one prefix")
            assert (await post(form(body, prompt="Describe it."))).startswith("400 A prompt is for a model whose")
            assert (await post(body, params={"beam": "3"})).startswith("400 There is no option 'beam'")
            assert (await post(form(body, body))).startswith("400 The form must have one file, not 2")
            assert (await post(form(image="photo.png"))).startswith("400 The form must have one file, not 0")
            for kind in ("multipart/form-data", "multipart/form-data; boundary=x"):
                assert (await post(body, headers={"Content-Type": kind})).startswith("400 The form can't be read")
            assert (await post(form(b"<html>"))).startswith("422")
            assert (await post(form(bytes(10_001)))).startswith("413")

    asyncio.run(drive())


def test_it_listens_on_loopback_unless_told_otherwise(exports, monkeypatch):
    asked = {}
    monkeypatch.setattr(serve.web, "run_app", lambda app, **options: asked.update(options))
    monkeypatch.setattr("sys.argv", ["serve.py", "--model", exports["a"]])
    serve.main()
    assert asked["host"] == "127.0.0.1"
