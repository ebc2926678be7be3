"""The handlers of /v1/models, which describe the models and their adapters."""

from pydantic_core import to_json

from shardline_router.adapters.adapter import Adapter
from shardline_router.api.http.response import ResponseWriter
from shardline_router.api.openai import responses
from shardline_router.api.options import ApiOptions
from shardline_router.core.errors import ErrorKind, RequestError
from shardline_router.engine.engine import TASK_NAMES, Engine
from shardline_router.engine.models import Models


class Catalog:
    def __init__(self, models: Models, options: ApiOptions) -> None:
        self._models, self._options = models, options

    async def all(self, _: bytes, response: ResponseWriter) -> None:
        """Leaves out a model whose shards have never answered."""
        engines = [e for e in self._models if e.pool.model_info or e.pool.is_standby]
        if not engines and any(self._models):
            reason = f"not ready: {self._models.unready}; try again shortly"
            raise RequestError(ErrorKind.UNAVAILABLE, reason)
        models = [self.describe(engine) for engine in engines]
        adapters = [
            (model, adapter)
            for model, engine in zip(models, engines, strict=True)
            for adapter in engine.pool.adapters.named.values()
        ]

        def render() -> bytes:
            more = (_adapter_model(model, adapter) for model, adapter in adapters)
            return to_json({"object": "list", "data": [*models, *more]})

        await response.json(await response.call.allowance.run(len(adapters), render))

    async def one(self, raw: bytes, response: ResponseWriter) -> None:
        if not (name := response.path_params["model"]):  # /v1/models/, with a trailing slash
            return await self.all(raw, response)
        engine = self._models.find(name)
        model = self.describe(engine)
        if name != model["id"]:
            model = _adapter_model(model, engine.pool.adapters.get(name, "model"))
        await response.json(model)

    def describe(self, engine: Engine) -> responses.Model:
        images, max_bytes = engine.options.images, self._options.max_request_bytes
        image_limits: responses.ImageLimits = {
            "max_images": images.max_images,
            "max_image_pixels": images.max_pixels,
        }
        # The limits depend on a replica's memory, which a standby may never have seen.
        info = engine.pool.model_info if engine.pool.is_standby else engine.model_info
        return {
            "id": engine.model_id,
            "object": "model",
            "created": engine.created,
            "owned_by": "shardline",
            "max_model_len": info.limits.max_total_tokens if info else None,
            "task": TASK_NAMES[engine.task],
            "ready": not engine.unready,
            "max_request_bytes": max_bytes,
            "images": image_limits if engine.takes_images else None,
        }


def _adapter_model(base: responses.Model, adapter: Adapter) -> responses.Model:
    return {**base, "id": adapter.name, "parent": base["id"], "kind": adapter.info.kind}
