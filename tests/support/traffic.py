"""Seeded requests whose replies can be compared bit for bit."""

import random
from concurrent.futures import ThreadPoolExecutor


def requests(count, prompt_tokens=(20, 90), max_tokens=40, seed=0):
    rng = random.Random(seed)
    return [
        {
            "input": [rng.randrange(2, 400) for _ in range(rng.randint(*prompt_tokens))],
            "max_tokens": max_tokens,
            "seed": 1000 + i,
            "temperature": 0.9,
            "top_p": 0.95,
            "frequency_penalty": 0.2 * (i % 2),
            "top_logprobs": i % 3,
            "prompt_logprobs": i % 4 == 3,
            "ignore_eos": True,
        }
        for i in range(count)
    ]


def trace(messages):
    """Returns everything in a stream that must not depend on load."""
    return [(message.text, message.token, list(message.prompt_tokens)) for message in messages]


def one_by_one(client, requests):
    return [trace(client.stream(**request)) for request in requests]


class Streams:
    """Runs requests concurrently, in the background. `finish` returns their traces."""

    def __init__(self, client, requests):
        self._received = [[] for _ in requests]
        threads = ThreadPoolExecutor(len(requests))
        self._futures = [
            threads.submit(into.extend, client.stream(**request, timeout=1500))
            for into, request in zip(self._received, requests, strict=True)
        ]
        threads.shutdown(wait=False)

    @property
    def tokens(self):
        return sum(map(len, self._received))

    @property
    def open(self):
        return sum(not future.done() for future in self._futures)

    def finish(self):
        for future in self._futures:
            future.result()
        return [trace(messages) for messages in self._received]
