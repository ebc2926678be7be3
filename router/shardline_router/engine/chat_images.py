"""Joins the handling of images to one model: what it takes, and what its shards have room for."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from shardline_router.core.errors import StartupError, invalid
from shardline_router.core.request import Chat, Image
from shardline_router.core.tiles import TileSpan
from shardline_router.images import prompt
from shardline_router.images.loader import ImageLoader, OpenImage
from shardline_router.images.options import ImageOptions
from shardline_router.images.processors import load_processor
from shardline_router.replicas.handshake import ModelInfo
from shardline_router.runtime.budget import Allowance
from shardline_router.text.tokenizer import Tokenizer

TEXT_ONLY = "is an image, but this model takes only text; remove it, or describe it in words"

log = logging.getLogger(__name__)


class ChatImages:
    """A chat's images go through `open`, `escaped`, `expanded`, `check_tokens` and `spans`. Only
    the last decodes them, so a prompt that is too long, or is only counted, costs little."""

    def __init__(
        self,
        path: Path,
        tokenizer: Tokenizer,
        options: ImageOptions,
        model_info: Callable[[], ModelInfo],
    ) -> None:
        """`path` is the checkpoint. `model_info` raises `RequestError` until it is known."""
        self._model_info, self._refusal = model_info, TEXT_ONLY
        self._available: ImageLoader | None = None
        try:
            if processor := load_processor(path):
                if len(ids := tokenizer.encode_continuation(processor.image_token)) != 1:
                    raise StartupError(f"its tokenizer has no {processor.image_token} token")
                if options.max_tokens:
                    processor.limit_tokens(options.max_tokens)
                self._image_id, self._available = ids[0], ImageLoader(processor, options)
        except StartupError as error:  # Text does not need these files, so it is still served.
            log.warning("images will be refused: %s", error)
            self._refusal = "is an image, but the model's files for images are missing or broken"

    @property
    def _loader(self) -> ImageLoader:
        assert self._available
        return self._available

    async def open(self, images: Sequence[Image], allowance: Allowance) -> list[OpenImage]:
        if not self._available:
            raise invalid(images[0].field, self._refusal)
        model = self._model_info()
        if not (model.info.has_vision and model.limits.image_cache_tokens):
            raise invalid(
                images[0].field,
                "is an image, but this model is served for text only (--text-only); remove it",
            )
        return await self._loader.open(images, allowance)

    def escaped(self, chat: Chat) -> Chat:
        return prompt.escaped(chat, self._loader.processor)

    def expanded(self, text: str, images: Sequence[OpenImage]) -> str:
        return prompt.expanded(text, [image.layout for image in images], self._loader.processor)

    def check_tokens(self, ids: list[int], images: Sequence[OpenImage]) -> None:
        layouts = [image.layout for image in images]
        prompt.check_tokens(ids, self._image_id, layouts, self._loader.processor)

    async def spans(
        self, ids: list[int], images: Sequence[OpenImage], cache_salt: str, allowance: Allowance
    ) -> tuple[TileSpan, ...]:
        for image in images:
            _check_tiles_fit(image, self._model_info())
        tiles = [
            tile
            for image in images
            for tile in await self._loader.tiles(image, cache_salt, allowance)
        ]
        return await allowance.run(
            len(ids) // 16, lambda: prompt.tile_spans(ids, self._image_id, tiles)
        )


def _check_tiles_fit(image: OpenImage, model: ModelInfo) -> None:
    """The scheduler relies on this: a tile that passes can always be computed in some step."""
    size = max(cut.num_tokens for cut in image.layout.cuts)
    bounds = [(model.limits.image_cache_tokens, "the cache of images (--image-cache-mb)")]
    if model.info.tiles_see_ahead:
        bounds.append((model.limits.max_step_tokens, "a step (--max-batch-prefill-tokens)"))
    for limit, name in bounds:
        if size > limit:
            raise invalid(
                image.field,
                f"needs {size} tokens at once, but {name} holds {limit}; send a smaller image, "
                "or see --max-image-tokens",
            )
