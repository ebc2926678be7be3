"""The operator's limits on images."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ImageOptions:
    """The engine passes it to `InputProcessor`."""

    # --allowed-media-domains: the hosts that images may be fetched from. Each is a name or an
    # address, perhaps with a port. `*.example.com` allows the subdomains. Empty fetches nothing.
    allowed_domains: tuple[str, ...] = ()
    max_images: int = 32  # --max-images: in one request, history included
    max_pixels: int = 64_000_000  # --max-image-pixels: in one image, before it is resized
    # --max-image-tokens: a larger image is scaled down. None leaves its size to the checkpoint.
    max_tokens: int | None = None
