// Builds a form's fields from a schema, for the console and for /docs.

import { el } from "./dom.js";

const MAX_DEPTH = 6; // Of a type that is spelt out. Types may refer to themselves.
export const FORM = "multipart/form-data";

let api;

/** Name the OpenAPI document that references point into. */
export const useDocument = (given) => (api = given);

export function follow(schema = {}) {
  if (!schema.$ref) return schema;
  const { $ref, ...own } = schema;
  return { ...$ref.split("/").slice(1).reduce((part, key) => part?.[key], api), ...own };
}

const isFile = (schema) => schema.format === "binary" || schema.items?.format === "binary";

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

function notesOn(schema) {
  const limits = Object.keys(schema).filter((key) => /^(default|pattern|(min|max|exclusive).*)$/.test(key));
  return [schema.description, ...limits.map((key) => `${key} ${JSON.stringify(schema[key])}`)].filter(Boolean).join("; ");
}

/** A labelled input. `place` says where its value goes in the request. */
export function field(name, given, place, required, example) {
  const schema = follow(given);
  const input = el("input", { name, "data-place": place, type: isFile(schema) ? "file" : "text" });
  Object.assign(input, { required: Boolean(required), multiple: schema.type === "array" });
  if (!isFile(schema) && example !== undefined) input.value = typeof example === "string" ? example : JSON.stringify(example);
  const notes = [typeOf(schema), place !== "form" && `in the ${place}`, notesOn(schema)].filter(Boolean).join("; ");
  return el("label", {}, el("span", {}, el("b", {}, name), " ", el("small", {}, notes)), input);
}

export function bodyFields(type, content) {
  const schema = follow(content[type].schema);
  const example = content["application/json"]?.example;
  if (type === FORM && schema.properties) {
    return Object.entries(schema.properties).map(([name, each]) =>
      field(name, each, "form", schema.required?.includes(name), example?.[name]));
  }
  if (type === FORM) return [field("data", { format: "binary" }, "form")];
  if (isFile(schema)) return [field("file", schema, "body")];
  const text = el("textarea", { "data-place": "body", rows: 7, spellcheck: "false", "aria-label": "Body" });
  if (type === "application/json") text.value = JSON.stringify(example ?? {}, null, 2);
  return [text, schema.properties && el("pre", {}, typeOf(schema))];
}
