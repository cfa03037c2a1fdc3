// The form that sends one request and shows its reply, for the console and for /docs.

import { el } from "./dom.js";
import { checked, field, fieldsOf, filledIn, focusIn, Mistake, objectOf } from "./fields.js";
import { askForKeys, call, KeyRefused } from "./keys.js";
import { Reply } from "./reply.js";
import { choicesOf, follow, typeOf } from "./schema.js";

const [JSON_TYPE, MULTIPART] = ["application/json", "multipart/form-data"];

let lastId = 0;

// It is no <form>, since there a field called "append" would hide the method of that name.
export class RequestForm {
  #tabs = el("div", { class: "tabs", role: "radiogroup", "aria-label": "Kind of input" });
  #inputs = el("div", { class: "fields" });
  #problem = el("span", { class: "problem", role: "alert" });
  #stop = el("button", { type: "button", hidden: "" }, "Stop");
  #send = el("button", { type: "button", class: "primary", title: "Ctrl+Enter" }, "Send");
  #reply = new Reply();
  #bodies = new Map();
  #chosen = "";
  #parameters = [];
  #running = null;

  /** `path` may have {parameters}. `roles` are those whose keys the route takes, best first. */
  constructor(method, path, roles) {
    Object.assign(this, { method, path, roles });
    const actions = el("div", { class: "actions" }, this.#problem, this.#stop, this.#send);
    this.node = el("div", { class: "request" }, this.#tabs, this.#inputs, actions, this.#reply.node);
    this.#send.onclick = () => this.#submit();
    this.#stop.onclick = () => this.stop();
    this.#tabs.onchange = (event) => this.#choose(event.target.value);
    this.node.onkeydown = (event) => {
      const inOneLine = event.target.matches("input:not([type=file], [type=radio])");
      if (event.key !== "Enter" || event.isComposing || !(event.ctrlKey || event.metaKey || inOneLine)) return;
      event.preventDefault();
      this.#submit();
    };
  }

  /** `content` and `parameters` are OpenAPI's. If they change, what was typed as a whole body stays. */
  offer(content = {}, parameters = []) {
    const before = this.#bodies;
    this.#bodies = bodiesFor(content);
    for (const [name, old] of before) if (this.#bodies.has(name) && old.isUsed?.()) this.#bodies.set(name, old);
    const members = follow(content[JSON_TYPE]?.schema).properties ?? {};
    this.#parameters = parameters.map(({ name, in: place, required, description, schema }) => {
      const notes = [description ?? schema.description, place === "header" && "a header"].filter(Boolean).join("; ");
      const inBody = place === "query" && Object.hasOwn(members, name); // Then it is only for a text or a file.
      return { ...field(name, { ...schema, description: notes }, { required, inUrl: true }), place, inBody };
    });
    const group = `kind-${++lastId}`;
    const tab = (value) => el("label", {}, el("input", { type: "radio", name: group, value }), value);
    this.#tabs.replaceChildren(...[...this.#bodies.keys()].map(tab));
    this.#tabs.hidden = this.#bodies.size < 2;
    this.#choose(this.#bodies.get(this.#chosen)?.isUsed?.() ? this.#chosen : [...this.#bodies.keys()][0]);
  }

  stop() {
    this.#running?.abort();
  }

  close() {
    this.stop();
    this.#reply.clear();
  }

  get #shownParameters() {
    return this.#parameters.filter(({ inBody }) => !(inBody && ["Form", "JSON"].includes(this.#chosen)));
  }

  #choose(name) {
    this.#chosen = name;
    for (const radio of this.#tabs.querySelectorAll("input")) radio.checked = radio.value === name;
    const nodesIn = (...places) => this.#shownParameters.filter(({ place }) => places.includes(place)).map(({ node }) => node);
    const headers = nodesIn("header");
    const folded = headers.length ? [el("details", {}, el("summary", {}, "Headers"), el("div", { class: "fields" }, ...headers))] : [];
    this.#inputs.replaceChildren(...nodesIn("path"), ...(this.#bodies.get(name)?.nodes ?? []), ...nodesIn("query"), ...folded);
  }

  #request() {
    const [query, headers] = [new URLSearchParams(), new Headers()];
    let { path } = this;
    for (const [{ name, place, node }, json] of filledIn(this.#shownParameters)) {
      if (place === "path" && /^"\.\.?"$/.test(json)) throw new Mistake(`A browser would take ${json} for another path.`, node);
      for (const value of json.startsWith("[") ? JSON.parse(json) : [asText(json)]) {
        if (place === "path") path = path.replace(`{${name}}`, encodeURIComponent(value));
        else (place === "query" ? query : headers).append(name, value);
      }
    }
    const [body, type] = this.#bodies.get(this.#chosen)?.read() ?? [];
    if (type) headers.set("Content-Type", type);
    return [`${path}${query.size ? `?${query}` : ""}`, { method: this.method, headers, body }];
  }

  async #submit() {
    if (this.#running) return;
    this.#problem.textContent = "";
    this.#reply.clear();
    let request;
    try {
      request = this.#request();
    } catch (error) {
      this.#problem.textContent = error.message;
      return error.node && focusIn(error.node);
    }
    const [path, options] = request;
    this.#setRunning(new AbortController());
    const error = await this.#reply.show(call(path, this.roles, { ...options, signal: this.#running.signal }));
    this.stop();
    this.#setRunning(null);
    if (document.activeElement === this.#send) this.#reply.node.scrollIntoView({ block: "nearest" });
    if (error instanceof KeyRefused && (await askForKeys(error.role, error.reason))) await this.#submit();
  }

  #setRunning(controller) {
    this.#running = controller;
    if (document.activeElement === this.#stop) this.#send.focus();
    this.#stop.hidden = !controller;
    this.#send.ariaDisabled = Boolean(controller); // A disabled button would lose the focus.
  }
}

const asText = (json) => (json.startsWith('"') ? JSON.parse(json) : json);

/** The ways to give a body, by their names, best first. Each one's `read` gives the body and its type. */
function bodiesFor(content) {
  const bodies = new Map();
  const add = (name, body) => bodies.has(name) || bodies.set(name, body);
  const example = content[JSON_TYPE]?.example;
  const named = [MULTIPART, JSON_TYPE].find((type) => Object.keys(follow(content[type]?.schema).properties ?? {}).length);
  if (named) {
    const fields = fieldsOf(follow(content[named].schema), example);
    const read = () => (named === MULTIPART ? multipart(fields) : [objectOf(fields), JSON_TYPE]);
    add("Form", { nodes: fields.map(({ node }) => node), read });
  }
  if (content["text/plain"] && typeof example === "string") add("Text", wholeText(undefined, example));
  for (const [type, { schema }] of Object.entries(content)) {
    if (type === JSON_TYPE) add("JSON", wholeJson(follow(schema), example));
    else if (type === "text/plain") add("Text", wholeText());
    else if (!type.includes("form")) add("File", wholeFile(type));
    else if (type === MULTIPART && !named) {
      const data = field("data", { format: "binary" }, { required: true });
      add("Upload", { nodes: [data.node], read: () => multipart([data]) });
    }
  }
  return bodies;
}

function wholeText(placeholder = "Sent as text/plain", start = "") {
  const node = el("textarea", { class: "whole", rows: 4, spellcheck: false, placeholder, "aria-label": "Request body" }, start);
  return { nodes: [node], isUsed: () => node.value !== start, read: () => [node.value, "text/plain; charset=utf-8"] };
}

function wholeJson(schema, example) {
  const { nodes: [node], isUsed } = wholeText('{"inputs": [1, 2, 3]}', JSON.stringify(example, null, 2));
  const type = choicesOf(schema).some((each) => each.properties) ? [el("pre", {}, typeOf(schema))] : [];
  return { nodes: [node, ...type], isUsed, read: () => [checked(node.value, "The body", node), JSON_TYPE] };
}

function wholeFile(type) {
  const node = el("input", { type: "file", class: "whole", "aria-label": "File to send" });
  const read = () => {
    const [file] = node.files;
    if (!file) throw new Mistake("Choose a file first.", node);
    return [file, file.type || (type.includes("*") ? "application/octet-stream" : type)];
  };
  return { nodes: [node], isUsed: () => node.files.length > 0, read };
}

/** Not FormData, which turns every line break into CRLF and cannot give a text a type. */
function multipart(fields) {
  const boundary = crypto.getRandomValues(new BigUint64Array(2)).join("");
  const quoted = (text) => `"${text.replace(/["\r\n]/g, encodeURIComponent)}"`;
  const part = (name, data, type, filename = "") => [
    `--${boundary}\r\nContent-Disposition: form-data; name=${quoted(name)}`,
    type ? `; filename=${quoted(filename)}\r\nContent-Type: ${type}` : "", "\r\n\r\n", data, "\r\n",
  ];
  const parts = filledIn(fields).flatMap(([{ name, schema }, value]) => {
    if (Array.isArray(value)) return value.flatMap((file) => part(name, file, file.type || "application/octet-stream", file.name));
    if (value === "null" && (schema.default ?? null) === null && "default" in schema) return [];
    // Under these names, anything but a file could be taken for the whole request.
    if (["data", "body"].includes(name) && value.startsWith('"')) return part(name, asText(value), "text/plain", name);
    // The server reads a bare text by its input's type, so a value that this could mistake says what it is.
    const types = new Set(choicesOf(schema).map((each) => each.type).filter((type) => type !== "null"));
    const isPlain = types.size === 1 && !types.has(undefined) && !["null", '""'].includes(value);
    if (isPlain || value.startsWith("[")) return part(name, asText(value));
    const isTexts = types.size === 2 && types.has("array") && types.has("string") && value.startsWith('"');
    return isTexts ? part(name, asText(value), "text/plain") : part(name, value, JSON_TYPE);
  });
  return [new Blob([...parts, `--${boundary}--\r\n`]), `${MULTIPART}; boundary=${boundary}`];
}
