// A session's events. They come through fetch, since EventSource cannot send a key.

import { ApiError, request } from "./api.js";
import { parseJson } from "./format.js";

const SILENCE_MS = 45_000; // Three missed pings.
const MAX_DELAY_MS = 5000;

async function* lines(response, onChunk) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (let chunk; !(chunk = await reader.read()).done;) {
    onChunk?.();
    const parts = chunk.value.split("\n");
    parts[0] = partial + parts[0];
    partial = parts.pop();
    yield* parts;
  }
}

/** The events of one connection. The server puts each on a single `data` line. */
export async function* events(query, signal, onChunk) {
  const response = await request("GET", "sessions/-/events", { query, signal });
  for await (const line of lines(response, onChunk)) {
    if (!line.startsWith("data:")) continue;
    const event = parseJson(line.slice(5));
    if (!event.cursor) throw new ApiError(0, event.error.message);
    yield event;
  }
}

const next = (target, type, signal) =>
  new Promise((resolve) => target.addEventListener(type, resolve, { once: true, signal }));

/**
 * Every event after a cursor, once, through any number of lost connections.
 * It ends when `signal` aborts, and throws if the server refuses for good.
 */
export async function* follow(id, after, signal, onConnected) {
  for (let failures = 0; !signal.aborted; failures++) {
    // A browser opens six connections to a host at most, so a tab that nobody sees gives its own up.
    if (document.hidden) await next(document, "visibilitychange", signal);
    const connection = new AbortController();
    const drop = () => connection.abort();
    const either = AbortSignal.any([signal, connection.signal]);
    document.addEventListener("visibilitychange", drop, { signal: either });
    let watchdog = setTimeout(drop, SILENCE_MS);
    const alive = () => {
      clearTimeout(watchdog);
      watchdog = setTimeout(drop, SILENCE_MS);
      failures = 0;
      onConnected(true);
    };
    try {
      for await (const event of events({ id, after }, either, alive)) {
        after = event.cursor;
        yield event;
      }
    } catch (error) {
      if (error.isLasting) throw error;
    } finally {
      clearTimeout(watchdog);
      drop();
    }
    if (failures) onConnected(false);
    await new Promise((resolve) => setTimeout(resolve, Math.min(250 * 2 ** failures, MAX_DELAY_MS)));
  }
}
