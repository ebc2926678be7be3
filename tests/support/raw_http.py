"""HTTP on bare sockets, for client behaviour that no library would produce."""

import http.client
import json
import socket
import time

# The tiny model's reply to this is over 10 MB.
WORDY_CHAT = {
    "messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 20,
    "n": 8, "max_tokens": 1000, "ignore_eos": True,
}  # fmt: skip


def request(path, body, *headers):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    lines = [f"POST {path} HTTP/1.1", "host: test", f"content-length: {len(data)}", *headers]
    return "\r\n".join([*lines, "", ""]).encode() + data


def connect(server, data=b""):
    """Uses a small receive buffer, so that a slow reader soon blocks the server."""
    connection = socket.socket()
    connection.settimeout(120)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 << 10)
    connection.connect((server.host, server.port))
    connection.sendall(data)
    return connection


def response(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply


def read_slowly(reply, bytes_per_second, seconds):
    """Reads at that rate for that long, and then the rest at once."""
    parts = []
    for _ in range(int(10 * seconds)):
        parts.append(reply.read(bytes_per_second // 10))
        time.sleep(0.1)
    return b"".join(parts) + reply.read()


def events(data):
    lines = [line[6:] for line in data.split(b"\n") if line.startswith(b"data: ")]
    return [line if line == b"[DONE]" else json.loads(line) for line in lines]
