"""OpenVINO GenAI behind just enough of the OpenAI API for `shardline bench --peer-url`.

Run it in an environment of its own, with openvino-genai, starlette and uvicorn:
python benchmarks/openvino_server.py MODEL.gguf PORT THREADS
"""

import asyncio
import contextlib
import itertools
import json
import sys
from collections.abc import AsyncIterator
from typing import Any

sys.modules["openvino_telemetry"] = None  # OpenVINO then takes a stub that sends nothing

import numpy as np  # noqa: E402
import openvino as ov  # noqa: E402
import openvino_genai as genai  # noqa: E402
import uvicorn  # noqa: E402
from starlette.applications import Starlette  # noqa: E402
from starlette.requests import Request  # noqa: E402
from starlette.responses import JSONResponse, StreamingResponse  # noqa: E402
from starlette.routing import Route  # noqa: E402

arrivals: asyncio.Queue[tuple[dict[str, Any], asyncio.Queue[list[int]]]] = asyncio.Queue()


async def work(pipeline: genai.ContinuousBatchingPipeline) -> None:
    """Runs the steps on the event loop. In a thread, they delayed requests and tokens."""
    running, numbers = [], itertools.count()
    while True:
        while not running or not arrivals.empty():
            body, tokens = await arrivals.get()
            config = genai.GenerationConfig(max_new_tokens=body["max_tokens"], ignore_eos=True)
            if body["temperature"]:
                config.do_sample = True
                config.temperature, config.top_p = body["temperature"], body["top_p"]
            prompt = ov.Tensor(np.array([body["prompt"]], np.int64))
            running.append((pipeline.add_request(next(numbers), prompt, config), tokens))
        pipeline.step()
        for handle, tokens in running:
            while handle.can_read():
                tokens.put_nowait(
                    [id for out in handle.read().values() for id in out.generated_ids]
                )
        running = [
            entry for entry in running if entry[0].get_status() == genai.GenerationStatus.RUNNING
        ]
        for _ in range(10):  # enough loop iterations to send tokens and accept a connection
            await asyncio.sleep(0)


async def completions(request: Request) -> StreamingResponse:
    body, tokens = await request.json(), asyncio.Queue()
    arrivals.put_nowait((body, tokens))

    async def events() -> AsyncIterator[str]:
        sent = 0
        while sent < body["max_tokens"]:
            for id in await tokens.get():  # not detokenized, which favours OpenVINO
                sent += 1
                yield f"data: {json.dumps({'choices': [{'text': str(id)}]})}\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


async def models(_: Request) -> JSONResponse:
    return JSONResponse({"data": [{"id": "openvino"}]})


def main(gguf: str, port: str, threads: str) -> None:
    scheduling = genai.SchedulerConfig()
    scheduling.enable_prefix_caching, scheduling.cache_size = True, 2
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": int(threads)}
    pipeline = genai.ContinuousBatchingPipeline(gguf, scheduling, "CPU", settings)

    @contextlib.asynccontextmanager
    async def working(_: Starlette) -> AsyncIterator[None]:
        task = asyncio.create_task(work(pipeline))
        yield
        task.cancel()

    routes = [Route("/v1/completions", completions, methods=["POST"]), Route("/v1/models", models)]
    app = Starlette(routes=routes, lifespan=working)
    uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="warning")


if __name__ == "__main__":
    main(*sys.argv[1:])
