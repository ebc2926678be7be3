"""Rewrites a JSON schema into the part of the standard that llguidance enforces.

Where it cannot keep the meaning, it allows fewer values, so that a reply still fits the original.
docs/structured-output.md lists the exceptions.
"""

from collections.abc import Mapping
from typing import Any

from shardline_router.text.schema.merge import Merger
from shardline_router.text.schema.rewrite import Rewriter
from shardline_router.text.schema.source import Source
from shardline_router.text.schema.work import Work, refusal


def normalize(schema: Mapping[str, Any], work: Work | None = None) -> dict[str, Any]:
    """Returns a schema that llguidance compiles, or raises `RequestError` with the place at fault.

    The result has no notes, such as descriptions, and normalizing it again changes nothing. Each
    `$ref` stands alone and points into the top-level `$defs`, so a sub-schema can be compiled by
    itself with those. The root is never a `$ref`. A sub-schema may be `True` or `False`.

    Calls that share `work` share one limit on it.
    """
    work = work or Work()
    try:
        result, settled = dict(schema), False
        while not settled:
            rewriter = Rewriter(Source(result, work))
            merger = Merger(rewriter.definitions, work)
            result = merger.run(rewriter.run())
            settled = merger.settled
    except RecursionError:
        raise refusal("#", "its `$ref`s, unions and conditions nest too deeply") from None
    # These are llguidance's own options, such as the white space to allow.
    return result | ({"x-guidance": schema["x-guidance"]} if "x-guidance" in schema else {})
