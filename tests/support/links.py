"""A link between a router and a shard that a test can cut, with no need for privileges."""

import contextlib
import select
import socket
import threading

from support.server import free_port


class Link:
    """A TCP relay to a shard. While `is_up` is clear, it passes neither data nor a close."""

    def __init__(self, shard):
        self.is_up = threading.Event()
        self.is_up.set()
        self._target = "127.0.0.1", int(shard.address.rpartition(":")[2])
        self._listener = socket.create_server(("127.0.0.1", free_port()))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.is_up.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=[near], daemon=True).start()

    def _relay(self, near):
        self.is_up.wait()
        with contextlib.suppress(OSError), near, socket.create_connection(self._target) as far:
            for end in near, far:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                for end in select.select([near, far], [], [])[0]:
                    self.is_up.wait()
                    if not (data := end.recv(1 << 16)):
                        return
                    (far if end is near else near).sendall(data)
