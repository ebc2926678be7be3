"""Embeds and reranks with the `openai` package, LangChain and LiteLLM.

Usage: embedding_clients.py CASE, a JSON object with the servers' `embed_url` and `rerank_url`, a
`query` and `documents`. The models are named `embedder` and `reranker`. It prints each scenario's
result. All share one process, because importing the clients takes most of the time.
"""

import json
import os
import sys
from pathlib import Path

import litellm
import openai
from langchain_cohere import CohereRerank
from langchain_core.documents import Document
from langchain_openai import OpenAIEmbeddings

CASE = json.loads(sys.argv[1])
EMBED, RERANK = CASE["embed_url"], CASE["rerank_url"]
QUERY, DOCUMENTS = CASE["query"], CASE["documents"]
OPENAI = {"base_url": f"{EMBED}/v1", "api_key": "dummy", "max_retries": 0}
litellm.suppress_debug_info = True
# LiteLLM ships OpenAI's vocabulary, so tiktoken has no need to download it.
os.environ["TIKTOKEN_CACHE_DIR"] = str(
    Path(litellm.__file__).parent / "litellm_core_utils/tokenizers"
)


def error_of(call):
    try:
        call()
    except openai.BadRequestError as error:
        return f"{type(error).__name__}: {error}"


def litellm_embed(provider, texts=DOCUMENTS):
    reply = litellm.embedding(
        f"{provider}/embedder", texts, api_base=f"{EMBED}/v1", api_key="dummy"
    )
    return [entry["embedding"] for entry in reply.data]


def litellm_rerank(provider, base=RERANK):
    reply = litellm.rerank(
        f"{provider}/reranker", QUERY, DOCUMENTS, top_n=2, api_base=base, api_key="dummy"
    )
    return [(result["index"], result["relevance_score"]) for result in reply.results]


def langchain_rerank():
    reranker = CohereRerank(model="reranker", base_url=RERANK, cohere_api_key="dummy", top_n=2)
    found = reranker.compress_documents(list(map(Document, DOCUMENTS)), QUERY)
    return [(DOCUMENTS.index(d.page_content), d.metadata["relevance_score"]) for d in found]


langchain = OpenAIEmbeddings(model="embedder", check_embedding_ctx_length=False, **OPENAI)
cutting = langchain.model_copy(update={"model_kwargs": {"extra_body": {"truncate": True}}})
listed = openai.OpenAI(**OPENAI).embeddings.create(model="embedder", input=DOCUMENTS).data
results = {
    "vectors": {
        "openai": [entry.embedding for entry in listed],
        "langchain": langchain.embed_documents(DOCUMENTS),
        "langchain queries": list(map(langchain.embed_query, DOCUMENTS)),
        "langchain truncating": cutting.embed_documents([*DOCUMENTS, "word " * 600])[:-1],
        "litellm openai": litellm_embed("openai"),
        "litellm vllm": litellm_embed("hosted_vllm"),
    },
    "rankings": {
        "langchain": langchain_rerank(),
        "litellm cohere": litellm_rerank("cohere"),
        "litellm jina": litellm_rerank("jina_ai"),
        "litellm vllm": litellm_rerank("hosted_vllm"),
        "litellm vllm v1": litellm_rerank("hosted_vllm", f"{RERANK}/v1"),
        # `huggingface/` is left out, as it looks the name up on the Hub whatever `api_base` is.
    },
    "tiktoken ids": error_of(
        lambda: OpenAIEmbeddings(model="embedder", **OPENAI).embed_query("a b")
    ),
    "too long": error_of(lambda: litellm_embed("openai", ["word " * 600])),
}
print(json.dumps(results))
