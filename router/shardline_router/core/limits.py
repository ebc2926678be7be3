"""The limits on a request that do not depend on the model. docs/api.md lists them for users."""

from dataclasses import dataclass
from typing import NamedTuple

from shardline_router.core.errors import invalid

MAX_HEADER_BYTES = 64 << 10
MAX_HEADERS = 512
MAX_PIPELINED_REQUESTS = 16  # on one HTTP connection
MAX_REQUEST_OBJECTS = 1 << 17  # JSON's arrays, objects and keys, or protobuf's fields
# These two upper limits grow with the model's context, so the constants are their minimums.
MIN_TEXT_BYTES = 2 << 20  # bytes in one text to tokenize
MIN_TOKENIZE_TOKENS = 1 << 18  # tokens in a call that only tokenizes
# The average size of one entry in a response's lists of tokens and top logprobs.
BYTES_PER_LISTED_TOKEN = 100
MAX_CHAT_CHARACTERS = 8 << 20  # in the chat template's output
MAX_GRAMMAR_CHARACTERS = 256 << 10
MAX_TOOLS = 128
# Grammar masks spend CPU time from a call's credit. Each mask adds to it, up to the maximum.
CREDIT_SECONDS_PER_MASK, MAX_MASK_CREDIT_SECONDS = 0.01, 1.0
MAX_STOP_CHARACTERS = 256  # in each stop string
MAX_STOP_TOKEN_IDS = 256
MAX_LOGIT_BIASES = 1024
MAX_BAD_WORDS, MAX_BAD_WORD_CHARACTERS = 1024, 128
MAX_ALLOWED_TOKEN_IDS = 1 << 19
MAX_CACHE_SALT_CHARACTERS = 1024
MAX_COUNT = 2**31 - 1  # for counts of tokens, which shards take as 32-bit integers
MAX_MESSAGES = 4096
MAX_TEMPERATURE = 1000.0
MAX_ADAPTERS = 4096  # loaded in the server
MAX_DEVICE_ADAPTERS = 256  # on a device at once
MAX_REQUEST_ADAPTERS = 4  # adapters in one request
MAX_ADAPTER_WEIGHT = 1000  # in absolute value
MAX_IMAGE_BYTES = 32 << 20  # in one file. --payload-limit also bounds those that come inline.
MAX_ASPECT_RATIO = 200
IMAGE_FETCH_SECONDS, MAX_IMAGE_REDIRECTS = 10, 3
MAX_KEYS, MAX_KEYS_FILE_BYTES = 1024, 256 << 10  # in --api-keys-file


class Range(NamedTuple):
    low: float
    high: float
    includes_low: bool = True

    def holds(self, value: float) -> bool:
        """False for NaN."""
        return (value >= self.low if self.includes_low else value > self.low) and value <= self.high

    def __str__(self) -> str:
        return f"{'at least' if self.includes_low else 'above'} {self.low} and at most {self.high}"


# By `Request`'s field names. A checkpoint may give a default for each of these.
SAMPLING_RANGES = {
    "temperature": Range(0, MAX_TEMPERATURE),
    "top_k": Range(0, MAX_COUNT),
    "top_p": Range(0, 1, includes_low=False),
    "min_p": Range(0, 1),
    "typical_p": Range(0, 1, includes_low=False),
    "repetition_penalty": Range(0, 100, includes_low=False),
    "presence_penalty": Range(-2, 2),
    "frequency_penalty": Range(-2, 2),
}


@dataclass(frozen=True)
class Caps:
    """The limits whose defaults differ by API. The defaults here are for OpenAI and gRPC."""

    max_stop_sequences: int = 32
    max_top_n_tokens: int = 20
    # By default only --max-concurrent-requests limits these two.
    max_best_of: int = 2**31 - 1
    max_client_batch_size: int = 2**31 - 1


TGI_CAPS = Caps(max_stop_sequences=4, max_top_n_tokens=5, max_best_of=2)


def default_request_memory(max_concurrent_requests: int, max_request_bytes: int) -> int:
    """Returns bytes: 384 MiB, or more if either argument is above its default."""
    return max(384 << 20, max_concurrent_requests * (3 << 20), 96 * max_request_bytes)


def default_max_connections(max_concurrent_requests: int) -> int:
    return max(1024, 2 * max_concurrent_requests)


def check_reply_bytes(field: str, size: int, limit: int) -> None:
    """Refuses a call whose reply is known in advance to need more than `limit` bytes."""
    if size > limit:
        raise invalid(
            field,
            f"makes a reply of {size >> 20} MiB or more, but the limit is {limit >> 20}, a third "
            "of --request-memory; ask for fewer choices, tokens or logprobs",
        )
