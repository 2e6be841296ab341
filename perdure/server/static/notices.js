// Telling the user: toasts for errors, words for screen readers, and dialogs.

import { h } from "./dom.js";
import { icon } from "./icons.js";

export function announce(text) {
  document.getElementById("announcer").replaceChildren(h("p", text));
}

export function report(error) {
  if (error.name === "AbortError") return;
  const toast = h(".toast", icon("alert"), h("span", error.message));
  document.getElementById("toasts").replaceChildren(toast);
  setTimeout(() => toast.remove(), 8000);
}

/** Show a form, and resolve to the `value` of the button that closed it. Escape gives "". */
function ask(title, ...content) {
  const dialog = h(
    "dialog",
    { "aria-label": title },
    h("form", { method: "dialog" }, h("h2", title), content),
  );
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue);
    };
  });
}

export async function confirmed(title, text, verb) {
  const buttons = h(".actions", h("button", "Cancel"), h("button.danger", { value: "yes" }, verb));
  return (await ask(title, h("p", text), buttons)) === "yes";
}

export async function askForKey(refused) {
  // A header can hold nothing but printable ASCII.
  const input = h("input", { type: "password", required: true, pattern: "[ -~]+", autocomplete: "off" });
  const content = [
    h("p", "This server needs a key. It is kept in this tab only, until you close it."),
    h("label.field", "API key", input),
    refused && h("p.error", { role: "alert" }, "The server did not accept that key."),
    h(".actions", h("button.primary", { value: "yes" }, "Continue")),
  ];
  while (!(await ask("Sign in to Perdure", content)));
  return input.value.trim();
}
