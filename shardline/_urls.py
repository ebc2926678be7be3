"""Reads a server's address as users write it."""


def base_url(url: str) -> str:
    """Takes HOST:PORT too, and an OpenAI client's base URL, which ends in /v1."""
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
