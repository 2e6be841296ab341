// Calls to the HTTP API. Paths are relative to the page, so they hold under any prefix.

import { parseJson } from "./format.js";
import { askForKey } from "./notices.js";

/** Two mounts on one origin share a storage, and must not share a key. */
export const storageName = (name) => `perdure:${location.pathname}:${name}`;

const KEY = storageName("key");
let asking = null;

export const storedKey = () => sessionStorage.getItem(KEY);

export function signOut() {
  sessionStorage.removeItem(KEY);
  location.replace(location.pathname);
}

/** All the requests that were refused wait for one prompt. */
async function replaceKey(refused) {
  if (storedKey() !== refused) return;
  asking ??= askForKey(refused).then((key) => {
    sessionStorage.setItem(KEY, key);
    asking = null;
  });
  await asking;
}

/** `status` is 0 if the server gave no answer. */
export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  get isLasting() {
    return this.status >= 400 && this.status < 500 && ![408, 429].includes(this.status);
  }
}

export async function request(method, path, { query = {}, body, headers, signal } = {}) {
  const search = String(new URLSearchParams(Object.entries(query).filter(([, value]) => value != null)));
  for (;;) {
    const key = storedKey();
    const response = await fetch(search ? `${path}?${search}` : path, {
      method,
      signal,
      cache: "no-store",
      body: JSON.stringify(body),
      headers: {
        ...(body && { "Content-Type": "application/json" }),
        ...(key && { Authorization: `Bearer ${key}` }),
        ...headers,
      },
    }).catch((error) => {
      throw signal?.aborted ? error : new ApiError(0, "The server cannot be reached.");
    });
    if (response.ok) return response;
    const problem = await response.json().catch(() => null);
    if (response.status !== 401) {
      throw new ApiError(
        response.status,
        problem?.error?.message ?? `The server answered ${response.status}.`,
      );
    }
    await replaceKey(key);
  }
}

async function json(method, path, options) {
  const text = await (await request(method, path, options)).text();
  return text ? parseJson(text) : null;
}

export const get = (path, options) => json("GET", path, options);

export const decide = (id, body) => json("POST", `approvals/${id}`, { body });

// An id may hold slashes or be all dots, so it travels in the query.
export const getSession = (id, signal) => get("sessions/-", { query: { id }, signal });
export const getSummary = (id, signal) => get("sessions/-", { query: { id, steps: false }, signal });
export const deleteSession = (id) => json("DELETE", "sessions/-", { query: { id } });
export const control = (id, verb, body = {}) => json("POST", `sessions/-/${verb}`, { query: { id }, body });

/** The message's id names its turn, so sending it again is safe. With no `sessionId` it starts a session. */
export function send(agent, sessionId, { id, text, steer }) {
  const headers = { "Idempotency-Key": id, Prefer: "respond-async" };
  if (steer)
    return json("POST", "sessions/-/steer", { query: { id: sessionId }, body: { message: text }, headers });
  const body = { message: text, session_id: sessionId };
  return json("POST", `agents/${encodeURIComponent(agent)}/turns`, { body, headers });
}
