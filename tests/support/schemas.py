"""JSON schemas of many kinds. All are bounded, so that even a random model finishes."""

import random

WORD = {"type": "string", "maxLength": 8}
LEAVES = [
    WORD,
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer", "minimum": -40, "maximum": 1200},
    {"type": "integer", "minimum": 0, "maximum": 99, "multipleOf": 3},
    {"type": "number", "minimum": 0.5, "exclusiveMaximum": 7},
    {"enum": ["red", "日本", 'a "quote"', 3, None]},
    {"const": {"fixed": [1, "🙂"]}},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "ipv4"},
    {"type": ["string", "null"], "minLength": 2, "maxLength": 4},
    {"$ref": "#/$defs/point"},
]


def closed(required, **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def varied(seed):
    rng = random.Random(seed)

    def build(depth):
        kind = rng.choice(["object", "array", "tuple", "any"]) if depth else "leaf"
        below = [build(rng.randrange(depth)) for _ in range(3)] if depth else []
        if kind == "object":
            names = ["name", "größe", "a b"]
            return closed(rng.sample(names, 2), **dict(zip(names, below, strict=True)))
        if kind == "array":
            return {"type": "array", "items": below[0], "minItems": 1, "maxItems": 3}
        if kind == "tuple":
            return {"type": "array", "prefixItems": below, "items": False, "minItems": 2}
        return {"anyOf": below} if below else rng.choice(LEAVES)

    return build(2) | {"$defs": {"point": closed(["x", "y"], x=LEAVES[3], y=LEAVES[1])}}


def tagged(tag, **properties):
    return {"type": "object", "properties": {"kind": {"const": tag, "default": tag}, **properties}}


# Libraries write these, and llguidance alone refuses them. Each comes with a check for a reply.
REWRITTEN = {
    "optional": ({"anyOf": [{"not": {}}, WORD]}, lambda value: isinstance(value, str)),
    **{
        format: (WORD | {"format": format}, lambda value: isinstance(value, str))
        for format in ("path", "uuid4", "binary", "password")
    },
    "tagged": (
        {
            "oneOf": [
                tagged("cat", lives=LEAVES[3]) | {"additionalProperties": False},
                tagged("dog", barks=LEAVES[1]) | {"additionalProperties": False},
            ],
            "discriminator": {"propertyName": "kind"},
        },
        lambda value: value["kind"] in ("cat", "dog"),
    ),
}
