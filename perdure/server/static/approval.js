// A call that waits for a decision, in the inbox or in its chat.

import { decide } from "./api.js";
import { fill, h } from "./dom.js";
import { moment, parseJson, prettyJson } from "./format.js";
import { icon } from "./icons.js";
import { refreshAll } from "./listing.js";
import { announce } from "./notices.js";
import { action, button, longText } from "./widgets.js";

function parseArguments(text) {
  let value;
  try {
    value = parseJson(text);
  } catch (error) {
    throw new Error(`The arguments are not JSON: ${error.message}`);
  }
  if (value?.constructor !== Object) throw new Error("The arguments must be a JSON object.");
  return value;
}

/** `origin` says where the call comes from. `onDecided` must move the focus, since the card is about to go. */
export function approvalCard(request, onDecided, origin) {
  const asked = prettyJson(request.arguments);
  const [body, problem] = [h(""), h("p.error", { role: "alert" })];
  const facts = [
    origin,
    request.role && h("span", `Needs the role ${request.role}`),
    request.expires_at && h("span", `Expires ${moment(request.expires_at)}`),
  ];
  const title = h(
    "h2",
    icon("shield"),
    h("span", `${request.agent_name} wants to run `, h("code", request.tool_name)),
  );
  const label = `Approval of ${request.tool_name}`;
  const element = h("article.approval", { "aria-label": label }, title, h(".facts", facts), body, problem);

  async function submit(makeDecision) {
    try {
      const { status } = await decide(request.id, makeDecision());
      announce(`${request.tool_name} was ${status}.`);
      onDecided();
    } catch (error) {
      fill(problem, error.message);
    }
    await refreshAll();
  }

  function show(...content) {
    fill(problem);
    fill(body, content);
  }

  function showForm(fields, submitButton, makeDecision) {
    const cancel = button(".quiet", null, "Cancel", () => showChoices().focus());
    const form = h("form", fields, h(".actions", submitButton, cancel));
    form.addEventListener("submit", (event) => event.preventDefault());
    form.addEventListener(
      "submit",
      action(() => submit(makeDecision)),
    );
    show(form);
    form.querySelector("input, textarea").focus();
  }

  function edit() {
    const rows = Math.min(asked.split("\n").length + 1, 16);
    const input = h("textarea.mono", { value: asked, rows, spellcheck: false });
    const schema = h(
      "details.schema",
      h("summary", "Schema", icon("chevron")),
      longText("pre", prettyJson(request.parameters)),
    );
    showForm(
      [h("label.field", "Arguments, as JSON", input), schema],
      h("button.primary", "Approve with edits"),
      () => ({
        decision: "approve",
        arguments: parseArguments(input.value),
      }),
    );
  }

  function deny() {
    const input = h("input", { placeholder: "Optional. The model is told." });
    showForm(
      [longText("pre", asked), h("label.field", "Reason", input)],
      h("button.danger", "Deny the call"),
      () => ({
        decision: "deny",
        reason: input.value.trim() || null,
      }),
    );
  }

  /** Returns a button that is safe to focus: Enter on it decides nothing. */
  function showChoices() {
    // The second half of a double click could land on the card that has taken this one's place.
    const approve = button(".primary", "check", "Approve", ({ detail: clicks }) => {
      if (clicks < 2) return submit(() => ({ decision: "approve" }));
    });
    const editButton = button("", null, "Edit", edit);
    show(longText("pre", asked), h(".actions", approve, editButton, button("", null, "Deny", deny)));
    return editButton;
  }

  showChoices();
  return { element };
}
