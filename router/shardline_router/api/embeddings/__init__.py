"""Embedding, reranking and classifying over HTTP, in the forms of OpenAI, Cohere and TEI."""
