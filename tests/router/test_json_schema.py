"""Schemas as libraries and people write them. Random walks through llguidance's matcher give the
replies, and jsonschema and pydantic judge them against the original."""

import copy
import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import random
import re
import shutil
import uuid
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema
import pydantic
import pytest
import regex
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from pydantic import BaseModel, Field

from shardline_router.core.errors import RequestError
from shardline_router.core.request import Tool
from shardline_router.text.grammar_builder import GrammarBuilder
from shardline_router.text.json_schema import normalize
from support import agents
from support.schemas import closed, tagged

INT, TEXT, FLAG, NULL = ({"type": name} for name in ("integer", "string", "boolean", "null"))


class Characters:
    """A vocabulary of ASCII and a few other characters."""

    tokens = (*(bytes([code]) for code in range(128)), *(c.encode() for c in "é日😀"), b"<end>")
    eos_token_id, bos_token_id = len(tokens) - 1, None
    special_token_ids = (eos_token_id,)

    def __call__(self, data):
        return [self.tokens.index(character.encode()) for character in data.decode()]


VOCABULARY = LLTokenizer(TokenizerWrapper(Characters()))
# Closing marks are likely, so that a walk ends. So are the characters that patterns care about.
WEIGHTS = [
    {b'"': 25, b"]": 8, b"}": 8, b",": 8, b".": 5, b"@": 9, b" ": 0.1, b"\n": 0.1, b"\\": 0.1,
     b"e": 0.1, b"E": 0.1}.get(token, 1)
    for token in Characters.tokens
]  # fmt: skip


def matcher_of(schema):
    builder = GrammarBuilder({})
    matcher = LLMatcher(VOCABULARY, builder.finish(builder.json(schema)), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def replies(schema, count):
    start, rng, texts = matcher_of(schema), random.Random(0), []
    for _ in range(20 * count):
        matcher, ids = start.deep_copy(), []
        while len(ids) < 1500 and not matcher.is_stopped():
            allowed = [id for id, ok in enumerate(matcher.compute_logit_bias()) if ok]
            if not allowed:  # The vocabulary lacks the character that must follow.
                break
            ids += rng.choices(allowed, [WEIGHTS[id] for id in allowed])
            matcher.consume_token(ids[-1])
        if matcher.is_accepting() and not matcher.is_error():
            texts.append(
                b"".join(Characters.tokens[id] for id in ids).decode().removesuffix("<end>")
            )
        if len(texts) == count:
            return texts
    raise AssertionError(f"only {len(texts)} walks ended: {matcher.get_error()}")


def accepts(matcher, value):
    matcher, ids = matcher.deep_copy(), Characters()(json.dumps(value, ensure_ascii=False).encode())
    return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


def validator_of(schema):
    """Adds what jsonschema lacks: Unicode properties in patterns, and OpenAPI's `nullable`."""

    def pattern(validator, pattern, value, schema):
        flags = 0 if r"\p" in pattern else regex.ASCII
        if isinstance(value, str) and not regex.search(pattern, value, flags):
            yield jsonschema.ValidationError(f"{value!r} does not match {pattern}")

    def nullable(node):
        if isinstance(node, list):
            return list(map(nullable, node))
        if not isinstance(node, dict):
            return node
        node = {key: nullable(value) for key, value in node.items()}
        return {"anyOf": [node, NULL]} if node.pop("nullable", None) is True else node

    text = json.dumps(schema)
    draft = jsonschema.Draft202012Validator
    if re.search(r'"exclusiveM..imum": true', text):
        draft = jsonschema.Draft4Validator
    elif '"items": [' in text:
        draft = jsonschema.Draft201909Validator
    elif '"dependencies"' in text:
        draft = jsonschema.Draft7Validator
    schema = nullable(schema) if '"nullable": true' in text else dict(schema)
    schema.pop("$schema", None)
    checker = jsonschema.FormatChecker(["date", "uuid", "ipv4", "ipv6", "email"])
    return jsonschema.validators.extend(draft, {"pattern": pattern})(schema, format_checker=checker)


def check(schema, count=12, meant=None):
    before, normal = copy.deepcopy(schema), normalize(schema)
    validator = validator_of(meant or schema)
    assert schema == before and normalize(normal) == normal
    texts = replies(schema, count)
    for text in texts:
        validator.validate(json.loads(text))
    return texts


class Colour(enum.Enum):
    RED, GREEN, BLUE = "red", "green", "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    colour: Literal["black"] = "black"


class WhiteCat(BaseModel):
    kind: Literal["cat"] = "cat"
    colour: Literal["white", "cream"] = "white"


class Dog(BaseModel):
    barks: bool = True
    kind: Literal["dog"] = "dog"


class Leaf(BaseModel):
    op: Literal["leaf"] = "leaf"


class Negation(BaseModel):
    op: Literal["not"] = "not"
    of: Annotated["Leaf | Negation", Field(discriminator="op", description="what is negated")]


class Tree(BaseModel, extra="forbid"):
    colour: Colour = Field(Colour.RED, description="a note beside a reference")
    children: list["Tree"] = Field(max_length=2)
    parent: "Tree | None" = None


class Pair(NamedTuple):
    a: int
    b: bool = False


Cats = Annotated[Cat | WhiteCat, Field(discriminator="colour")]
PYDANTIC_TYPES = {
    "tagged": Annotated[Cat | Dog, Field(discriminator="kind")],
    "nested tags": list[Annotated[Cats | Dog, Field(discriminator="kind")] | None],
    "recursive tags": Negation,
    "recursive": Tree,
    "sets": tuple[set[Colour], frozenset[bool], set[Literal[1, 2]]],
    "tuples": tuple[Pair, tuple[int, ...], tuple[()]],
    "enum keys": dict[Colour, int],
    "literal keys": dict[Literal["a", "b"], bool],
    "uuid keys": dict[uuid.UUID, None],
    "date keys": dict[datetime.date, None],
    "short keys": dict[Annotated[str, Field(min_length=2, max_length=3)], bool],
    "pattern keys": dict[Annotated[str, Field(pattern="^x_", max_length=4)], bool],
    "counted keys": Annotated[dict[Colour, bool], Field(min_length=2, max_length=2)],
    "some keys": Annotated[dict[Colour, bool], Field(min_length=1)],
    "times": tuple[datetime.date, datetime.datetime, datetime.time],
    "notes": tuple[pathlib.Path, pydantic.SecretStr, bytes, Any],
    "addresses": tuple[ipaddress.IPv4Address, ipaddress.IPv6Address, uuid.UUID],
    "numbers": tuple[
        Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
        Annotated[float, Field(gt=0, le=1)],
        Annotated[int, Field(multiple_of=7, lt=0)],
    ],
}


@pytest.mark.parametrize("name", PYDANTIC_TYPES)
def test_pydantic_accepts_the_replies_to_its_schemas(name):
    adapter = pydantic.TypeAdapter(PYDANTIC_TYPES[name])
    model = pydantic.create_model("Arguments", value=(PYDANTIC_TYPES[name], ...))
    for text in check(adapter.json_schema()):
        adapter.validate_json(text)
    for text in check(Tool("f", parameters=model.model_json_schema()).schema, 4):
        model.model_validate_json(text)


@pytest.mark.parametrize(
    ("limits", "rest", "example"),
    [
        ({}, r"\d*\.?\d*$", "-120.125"),
        ({"decimal_places": 2}, r"\d*\.?\d{0,2}0*$", "12345.67"),
        ({"max_digits": 3}, r"(?:\d{0,3}|(?=[\d.]{1,4}0*$)\d*\.\d*0*$)", "1.25"),
        (
            {"max_digits": 5, "decimal_places": 2},
            r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)",
            "123.45",
        ),
    ],
)
def test_the_decimal_patterns_of_pydantic_2_12(limits, rest, example):
    schema = TEXT | {"pattern": r"^(?!^[-+.]*$)[+-]?0*" + rest}
    adapter = pydantic.TypeAdapter(Annotated[decimal.Decimal, Field(**limits)])
    for text in check(schema, 30):
        adapter.validate_json(text)
    assert accepts(matcher_of(schema), example)


def test_what_zod_writes():
    script = agents.ROOT / "tests/clients/zod_schemas.cjs"
    if not (agents.NODE_MODULES / "zod").exists():
        pytest.skip("the real clients are not installed; run `make clients`")
    printed = agents.run_client(
        shutil.which("node") or "node", script, NODE_PATH=str(agents.NODE_MODULES)
    )
    written = json.loads(printed)
    distinct = {json.dumps(x | {"$schema": None}): name for name, x in written.items()}
    assert len(distinct) > 100
    for name in distinct.values():
        print(name)  # A failure shows which schema it was.
        meant = None
        if re.fullmatch("zod3 open.* bothWithUnion", name):  # Nothing fits these as written.
            text = json.dumps(written[name])
            meant = json.loads(text.replace(', "additionalProperties": false', ""))
        check(written[name], 3, meant)


def string(pattern):
    return TEXT | {"pattern": pattern}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


AB = closed([], a=FLAG, b=FLAG, c=FLAG)
A, B = {"a": True}, {"b": True}
ZOD_4_1_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
    r"[A-Za-z]{2,}$"
)
# Each has a schema, values that the rewrite must still allow, and values that it must not.
CASES = {
    "never": ({"anyOf": [{"not": {}}, TEXT]}, ["a"], [1, None]),
    "never by reference": (closed([], a=ref("n")) | {"$defs": {"n": {"not": {}}}}, [{}], [A]),
    "never by merging": (
        closed([], a=ref("n")) | {"$defs": {"n": {"allOf": [INT, TEXT]}}},
        [{}],
        [A],
    ),
    "not a type": ({"type": ["string", "null"], "not": NULL}, ["a"], [None]),
    "not these": (TEXT | {"not": {"enum": ["ab", "a.", ""]}}, ["a", "abc", "ax"], ["ab", "a.", ""]),
    "not zero": (INT | {"not": {"const": 0}}, [-1, 1], [0]),
    "not both": (AB | {"not": {"required": ["a", "b"]}}, [A, B, {}], [A | B]),
    "one of two": (AB | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [A, B], [A | B, {}]),
    "open branches": (
        {"oneOf": [{"type": "object", "properties": {x: FLAG}, "required": [x]} for x in "ab"]},
        [A, B],
        [A | B],
    ),
    "ranges": ({"oneOf": [INT | {"maximum": 9}, INT | {"minimum": 5}]}, [4, 10], [5, 9]),
    "titled values": ({"oneOf": [{"const": n, "title": "x"} for n in range(300)]}, [299], [300]),
    "many tags": ({"oneOf": [tagged(f"t{n}") for n in range(300)]}, [{"kind": "t7"}], [{}]),
    "tags or null": ({"oneOf": [tagged("a"), tagged("b"), NULL]}, [None, {"kind": "b"}], [{}]),
    "condition": (
        closed(["k"], k={"enum": ["x", "y"]}, a=FLAG, b=FLAG)
        | {"if": {"properties": {"k": {"const": "x"}}}, "then": {"required": ["a"]}}
        | {"else": {"required": ["b"]}},
        [{"k": "x"} | A, {"k": "y"} | B],
        [{"k": "x"} | B, {"k": "y"} | A],
    ),
    "dependent": (AB | {"dependentRequired": {"a": ["b"]}}, [A | B, B], [A]),
    "old dependent": (AB | {"dependencies": {"a": {"required": ["b"]}}}, [A | B, B], [A]),
    "contains": ({"type": "array", "items": INT, "contains": {"const": 3}}, [[3, 1]], [[], [1]]),
    "unique": (
        {"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True, "minItems": 1},
        [[3, 1, 2], [2]],
        [[1, 1], []],
    ),
    "old tuple": (
        {"type": "array", "items": [INT], "additionalItems": FLAG},
        [[1, True]],
        [[1, 1]],
    ),
    "bare tuple": ({"type": "array", "prefixItems": [INT, FLAG]}, [[1, True]], [[1], [1, True, 1]]),
    "unevaluated": (
        {"allOf": [{"properties": {x: FLAG}} for x in "ab"], "unevaluatedProperties": False},
        [A | B],
        [{"c": 1}],
    ),
    "at least one": (AB | {"minProperties": 1}, [A, B], [{}]),
    "at most two": (AB | {"maxProperties": 2}, [A | B, {}], [A | B | {"c": True}]),
    "pointer": (
        closed(["b"], a=INT, b={"$ref": "#/properties/a", "minimum": 3}),
        [{"b": 3}],
        [{"b": 2}],
    ),
    "root": (closed([], a={"$ref": "#"}), [{"a": {"a": {}}}], [A]),
    "recursive with siblings": (
        ref("n") | {"$defs": {"n": closed([], a=ref("n") | {"required": ["b"]}, b=FLAG)}},
        [{"a": {"a": B} | B}],
        [{"a": {}}],
    ),
    "two recursive": (
        {
            "allOf": [ref("m"), ref("n")],
            "$defs": {x: {"type": "object", "properties": {"a": ref(x)}} for x in "mn"},
        },
        [{"a": {"a": {}}}],
        [A],
    ),
    "ids and anchors": (
        closed(["a", "b"], a={"$ref": "#flag"}, b={"$ref": "https://example.com/s#/$defs/f"})
        | {"$id": "https://example.com/s", "$defs": {"f": FLAG | {"$anchor": "flag"}}},
        [A | B],
        [{"a": 1} | B],
    ),
    "same last name": (
        closed(["a", "b"], a=ref("x"), b={"$ref": "#/definitions/x"})
        | {"$defs": {"x": INT}, "definitions": {"x": FLAG}},
        [{"a": 1} | B],
        [A | B],
    ),
    "draft 4": (INT | {"minimum": 0, "exclusiveMinimum": True, "maximum": 2}, [1, 2], [0]),
    "nullable": ({"type": "string", "enum": ["a"], "nullable": True}, ["a", None], ["b"]),
    "tiny bound": ({"type": "number", "minimum": 5e-324}, [0.001], [0]),
    "huge counts": (
        {"type": "array", "maxItems": 2**31 - 1, "items": TEXT | {"maxLength": 2**53}},
        [["a"]],
        [[1]],
    ),
    "notes": (INT | {"format": "int32", "x-order": 1, "deprecated": True}, [1], ["a"]),
    "content": (TEXT | {"contentEncoding": "base64", "contentSchema": INT}, ["YQ=="], [1]),
    "leap days": (
        TEXT | {"format": "date"},
        ["2024-02-29", "2000-02-29"],
        ["1900-02-29", "0000-01-01"],
    ),
    "email": (string(ZOD_4_1_EMAIL), ["a.b@c.de"], [".a@c.de", "a..b@c.de"]),
    "not blank": (string(r"^(?!\s*$).+"), [" a"], ["", "  "]),
    "reserved": (string(r"^(?!no$|x-)[a-z-]{1,3}$"), ["n", "not", "x"], ["no", "x-a"]),
    "label": (string(r"^(?!-)[a-z-]{1,4}(?<!-)$"), ["a-b"], ["-a", "a-"]),
    "bracket": (string("^[^]]+$"), ["a["], ["a]"]),
    "escapes": (string(r"\A\<[[\b&&]\u00e9\d{,2}}\Z"), ["<[é1}"], ["<aé}"]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_keyword_keeps_its_meaning(name):
    schema, allowed, forbidden = CASES[name]
    check(schema)
    matcher = matcher_of(schema)
    assert [value for value in allowed + forbidden if accepts(matcher, value)] == allowed


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        ({"allOf": [closed(["a"], a=FLAG), closed(["b"], b=FLAG)]}, A | B, A),
        ({"type": "array", "items": INT, "uniqueItems": True}, [2, 1], ["a"]),
        ({"oneOf": [INT, {"type": "number"}]}, 1, "a"),
        ({"type": "object", "properties": [], "required": None}, {}, 1),
        (closed([], a=FLAG | {"required": True}), A, B),
        (string(r"^\uD83D\uDE00[^]\cJ$"), "😀a\n", "😀a"),
    ],
)
def test_what_a_validator_would_read_otherwise(schema, allowed, forbidden):
    matcher = matcher_of(schema)
    assert accepts(matcher, allowed) and not accepts(matcher, forbidden)


def test_names_and_values_that_look_like_keywords_are_left_alone():
    value = {"$ref": "#/nowhere", "oneOf": 1, "format": "path", "not": {}}
    properties = {name: {"const": value} for name in value} | {"nullable": {"enum": [value]}}
    schema = closed(list(properties), **properties)
    assert normalize(schema | {"default": value, "examples": [value]}) == schema
    assert accepts(matcher_of(schema), dict.fromkeys(properties, value))


def test_an_object_with_a_union_becomes_a_union_of_plain_objects():
    options = normalize(CASES["one of two"][0])["anyOf"]
    assert [option["required"] for option in options] == [["a"], ["b"]]
    assert all(option.keys() == AB.keys() for option in options)


def test_a_property_compiles_alone_with_the_definitions():
    schema = normalize(closed([], a=closed(["x"], x=INT), b={"$ref": "#/properties/a"}))
    alone = matcher_of(schema["properties"]["b"] | {"$defs": schema["$defs"]})
    assert accepts(alone, {"x": 1}) and not accepts(alone, {})
    assert list(normalize(Tree.model_json_schema())["properties"]) == list(Tree.model_fields)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "strin"}, "`type` must be"),
        ({"minLength": -1}, "`minLength` must be a count"),
        ({"required": "a"}, "`required` must be"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"contains": {}, "maxContains": 1}, "`maxContains`"),
        ({"not": {"pattern": "a"}}, "`pattern` is not supported within `not`"),
        (string(r"(a)\1"), "back-references"),
        (string("a(?=b)"), "look-ahead"),
        (string("(a"), "unclosed"),
        (7, "must be an object"),
    ],
)
def test_a_refusal_names_the_place(schema, words):
    with pytest.raises(RequestError, match=f"at #/properties/a~1b/anyOf/1: .*{words}"):
        normalize({"properties": {"a/b": {"anyOf": [NULL, schema]}}})


def doubling(wrap):
    steps = {f"d{n}": wrap(ref(f"d{n + 1}")) for n in range(60)}
    return {"$defs": steps | {"d60": INT}}


@pytest.mark.parametrize(
    "schema",
    [
        doubling(lambda next: {"allOf": [next, next]}) | ref("d0"),
        doubling(lambda next: {"anyOf": [next, next]}) | {"not": ref("d0")},
        {"allOf": [{"anyOf": [{"properties": {f"{x}{n}": INT}} for x in "ab"]} for n in range(40)]},
        {"contains": {}, "minContains": 10**12},
        {
            "$defs": {"a": {"const": "x" * 10**5}},
            "anyOf": [ref("a") | {"minLength": n} for n in range(999)],
        },
    ],
)
def test_a_schema_that_multiplies_out_is_refused(schema):
    with pytest.raises(RequestError, match="too long a grammar"):
        normalize(schema)


def test_a_long_chain_of_definitions_takes_no_stack():
    chain = {f"d{n}": closed([], next=ref(f"d{n + 1}")) for n in range(2000)} | {"d2000": INT}
    assert len(normalize(ref("d0") | {"$defs": chain})["$defs"]) == 2000


def test_a_damaged_schema_is_rewritten_or_refused():
    rng, refused = random.Random(0), 0
    junk = [
        None,
        True,
        False,
        -1,
        0.5,
        10**400,
        "",
        "[",
        "#",
        [],
        [[]],
        {},
        [{}],
        {"a": 1},
        ref("n"),
    ]
    for _ in range(2000):
        schema = json.loads(json.dumps(rng.choice([x for x, *_ in CASES.values() if len(x) > 1])))
        node = schema
        while (inner := [x for x in node.values() if isinstance(x, dict)]) and rng.random() < 0.6:
            node = rng.choice(inner)
        donor = rng.choice(list(CASES.values()))[0]
        key = rng.choice([*donor, *node, "propertyNames"])
        node[key] = (
            rng.choice(junk) if rng.random() < 0.5 or len(donor) < 2 else donor.get(key, donor)
        )
        try:
            json.dumps(normalize(schema))
        except RequestError:
            refused += 1
    assert 100 < refused < 1900


def combination(rng, depth):
    """A random schema of the keywords whose rewrite must never allow more than they do."""
    leaves = [INT, TEXT, FLAG, {"const": 1}, {"enum": ["a", 2, None]}, {"minimum": 2}, True, False]
    leaves += [{"maxLength": 1}, {"required": ["a"]}, {"required": ["b"]}, {"type": "object"}]
    if not depth:
        return rng.choice(leaves)
    x, y, z = (combination(rng, rng.randrange(depth)) for _ in range(3))
    return rng.choice(
        [
            {"allOf": [x, y]},
            {"anyOf": [x, y]},
            {"not": x},
            {"if": x, "then": y, "else": z},
            {"properties": {"a": x, "b": y}},
            {"properties": {"a": x}, "anyOf": [y, z]},
        ]
    )


def test_combined_keywords_allow_nothing_that_the_original_forbids():
    rng, allowed = random.Random(0), 0
    scalars = [None, True, 1, 2, 2.5, "a", "abc", []]
    values = [*scalars, {}, *({name: x} for name in "ab" for x in scalars), {"a": 1, "b": "a"}]
    for _ in range(300):
        schema = {"allOf": [combination(rng, 3)]}
        try:
            normal = normalize(schema)
        except RequestError:
            continue
        assert normalize(normal) == normal, schema
        # Python's regexes spell a code point differently.
        text = re.sub(r"\\\\x\{(..)\}", r"\\\\x\1", json.dumps(normal))
        before, after = map(jsonschema.Draft202012Validator, (schema, json.loads(text)))
        for value in filter(after.is_valid, values):
            assert before.is_valid(value), (schema, value)
            allowed += 1
    assert allowed > 2000
