"""What the HTTP APIs share: connections, request bodies, responses and OpenAPI."""
