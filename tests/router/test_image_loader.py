"""Fetching from listed hosts only, the memory that images take, and the cache of decoded ones."""

import asyncio
import contextlib
import gzip
import http.server
import threading

import pytest

from shardline_router.core import limits
from shardline_router.core.errors import ErrorKind, RequestError
from shardline_router.core.request import Image
from shardline_router.images import fetching, processors
from shardline_router.images.decoding import ImageFileReader
from shardline_router.images.loader import ImageLoader
from shardline_router.images.options import ImageOptions
from shardline_router.runtime.budget import MemoryBudget
from support.image_files import png, saved
from support.vision import picture

FILE = saved(picture(30, 20))


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        _, kind, rest = self.path.split("/", 2)
        self.send_response({"to": 302, "loop": 302, "missing": 404}.get(kind, 200))
        self.send_header("Location", rest if kind == "to" else self.path)
        if kind == "gzip":
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(gzip.compress(FILE) if kind == "gzip" else FILE)
            while kind == "endless":
                self.wfile.write(bytes(1 << 16))
            if kind == "stalls":
                self.rfile.read(1)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hosts():
    """Two servers on loopback. Only the first is listed."""
    servers = [http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
    for server in servers:
        server.paths, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()


def new_loader(*domains, **options):
    processor = processors._Gemma3({"size": {"width": 8, "height": 8}}, {})
    return ImageLoader(processor, ImageOptions(domains, **options))


def load(loader, *sources, salt="", memory=1 << 30):
    """Returns each image's tiles, and the bytes that the call holds afterwards."""

    async def call():
        with MemoryBudget(memory).allowance(lambda error: None) as allowance:
            images = await loader.open([Image(source) for source in sources], allowance)
            return [await loader.tiles(image, salt, allowance) for image in images], allowance.held

    return asyncio.run(call())


def test_a_listed_host_is_fetched_through_its_own_redirects(hosts):
    host = hosts[0].host
    (inline,), _ = load(new_loader(), FILE)
    fetched, _ = load(new_loader(host), f"http://{host}/file/", f"http://{host}/to//file/")
    assert [tiles[0].digest for tiles in fetched] == [inline[0].digest] * 2


def test_no_request_reaches_any_other_host(hosts):
    listed, other = hosts
    listed.paths.clear()
    with pytest.raises(RequestError, match="--allowed-media-domains"):
        load(new_loader(), f"http://{listed.host}/file/")
    assert listed.paths == []
    # The second name is the listed server itself, but not as it is listed.
    for host in (other.host, f"localhost:{listed.server_port}", f"{listed.host}@{other.host}"):
        with pytest.raises(RequestError, match="--allowed-media-domains"):
            load(new_loader(listed.host), f"http://{host}/file/")
        for scheme in ("http:", ""):
            with pytest.raises(RequestError, match="redirects to another host"):
                load(new_loader(listed.host), f"http://{listed.host}/to/{scheme}//{host}/file/")
    assert other.paths == [] and "/file/" not in listed.paths


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://Images.Example/a", True), ("http://images.example.:80/a", True),
        ("https://a.cdn.example/a", True), ("http://[::1]:81/a", True),
        ("https://images.example:22/a", False), ("https://cdn.example/a", False),
        ("https://notcdn.example/a", False), ("https://images.example.other.example/", False),
        ("ftp://images.example/a", False), ("https://other.example/#@images.example", False),
    ],
)  # fmt: skip
def test_which_urls_an_entry_allows(url, allowed):
    entries = ["images.EXAMPLE", "*.cdn.example", "[::1]:81"]
    assert fetching._is_allowed(fetching.URL(url), entries) == allowed


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("missing", "status 404"), ("loop", "more than 3 times"), ("endless", "larger than 32 MiB"),
        ("gzip", "is not a PNG"), ("stalls", "took more than"),
    ],
)  # fmt: skip
def test_a_bad_download_is_refused(hosts, monkeypatch, path, reason):
    if path == "stalls":
        monkeypatch.setattr(limits, "IMAGE_FETCH_SECONDS", 0.1)
    with pytest.raises(RequestError, match=reason):
        load(new_loader(hosts[0].host), f"http://{hosts[0].host}/{path}/")


@pytest.mark.parametrize("url", ["file:///a.png", "a.png", "", "http://", "http://[", "http://a:x"])
def test_what_is_no_web_url_is_refused(hosts, url):
    with pytest.raises(RequestError, match="is not a `data:`"):
        load(new_loader(hosts[0].host), url)


def test_a_file_is_decoded_once_for_each_salt(monkeypatch):
    decoded, decode = [], ImageFileReader.decode
    monkeypatch.setattr(ImageFileReader, "decode", lambda self: decoded.append(1) or decode(self))
    loader = new_loader()
    ids = [load(loader, FILE, salt=salt)[0][0][0].id for salt in ("", "", "mine")]
    assert len(decoded) == 2 and ids[0] == ids[1] != ids[2]


def test_decoding_draws_on_the_budget_and_only_the_tiles_stay():
    large = png(2000, 2000, bytes(2001 * 2000))
    with pytest.raises(RequestError, match="--request-memory") as refusal:
        load(new_loader(), large, memory=16 << 20)
    assert refusal.value.kind is ErrorKind.TOO_LARGE
    assert load(new_loader(), large)[1] == 8 * 8 * 3


def test_the_count_is_checked_before_any_image_is_read():
    with pytest.raises(RequestError, match=r"3 images, but the limit \(--max-images\) is 2"):
        load(new_loader(max_images=2), b"", b"", b"")
