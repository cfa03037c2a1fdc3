// Reading a JSON Schema.

const MAX_DEPTH = 6; // Of a type that is spelt out. Types may refer to themselves.

let api;

/** Name the OpenAPI document that references point into. */
export const useDocument = (given) => (api = given);

export function follow(schema = {}) {
  if (!schema.$ref) return schema;
  const { $ref, ...own } = schema;
  return { ...$ref.split("/").slice(1).reduce((part, key) => part?.[key], api), ...own };
}

export const isFile = (schema) => schema.format === "binary" || schema.items?.format === "binary";

/** A schema as a programmer would write its type. */
export function typeOf(given, depth = 0) {
  const schema = follow(given);
  const choices = schema.anyOf ?? schema.oneOf;
  if (depth > MAX_DEPTH) return "…";
  if (choices) return choices.map((each) => typeOf(each, depth + 1)).join(" | ");
  if (schema.enum) return schema.enum.map((each) => JSON.stringify(each)).join(" | ");
  if ("const" in schema) return JSON.stringify(schema.const);
  if (schema.format === "binary") return "file";
  if (schema.contentEncoding) return `${schema.contentMediaType ?? "file"} in base64`;
  if (schema.prefixItems) return `[${schema.prefixItems.map((each) => typeOf(each, depth + 1)).join(", ")}]`;
  if (schema.type === "array") return `[${typeOf(schema.items, depth + 1)}]`;
  if (!schema.properties) return schema.type ?? "anything";
  const lines = Object.entries(schema.properties).map(([name, each]) => {
    const line = `${name}${schema.required?.includes(name) ? "" : "?"}: ${typeOf(each, depth + 1)}`;
    return [line, notesOn(each)].filter(Boolean).join("  // ").replaceAll("\n", "\n  ");
  });
  return `{\n  ${lines.join("\n  ")}\n}`;
}

export function notesOn(schema) {
  const limits = Object.keys(schema).filter((key) => /^(default|pattern|(min|max|exclusive).*)$/.test(key));
  return [schema.description, ...limits.map((key) => `${key} ${JSON.stringify(schema[key])}`)].filter(Boolean).join("; ");
}

/** The members of a union, or else the schema alone. */
export function choicesOf(given, depth = 0) {
  const schema = follow(given);
  const choices = schema.anyOf ?? schema.oneOf;
  return choices && depth < MAX_DEPTH ? choices.flatMap((each) => choicesOf(each, depth + 1)) : [schema];
}
