// A tool call: one line, which opens to its arguments, its sub-agent's calls and its result.

import { fill, h, keyed, whenChanged } from "./dom.js";
import { prettyJson, shorten } from "./format.js";
import { icon } from "./icons.js";
import { attachmentList, longText } from "./widgets.js";

const ERRORS = {
  validation: "Invalid arguments",
  timeout: "Timed out",
  unknown_tool: "Unknown tool",
  outcome_unknown: "Outcome unknown",
  denied: "Denied",
  not_run: "Not run",
};
const ICONS = { done: "check", error: "alert", waiting: "shield", held: "pause", running: "spinner" };

function stateOf({ result, approval, progress, turn }) {
  if (result) return result.is_error ? ["error", ERRORS[result.error_kind] ?? "Failed"] : ["done", "Done"];
  if (approval?.status === "pending") return ["waiting", "Needs approval"];
  return turn.ending ? ["held", "Not finished"] : ["running", shorten(progress?.message || "Running", 200)];
}

function preview(values) {
  const pairs = Object.entries(values).slice(0, 8);
  return pairs.map(([name, value]) => `${name}: ${shorten(JSON.stringify(value), 120)}`).join(", ");
}

const section = (title, ...content) => h("section", h(".label", title), content);

function decision({ status, decided_by: by, reason, edited_arguments: edited }) {
  const text = `${status[0].toUpperCase()}${status.slice(1)}${by?.user_id ? ` by ${by.user_id}` : ""}`;
  if (edited) return section(`${text}, with these arguments instead`, longText("pre", prettyJson(edited)));
  return section(reason ? `${text}: ${reason}` : text);
}

/** `viewOf` makes the views of a sub-agent's entries. */
export function callView(call, chat, viewOf) {
  const [mark, state] = [h("span.mark"), h("span.state")];
  const meter = h("progress", { "aria-label": `Progress of ${call.name}` });
  const [asked, decided, nested, answered] = [h(""), h(""), h(".nested"), h("")];
  const name = h("span.name", call.name);
  const summary = h(
    "summary",
    mark,
    name,
    h("span.preview", preview(call.arguments)),
    state,
    meter,
    icon("chevron"),
  );
  const element = h(
    "details.call",
    { ontoggle: update },
    summary,
    h(".call-body", asked, decided, nested, answered),
  );

  const showState = whenChanged((kind, words, fraction) => {
    if (element.dataset.state !== kind) fill(mark, icon(ICONS[kind]));
    element.dataset.state = kind;
    fill(state, words);
    meter.hidden = kind !== "running" || fraction == null;
    meter.value = fraction ?? 0;
  });
  const showNested = keyed(
    nested,
    (entry) => viewOf(entry, chat),
    (entry) => entry,
  );
  const showArguments = whenChanged(() => {
    fill(asked, section("Arguments", longText("pre", prettyJson(call.arguments))));
    chat.recall(call.turn);
  });
  const showDecision = whenChanged((request) => fill(decided, request?.decided_at && decision(request)));
  const showResult = whenChanged((result) => {
    const content = result && [longText("pre", result.content), attachmentList(result.attachments)];
    fill(answered, content && section(result.is_error ? "Error" : "Result", content));
  });
  const showDelegation = whenChanged((delegating) => (element.open ||= delegating));

  function update() {
    element.hidden = Boolean(call.result?.effects?.transfer_to); // The handoff has a line of its own.
    showState(...stateOf(call), call.progress?.fraction);
    showDelegation(call.children.length > 0 && !call.result);
    if (!element.open) return; // A closed call costs nothing, whatever its size.
    showArguments();
    showDecision(call.approval);
    showNested(call.children);
    showResult(call.result);
  }

  return { element, update };
}
