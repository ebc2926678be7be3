// Prints the JSON schemas that zod 4 and zod-to-json-schema write for ordinary types, by name.
const { z: z4 } = require("zod");
const { z: z3 } = require("zod/v3");
const { zodToJsonSchema } = require("zod-to-json-schema");

function common(z) {
  const point = z.object({ x: z.number().int(), y: z.number().optional() });
  const tree = z.lazy(() => z.object({ name: z.string(), children: z.array(tree).max(2) }));
  const tagged = (tag, rest) => z.object({ kind: z.literal(tag).default(tag), ...rest });
  const sum = z.lazy(() =>
    z.discriminatedUnion("kind", [tagged("leaf", {}), tagged("not", { of: sum })]),
  );
  const text = z.string();
  return {
    scalars: z.object({ a: z.boolean(), b: z.null(), c: z.any(), d: z.literal(3) }),
    optional: z.object({ a: text.optional(), b: point.nullable(), c: z.enum(["x"]).nullish() }),
    optionalItems: z.array(text.optional()),
    never: z.object({ a: z.never().optional() }),
    numbers: z.tuple([z.number().gt(0).lt(1), z.number().int().safe(), z.number().multipleOf(5)]),
    tupleWithRest: z.tuple([text, point]).rest(z.boolean()),
    record: z.record(text, point),
    enumKeys: z.record(z.enum(["a", "b"]), z.boolean()),
    patternKeys: z.record(text.regex(/^[a-z][a-z0-9_]*$/).min(2).max(5), z.boolean()),
    uuidKeys: z.record(text.uuid(), z.null()),
    reused: z.object({ from: point, to: point.describe("the end"), via: z.array(point) }),
    tree,
    tagged: z.discriminatedUnion("kind", [tagged("a", { n: point }), tagged("b", {})]),
    sum,
    union: z.union([text, point, z.array(point)]),
    both: z.intersection(point, z.object({ z: z.boolean() })),
    bothWithUnion: z.intersection(point, z.union([z.object({ a: text }), z.object({ b: text })])),
    loose: z.object({ a: text }).catchall(z.boolean()),
    formats: z.tuple([text.email(), text.uuid(), text.url(), text.ulid(), text.cuid2()]),
    times: z.tuple([text.date(), text.time(), text.datetime(), text.duration()]),
    encoded: z.tuple([text.base64(), text.base64url(), text.nanoid(), text.jwt()]),
    emoji: text.emoji(),
    affixes: text.startsWith("a.").endsWith(".").includes("@"),
    password: text.min(8).max(12).regex(/^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)[!-~]+$/),
  };
}

const only4 = {
  xor: z4.xor([z4.object({ a: z4.string() }), z4.object({ b: z4.string() })]),
  network: z4.tuple([z4.hostname(), z4.ipv4(), z4.ipv6(), z4.cidrv4(), z4.mac(), z4.e164()]),
  sized: z4.tuple([z4.int32(), z4.uint32(), z4.float32(), z4.float64()]),
  minutes: z4.iso.datetime({ precision: -1 }),
  local: z4.iso.datetime({ local: true, offset: true }),
  partial: z4.partialRecord(z4.enum(["a", "b"]), z4.int()),
  template: z4.templateLiteral([z4.int(), z4.enum(["px", "em"])]),
  json: z4.json(),
  file: z4.file(),
  named: z4.array(z4.object({ a: z4.int() }).meta({ id: "a name/with~marks" })),
};
const only3 = {
  set: z3.set(z3.enum(["a", "b", "c"])),
  map: z3.map(z3.string(), z3.boolean()),
  big: z3.tuple([z3.bigint(), z3.date(), z3.string().ip()]),
};

const schemas = {};
for (const [name, type] of Object.entries({ ...common(z4), ...only4 })) {
  for (const options of [
    { target: "draft-2020-12" },
    { target: "draft-7", io: "input", reused: "ref" },
    { target: "draft-4" },
    { target: "openapi-3.0", io: "input" },
  ]) {
    schemas[`zod4 ${options.target} ${name}`] = z4.toJSONSchema(type, options);
  }
}
console.warn = () => {};
for (const [name, type] of Object.entries({ ...common(z3), ...only3 })) {
  for (const target of ["jsonSchema7", "jsonSchema2019-09", "openApi3", "openAi"]) {
    schemas[`zod3 ${target} ${name}`] = zodToJsonSchema(type, { target });
  }
}
console.log(JSON.stringify(schemas));
