// What the console asks the server.

import { call } from "./keys.js";

const TIMEOUT_MS = 10_000;

async function read(path, query) {
  const response = await call(`${path}?${new URLSearchParams(query)}`, ["management", "inference"], { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw new Error(`The server answered ${response.status}`);
  return response.json();
}

/** `model` is the one whose failures are wanted, if any. */
export const fetchState = (model) => read("/console/state", model ? { model: `${model.name}/${model.version}` } : {});

/** The newest jobs of the model with this name. */
export const fetchJobs = async (model, limit) => (await read("/jobs", { model, limit })).jobs;
