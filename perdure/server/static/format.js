// Values as people read them.

export const STATUS_NAMES = {
  idle: "Idle",
  running: "Running",
  waiting_approval: "Needs approval",
  stopping: "Stopping",
  interrupted: "Stopped",
  failed: "Failed",
};

export const isBusy = (status) => status === "running" || status === "waiting_approval";

export const count = new Intl.NumberFormat("en").format;

export const shorten = (text, length) => (text.length > length ? `${text.slice(0, length)}…` : text);

export const titleOf = (session) => session.title.trim() || session.id;

export const totalTokens = (usage) => `${count(usage.input_tokens + usage.output_tokens)} tokens`;

export function tokenDetails(usage) {
  const part = (number, name) => (number ? ` (${count(number)} ${name})` : "");
  const input = `${count(usage.input_tokens)} in${part(usage.cached_tokens, "cached")}`;
  return `${input} · ${count(usage.output_tokens)} out${part(usage.reasoning_tokens, "reasoning")}`;
}

export function age(time) {
  const minutes = Math.floor((Date.now() - new Date(time)) / 60_000);
  if (minutes < 1) return "now";
  if (minutes < 60) return `${minutes}m`;
  return minutes < 1440 ? `${Math.floor(minutes / 60)}h` : `${Math.floor(minutes / 1440)}d`;
}

export const moment = (time) =>
  new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

export const prettyJson = (value) => JSON.stringify(value, null, 2);

/** `JSON.parse` rounds long integers, and an approver must see the very id that the tool will get. */
export function parseJson(text) {
  if (!JSON.rawJSON || !/\d{16}/.test(text)) return JSON.parse(text);
  const isRounded = (value) => Number.isInteger(value) && !Number.isSafeInteger(value);
  return JSON.parse(text, (_, value, { source }) => (isRounded(value) ? JSON.rawJSON(source) : value));
}
