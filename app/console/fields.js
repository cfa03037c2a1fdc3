// The controls for a schema. Each is { node, read }, where `read` gives JSON as text, a list of files, or nothing for a blank.
// A value is never parsed and written again, so every digit of a number arrives.

import { el } from "./dom.js";
import { choicesOf, follow, isFile, notesOn, typeOf } from "./schema.js";

const MAX_DEPTH = 3; // Anything deeper is typed as JSON. Types may refer to themselves.
const KINDS = { string: "text", number: "number", object: "fields" };

let lastId = 0;

/** What is wrong with the value in `node`. */
export class Mistake extends Error {
  constructor(message, node) {
    super(message);
    this.node = node;
  }
}

/** A labelled control. A field `inUrl` is one line, and can be neither null nor empty. */
export function field(name, given, { required = false, example, inUrl = false, depth = 0 } = {}) {
  const schema = follow(given);
  const id = `field-${++lastId}`;
  const ways = waysToGive(schema, inUrl, depth);
  const way = el("select", { class: "way", "aria-label": `How to give ${name}` }, ...[...ways.keys()].map((each) => new Option(each)));
  const kind = example === null ? "null" : Array.isArray(example) ? "list" : KINDS[typeof example];
  const fitting = [ways.get("choice")?.values.includes(example) && "choice", kind, "JSON"].find((each) => ways.has(each));
  if (example !== undefined && fitting) way.value = fitting;
  const blank = required ? "" : "default" in schema && schema.default !== null ? `Default: ${JSON.stringify(schema.default)}` : "Not sent";
  const type = typeOf(schema).replace(/\{.*\}/s, "object");
  const notes = el("small", { id: `${id}-notes` }, [type, notesOn(schema)].filter(Boolean).join("; "));
  const label = el("span", {}, el("label", { for: id, id: `${id}-name` }, name), required && el("small", { class: "required" }, "required"), notes);
  const [slot, made] = [el("div", {}), new Map()];
  way.onchange = () => {
    const attributes = { id, name, "aria-labelledby": `${id}-name`, "aria-describedby": notes.id, "aria-required": required };
    const options = { name, attributes, blank, inUrl, depth, example: made.size ? undefined : example };
    if (!made.has(way.value)) made.set(way.value, ways.get(way.value).make(options));
    slot.replaceChildren(made.get(way.value).node);
  };
  way.onchange();
  const node = el("div", { class: "field" }, el("div", { class: "head" }, label, ways.size > 1 && way), slot);
  return { name, schema, required, node, read: () => made.get(way.value).read() };
}

/** Each field that has a value, with that value. */
export function filledIn(fields) {
  const pairs = fields.map((each) => [each, each.read()]);
  const [missing] = pairs.find(([each, value]) => each.required && value === undefined) ?? [];
  if (missing) throw new Mistake(`${missing.name} is required.`, missing.node);
  return pairs.filter(([, value]) => value !== undefined);
}

/** The required ones come first. */
export const fieldsOf = ({ properties, required = [] }, example, depth) =>
  Object.entries(properties).sort(([a], [b]) => required.includes(b) - required.includes(a)).map(([name, each]) =>
    field(name, each, { required: required.includes(name), example: new Map(Object.entries(example ?? {})).get(name), depth }));

export const objectOf = (fields) => `{${filledIn(fields).map(([{ name }, json]) => `${JSON.stringify(name)}: ${json}`).join(", ")}}`;

/** By their names. The user chooses one, so nothing that is typed has to be guessed at. */
function waysToGive(schema, inUrl, depth) {
  const [ways, choices] = [new Map(), choicesOf(schema)];
  const add = (name, make, values) => ways.has(name) || ways.set(name, { make, values });
  if (isFile(schema)) add("file", (options) => files(schema, options));
  if (schema.contentMediaType === "application/x-npy") add("JSON", (options) => json(true, options));
  if (ways.size) return ways;
  const valuesOf = (each) => each.enum ?? ("const" in each ? [each.const] : each.type === "boolean" ? [true, false] : []);
  const values = choices.flatMap(valuesOf);
  if (values.length) add("choice", (options) => choice(values, options), values);
  const open = choices.filter((each) => !valuesOf(each).length);
  const ofType = (...types) => open.filter((each) => types.includes(each.type));
  const [lists, objects] = [ofType("array"), ofType("object")];
  // Nobody wants a row for each number of a vector.
  const hasRows = (each) => choicesOf(each.items).some((item) => ["string", "object", "boolean"].includes(item.type) || item.enum);
  if (ofType("string", undefined).length) add("text", (options) => text(ofType("string")[0] ?? {}, options));
  if (ofType("integer", "number").length) add("number", number);
  if (depth < MAX_DEPTH && lists.length === 1 && hasRows(lists[0])) add("list", (options) => rows(lists[0], options));
  if (depth < MAX_DEPTH && objects.length === 1 && objects[0].properties) add("fields", (options) => group(objects[0], options));
  if (inUrl) return ways.size ? ways : add("text", (options) => text({}, options));
  if (ofType("array", "object", undefined).length) add("JSON", (options) => json(lists.length === open.length - ofType("null").length, options));
  if (ofType("string").some((each) => !each.minLength && !each.format)) add("empty text", () => fixed('""'));
  if (ways.has("list") && !lists[0].minItems) add("empty list", () => fixed("[]"));
  if (ofType("null").length) add("null", () => fixed("null"));
  return ways.size ? ways : add("JSON", (options) => json(false, options));
}

const fixed = (value) => ({ node: el("code", { class: "muted" }, value), read: () => value });

function choice(values, { attributes, blank, example }) {
  const areWords = values.every((each) => typeof each === "string" && each.trim());
  const node = el("select", attributes, new Option(blank, ""), ...values.map((each) => new Option(areWords ? each : JSON.stringify(each))));
  node.selectedIndex = values.indexOf(example) + 1;
  return { node, read: () => JSON.stringify(values[node.selectedIndex - 1]) };
}

function text(schema, { attributes, blank, example, inUrl }) {
  const node = el(inUrl || schema.format ? "input" : "textarea", { ...attributes, placeholder: blank, rows: 2, autocapitalize: "off" });
  if (typeof example === "string") node.value = example;
  return { node, read: () => (node.value ? JSON.stringify(node.value) : undefined) };
}

function number({ name, attributes, blank, example }) {
  const node = el("input", { ...attributes, placeholder: blank, type: "number", step: "any" });
  if (typeof example === "number") node.value = example;
  const read = () => {
    if (node.validity.badInput) throw new Mistake(`${name} is not a number.`, node);
    return node.value.replace(/^(-?)0*(?=\d)/, "$1").replace(/^(-?)\./, "$10.") || undefined; // JSON has no 007 and no .5.
  };
  return { node, read };
}

function json(isList, { name, attributes, blank, example }) {
  const node = el("textarea", { ...attributes, placeholder: blank || (isList ? "1, 2, 3" : "JSON"), rows: 2, spellcheck: false });
  node.value = JSON.stringify(example) ?? "";
  const read = () => {
    const typed = node.value.trim();
    return typed ? checked(isList && !typed.startsWith("[") ? `[${typed}]` : typed, name, node) : undefined;
  };
  return { node, read };
}

export function checked(json, name, node) {
  try {
    JSON.parse(json);
  } catch (error) {
    throw new Mistake(`${name} is not JSON: ${error.message}`, node);
  }
  return json;
}

function files(schema, { attributes }) {
  const node = el("input", { ...attributes, type: "file" });
  node.multiple = schema.type === "array";
  return { node, read: () => (node.files.length ? [...node.files] : undefined) };
}

const isBlank = (fields) => fields.every((each) => each.read() === undefined);

function group(schema, { attributes, example, depth }) {
  const fields = fieldsOf(schema, example, depth + 1);
  const node = el("div", { ...attributes, role: "group", class: "fields nested" }, ...fields.map((each) => each.node));
  const mayBeEmpty = attributes["aria-required"] && !schema.required?.length;
  return { node, read: () => (isBlank(fields) && !mayBeEmpty ? undefined : objectOf(fields)) };
}

function rows(schema, { name, attributes, example, inUrl, depth }) {
  const [items, more] = [new Set(), el("button", { type: "button", class: "link", "aria-label": `Add to ${name}` }, "Add an item")];
  const node = el("div", { ...attributes, role: "group", class: "fields nested rows" }, more);
  const add = (example) => {
    const item = field(`An item of ${name}`, schema.items, { required: true, example, inUrl, depth: depth + 1 });
    const remove = el("button", { type: "button", class: "link", "aria-label": `Remove an item of ${name}` }, "Remove");
    remove.onclick = () => {
      items.delete(item);
      item.node.remove();
      more.focus();
    };
    item.node.firstChild.append(remove);
    items.add(item);
    more.before(item.node);
    return item.node;
  };
  more.onclick = () => focusIn(add());
  for (const each of Array.isArray(example) ? example : schema.items.type === "string" ? [undefined] : []) add(each);
  return { node, read: () => (isBlank([...items]) ? undefined : `[${filledIn([...items]).map(([, json]) => json).join(", ")}]`) };
}

export const focusIn = (node) => (node.querySelector("input, textarea, select:not(.way)") ?? node).focus();
