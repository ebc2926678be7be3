"""What the OpenAI and TGI APIs share: connections, request bodies, responses and OpenAPI."""
