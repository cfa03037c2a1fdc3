// Calls to the server, and the keys that they carry.

import { byId } from "./dom.js";

// Relative to this file, so that the console works behind a proxy that adds a prefix.
const BASE = new URL("..", import.meta.url);
const STATE_TIMEOUT_MS = 10_000;

// In memory only: pages that a model returns share this origin, and could read its storage.
const keys = { management: "", inference: "" };

const dialog = byId("keys");
const fields = dialog.querySelector("form").elements;

export class KeyRefused extends Error {}

/** `model` is the one whose failures are wanted, if any. */
export async function fetchState(model) {
  const query = new URLSearchParams(model ? { model: `${model.name}/${model.version}` } : {});
  const signal = AbortSignal.timeout(STATE_TIMEOUT_MS);
  const response = await call(`state?${query}`, keys.management ? "management" : "inference", { signal });
  if (!response.ok) throw new Error(`The server answered ${response.status}`);
  return response.json();
}

/** The newest jobs of the model with this name. */
export async function fetchJobs(model, limit) {
  const signal = AbortSignal.timeout(STATE_TIMEOUT_MS);
  const response = await call(`../jobs?${new URLSearchParams({ model, limit })}`, "management", { signal });
  return (await response.json()).jobs;
}

/** A form needs no `type`. */
export function predict(model, body, type, signal) {
  const path = `predictions/${encodeURIComponent(model.name)}/${encodeURIComponent(model.version)}`;
  const headers = type ? { "Content-Type": type } : {};
  return call(path, "inference", { method: "POST", body, headers, signal });
}

async function call(path, wanted, options) {
  const key = keys[wanted] || keys.management;
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(new URL(path, BASE), { ...options, headers });
  if ([400, 401, 403].includes(response.status)) {
    const error = await response.clone().json().catch(() => null);
    const why = keys[wanted] ? `Wrong key. ${error?.message}` : key && error?.message;
    if (error?.type === "InvalidKeyException") throw new KeyRefused(why);
  }
  return response;
}

export const hasManagementKey = () => Boolean(keys.management);

/** Open the dialog at one of its fields. Resolves to whether the user gave keys. */
export function askForKeys(field, reason = "") {
  if (dialog.open) return Promise.resolve(false);
  for (const name in keys) fields[name].value = keys[name];
  byId("keys-reason").textContent = reason;
  dialog.returnValue = "cancel";
  dialog.showModal();
  fields[field].select();
  fields[field].focus();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue !== "cancel"), { once: true });
  });
}

dialog.addEventListener("submit", (event) => {
  event.preventDefault();
  if (Object.keys(keys).some((name) => /[^ -~]/.test(fields[name].value.trim()))) {
    byId("keys-reason").textContent = "A key holds only ASCII characters.";
    return;
  }
  for (const name in keys) keys[name] = fields[name].value.trim();
  dialog.close("given");
});
fields.cancel.addEventListener("click", () => dialog.close("cancel"));
