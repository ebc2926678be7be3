"""The limits on a request that do not depend on the model. docs/api.md lists them for users."""

from dataclasses import dataclass

from shardline_router.core.errors import invalid

MAX_HEADER_BYTES = 64 << 10
MAX_HEADERS = 512
MAX_PIPELINED_REQUESTS = 16
MAX_REQUEST_OBJECTS = 1 << 17  # JSON's arrays, objects and keys, or protobuf's fields
MIN_TEXT_BYTES = 2 << 20  # the limit on one text to tokenize; a long context raises it
MIN_TOKENIZE_TOKENS = 1 << 18  # the same, for the calls that only tokenize
BYTES_PER_LISTED_TOKEN = 100  # in a reply, on average
MAX_CHAT_CHARACTERS = 8 << 20
MAX_GRAMMAR_CHARACTERS = 256 << 10
MAX_TOOLS = 128
# A call earns CPU time with each grammar mask, and can save some up for its slow masks.
MASK_SECONDS_EARNED, MASK_SECONDS_SAVED = 0.01, 1.0
MAX_STOP_CHARACTERS = 256
MAX_STOP_TOKEN_IDS = 256
MAX_LOGIT_BIASES = 1024
MAX_MESSAGES = 4096
MAX_TEMPERATURE = 1000.0
MAX_ADAPTERS = 4096  # loaded
MAX_DEVICE_ADAPTERS = 256  # on a device at once
MAX_BLEND = 4
MAX_ADAPTER_WEIGHT = 1000


@dataclass(frozen=True)
class Caps:
    """The limits whose defaults differ by API. These are OpenAI's and gRPC's."""

    max_stop_sequences: int = 32
    max_top_n_tokens: int = 20
    max_best_of: int = 2**31 - 1  # so only --max-concurrent-requests bounds these two
    max_client_batch_size: int = 2**31 - 1


TGI_CAPS = Caps(max_stop_sequences=4, max_top_n_tokens=5, max_best_of=2)


def default_request_memory(max_concurrent_requests: int, max_request_bytes: int) -> int:
    """384 MiB, and more if either of those limits was raised."""
    return max(384 << 20, max_concurrent_requests * (3 << 20), 96 * max_request_bytes)


def default_max_connections(max_concurrent_requests: int) -> int:
    return max(1024, 2 * max_concurrent_requests)


def check_reply_bytes(field: str, size: int, limit: int) -> None:
    if size > limit:
        raise invalid(
            field,
            f"makes a reply of {size >> 20} MiB or more, but the limit is {limit >> 20}, a third "
            "of --request-memory; ask for fewer choices, tokens or logprobs",
        )
