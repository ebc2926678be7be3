"""vLLM's tokenizer routes, with which a client such as lm-eval needs no tokenizer of its own."""

from pydantic_core import to_json

from shardline_router.api.http.body import JsonModel, List, documented
from shardline_router.api.http.endpoint import Operation
from shardline_router.api.http.response import ResponseWriter
from shardline_router.api.openai import responses
from shardline_router.api.openai.requests import ChatBody
from shardline_router.api.openai.routes import OPENAI
from shardline_router.api.translation import run_request_work
from shardline_router.core.errors import renaming_fields
from shardline_router.engine.engine import Engine
from shardline_router.engine.models import Models
from shardline_router.telemetry.calls import Call
from shardline_router.text.detokenizer import Detokenizer


class TokenizeBody(JsonModel):
    model: str | None = documented("Default: the first that generates.")
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = documented("Also lists each token's text.", False)


class TokenizeChatBody(ChatBody):
    return_token_strs: bool = documented("Also lists each token's text.", False)


class DetokenizeBody(JsonModel):
    model: str | None = documented("Default: the first that generates.")
    tokens: List[int]


class TokenizerRoutes:
    def __init__(self, models: Models) -> None:
        self._models = models

    def pick(self, call: Call, name: str | None) -> Engine:
        """With only one model, any name will do: lm-eval, for one, sends its own."""
        is_ignored = len(list(self._models)) == 1
        return self._models.pick(call, None if is_ignored else name)

    def operations(self) -> list[Operation]:
        """TGI has a /tokenize too, so its route passes vLLM's bodies on to `tokenize`."""
        return [
            Operation(
                "POST", "/detokenize", "Turns token ids into text.", self._detokenize, OPENAI,
                DetokenizeBody, responses.Detokenized,
            ),
            Operation(
                "GET", "/tokenizer_info", "Gives the special tokens and the chat template.",
                self._info, OPENAI, response_schema=responses.TokenizerInfo,
                query={"model": "Default: the first that generates."},
            ),
        ]  # fmt: skip

    async def tokenize(
        self,
        kind: type[TokenizeBody | TokenizeChatBody],
        raw: bytes,
        response: ResponseWriter,
    ) -> None:
        call = response.call
        body = await kind.read(raw, call)
        engine = self.pick(call, body.model)
        context = engine.model_info.limits.max_total_tokens

        def render() -> bytes:
            texts = map(engine.tokenizer.display, ids) if body.return_token_strs else None
            return to_json(
                {"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": texts}
            )

        with engine.admit_tokenize_call(call) as limit:
            input = (
                body.prompt
                if isinstance(body, TokenizeBody)
                else await run_request_work(call, body.chat)
            )
            special = body.add_special_tokens
            ids, _ = await engine.input_processor.tokenize(input, special, call, limit)
            await response.json(await call.allowance.run(len(ids), render))

    async def _detokenize(self, raw: bytes, response: ResponseWriter) -> None:
        call = response.call
        body = await DetokenizeBody.read(raw, call)
        engine = self.pick(call, body.model)
        with engine.admit_tokenize_call(call) as limit, renaming_fields(token_ids="tokens"):
            ids, _ = await engine.input_processor.tokenize(body.tokens, False, call, limit)
            push = Detokenizer(engine.tokenizer, (), skip_special=False).push
            document = await call.allowance.run(
                len(ids), lambda: to_json({"prompt": "".join(map(push, ids))})
            )
        await response.json(document)

    async def _info(self, _: bytes, response: ResponseWriter) -> None:
        tokenizer = self.pick(response.call, response.query_params.get("model")).tokenizer
        info: responses.TokenizerInfo = {
            "eos_token": tokenizer.special_tokens.get("eos_token"),
            "bos_token": tokenizer.special_tokens.get("bos_token"),
            "chat_template": tokenizer.template.source if tokenizer.template else None,
            "vocab_size": tokenizer.vocab_size,
        }
        await response.json(info)
