"""A captioning service. It needs the `serve` extra.

    python examples/serve.py [--model MODEL] [--port 8000]
    curl -F image=@photo.jpg -F prefix="A photo of" http://127.0.0.1:8000/caption
    curl -F image=@photo.jpg -F prompt="Describe it." http://127.0.0.1:8000/caption    # with a language model
    curl --data-binary @photo.jpg http://127.0.0.1:8000/caption
    curl http://127.0.0.1:8000/health

It has no passwords and no TLS. Put it behind a proxy before giving it another --host.
"""

import argparse
import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

import numpy as np
from aiohttp import web
from aiohttp.http import HttpProcessingError

from osic_jax import Captioner, OsicError
from osic_jax.captioner import Description
from osic_jax.data.images import pixels_held

BATCHES_WAITING = 8  # Beyond that, uploads would only pile up in memory.
UPLOAD_SECONDS = 60  # A stalled upload gives up its place.
OPTIONS = ("prefix", "prompt")
LONGEST_OPTION = 1000  # Characters.


@dataclass
class Upload:
    picture: bytes
    options: dict[str, str]
    answer: asyncio.Future[Description]


def refusal(status: int, reason: str) -> web.Response:
    return web.json_response({"error": reason}, status=status)


async def read_upload(request: web.Request) -> tuple[bytes, dict[str, str]]:
    """Returns the picture and its options. The body is a form with one file, or else the picture itself."""
    fields: list[tuple[str, object]] = list(request.query.items())
    if request.content_type == "multipart/form-data":
        try:
            form = await request.post()
        except (ValueError, LookupError, RuntimeError, AssertionError, HttpProcessingError) as error:
            raise OsicError("The form can't be read. Send it as `curl -F image=@photo.jpg` does.") from error
        files = [value for value in form.values() if isinstance(value, web.FileField)]
        if len(files) != 1:
            raise OsicError(f"The form must have one file, not {len(files)}. Send `curl -F image=@photo.jpg`.")
        picture = await asyncio.to_thread(files[0].file.read)
        fields += [(name, value) for name, value in form.items() if value is not files[0]]
    else:
        picture = await request.read()
    options: dict[str, str] = {}
    for name, text in fields:
        if name not in OPTIONS:
            raise OsicError(f"There is no option {name!r:.40}. There are only {' and '.join(OPTIONS)}.")
        if name in options or not isinstance(text, str) or len(text) > LONGEST_OPTION:
            raise OsicError(f"Give one {name}, as text of at most {LONGEST_OPTION:,} characters.")
        options[name] = text
    return picture, options


def make_app(captioner: Captioner, batch_size: int, most_bytes: int, most_pixels: int = 50_000_000) -> web.Application:
    waiting: asyncio.Queue[Upload] = asyncio.Queue(BATCHES_WAITING * batch_size)
    uploads = 0

    async def answer(uploads: list[Upload]) -> None:
        pictures = [upload.picture for upload in uploads]
        try:
            found = await asyncio.to_thread(lambda: list(captioner.describe(pictures, **uploads[0].options)))
        except Exception as error:  # Those requests get a 500, and the service goes on.
            found = [error] * len(uploads)
        for upload, each in zip(uploads, found, strict=True):
            if not upload.answer.cancelled():
                (upload.answer.set_exception if isinstance(each, Exception) else upload.answer.set_result)(each)

    async def work() -> None:
        """Whatever arrives during one batch makes the next, so a lone request waits for nothing."""
        while True:
            uploads = [await waiting.get()]
            uploads += [waiting.get_nowait() for _ in range(min(waiting.qsize(), batch_size - 1))]
            while uploads:  # A search has one prefix and one prompt.
                options = uploads[0].options
                await answer([upload for upload in uploads if upload.options == options])
                uploads = [upload for upload in uploads if upload.options != options]

    async def lifetime(app: web.Application) -> AsyncIterator[None]:
        # Batches are padded to a power of two, and each size compiles. The port opens after that.
        for power in range((batch_size - 1).bit_length() + 1):
            list(captioner.describe(np.zeros((2**power, 8, 8, 3), np.uint8)))
        worker = asyncio.create_task(work())
        yield
        worker.cancel()

    async def caption(request: web.Request) -> web.Response:
        nonlocal uploads
        if uploads + waiting.qsize() >= waiting.maxsize:
            return refusal(503, "Too many pictures are waiting. Try again later.")
        uploads += 1
        try:
            picture, options = await asyncio.wait_for(read_upload(request), UPLOAD_SECONDS)
            if options:
                await asyncio.to_thread(captioner.describe, [], **options)  # Refuses what the model can't take.
        except OsicError as error:
            return refusal(400, str(error))
        except web.HTTPRequestEntityTooLarge:
            return refusal(413, f"A picture may have {most_bytes:,} bytes at most.")
        except web.RequestPayloadError:
            request.content.feed_eof()  # Or aiohttp would read on, and log the same error with a traceback.
            response = refusal(400, "The body is damaged, or is not in its Content-Encoding.")
            response.force_close()
            return response
        except TimeoutError:
            return refusal(408, f"The upload took over {UPLOAD_SECONDS} seconds.")
        finally:
            uploads -= 1
        with contextlib.suppress(Exception):  # The captioner will say why a picture can't be read.
            if pixels_held(picture) > most_pixels:
                return refusal(413, f"A picture may have {most_pixels:,} pixels at most. Scale it down.")
        upload = Upload(picture, options, asyncio.get_running_loop().create_future())
        waiting.put_nowait(upload)
        found = await upload.answer
        if found.error:
            return refusal(422, found.error)
        words = [word._asdict() for word in found.words]
        entry = {"caption": found.captions[0], "log_prob": found.log_prob, "cut": found.cut, "words": words}
        return web.json_response(entry)

    async def health(request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    app = web.Application(client_max_size=most_bytes)
    app.cleanup_ctx.append(lifetime)
    app.router.add_post("/caption", caption)
    app.router.add_get("/health", health)
    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", action="append", help="several are an ensemble (default: that of `osic caption`)")
    parser.add_argument("--host", default="127.0.0.1", help="default: this machine only")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--batch-size", type=int, default=8, metavar="N", help="default: 8")
    parser.add_argument("--max-megabytes", type=int, default=20, metavar="N", help="of one upload (default: 20)")
    parser.add_argument("--max-megapixels", type=int, default=50, metavar="N", help="held to decode one (default: 50)")
    args = parser.parse_args()
    if min(args.batch_size, args.max_megabytes, args.max_megapixels) < 1 or not 0 <= args.port < 2**16:
        parser.error("--batch-size and the limits must be 1 or more, and --port from 0 to 65535")
    try:
        app = make_app(
            Captioner.load(args.model), args.batch_size, args.max_megabytes * 10**6, args.max_megapixels * 10**6
        )
        web.run_app(app, host=args.host, port=args.port)
    except (OsicError, OSError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
