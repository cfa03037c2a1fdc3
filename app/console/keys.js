// The keys of both pages: calls that carry them, and the dialog that asks for them.

import { el } from "./dom.js";

// Relative to this file, so that the pages work behind a proxy that adds a prefix.
const ROOT = new URL("../..", import.meta.url);
const CHECK_TIMEOUT_MS = 10_000;
const ROLES = {
  management: ["Management key", "Shows causes and allows changes. A generated key is in the file that the log names at start-up."],
  inference: ["Inference key", "Only if predictions need one."],
  API: ["API key", "Only for renewing a token."],
};

// In memory only: pages that a model returns share this origin, and could read its storage.
const keys = { management: "", inference: "", API: "" };

/** It gets a "change" event when a key has been accepted. */
export const keyEvents = new EventTarget();

/** `role` is the key that the server asks for. */
export class KeyRefused extends Error {
  constructor(response, role) {
    super(`This needs the ${role} key.`);
    Object.assign(this, { response, role, reason: this.message });
  }
}

function fetchWith(key, path, options) {
  const headers = new Headers(options?.headers);
  if (key) headers.set("Authorization", `Bearer ${key}`);
  return fetch(new URL(`.${path}`, ROOT), { ...options, headers });
}

/** Sends the first key that we have of those `roles`. Throws KeyRefused. */
export async function call(path, roles, options) {
  const used = roles.find((role) => keys[role]);
  const response = await fetchWith(keys[used], path, options);
  // Each protocol has its own form of error, but the words are the same. TorchServe's tokens are refused with a 400.
  const said = [400, 401].includes(response.status) ? await response.clone().text() : "";
  const [, needed, expired] = /This call needs the (\w+) key|The (\w+) key has expired/.exec(said) ?? [];
  if (!Object.hasOwn(keys, needed ?? expired)) return response;
  if (!used || (await rolesOf(keys[used]))[used]) throw new KeyRefused(response, needed ?? expired);
  keys[used] = ""; // It has expired or been replaced, and another may still do.
  return call(path, roles, options).catch((error) => {
    if (error instanceof KeyRefused) error.reason = `The ${used} key no longer works. ${error.message}`;
    throw error;
  });
}

/** For each role, whether this key may do what that role's may. */
async function rolesOf(key) {
  const response = await fetchWith(key, "/openapi.json", { signal: AbortSignal.timeout(CHECK_TIMEOUT_MS) });
  return (await response.json())["x-allowed"];
}

const inputs = Object.fromEntries(Object.keys(ROLES).map((name) => [name, el("input", { name, type: "password", autocomplete: "off" })]));
const problem = el("p", { id: "keys-reason", class: "problem", role: "alert" });
const cancel = el("button", { type: "button" }, "Cancel");
const dialog = el("dialog", { id: "keys", class: "card", "aria-labelledby": "keys-title" },
  el("form", { method: "dialog" },
    el("header", {}, el("h2", { id: "keys-title" }, "Keys")),
    el("div", { class: "body" },
      problem,
      ...Object.entries(ROLES).map(([role, [title, note]]) => el("label", {}, title, inputs[role], el("small", {}, note))),
      el("div", { class: "actions" },
        el("small", {}, "Forgotten when you leave this page."), cancel, el("button", { class: "primary" }, "Use keys")))));
document.body.append(dialog);

/** Open the dialog at one role's field. Resolves to whether the user gave keys. */
export function askForKeys(role = "management", reason = "") {
  if (dialog.open) return Promise.resolve(false);
  for (const name in keys) inputs[name].value = keys[name];
  inputs.API.parentNode.hidden = role !== "API" && !keys.API;
  dialog.returnValue = "cancel";
  dialog.showModal();
  pointAt(role, reason);
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "given"), { once: true });
  });
}

function pointAt(role, reason) {
  problem.textContent = reason;
  inputs[role].select();
  inputs[role].focus();
}

/** Only a key that the server accepts is taken, so a mistake never undoes what works. */
dialog.addEventListener("submit", async (event) => {
  event.preventDefault();
  const [wrong, before] = [[], JSON.stringify(keys)];
  try {
    for (const role in keys) {
      const key = inputs[role].value.trim();
      if (!key || (/^[ -~]+$/.test(key) && (await rolesOf(key))[role])) keys[role] = key;
      else wrong.push(role);
    }
  } catch {
    problem.textContent = "The server did not answer, so the keys could not be checked.";
    return;
  }
  if (wrong.length) pointAt(wrong[0], `Wrong key. ${wrong.map((role) => `That is not the ${role} key.`).join(" ")}`);
  else dialog.close("given");
  if (!wrong.length || before !== JSON.stringify(keys)) keyEvents.dispatchEvent(new Event("change"));
});
cancel.addEventListener("click", () => dialog.close("cancel"));
