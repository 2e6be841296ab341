// The box in which the user writes.

import { fill, h, whenChanged } from "./dom.js";
import { isBusy } from "./format.js";
import { report } from "./notices.js";
import { button } from "./widgets.js";

const TOUCH = matchMedia("(pointer: coarse)");

// Not randomUUID, which a page served over plain HTTP lacks.
const newId = () =>
  Array.from(crypto.getRandomValues(new Uint8Array(12)), (byte) => byte.toString(16).padStart(2, "0")).join(
    "",
  );

/** `send` takes `{id, text, steer}`. `stop` and `resume` are for a session that exists. */
export function composer({ send, stop, resume }) {
  let status = "idle";
  let unconfirmed = null;

  const input = h("textarea", {
    rows: 1,
    dir: "auto",
    "aria-label": "Message",
    onkeydown,
    oninput: () => update(),
  });
  const control = (classes, iconName, label, work) =>
    button(classes, iconName, label, () => {
      focus(); // The button may be about to go.
      return work();
    });
  const buttons = {
    stop: control("", "stop", "Stop", stop),
    resume: control("", "play", "Resume", resume),
    steer: control("", null, "Steer", () => submit(true)),
    queue: control(".primary", null, "Queue", () => submit(false)),
    send: control(".primary", "up", "Send", () => submit(false)),
  };
  buttons.steer.title = "Join the running turn at its next step";
  buttons.queue.title = "Send when the running turn has ended";
  const hint = h("span.hint");
  const element = h(".composer", input, h(".actions", hint, Object.values(buttons)));

  async function submit(steer) {
    const text = input.value;
    if (!text.trim()) return;
    // A send that failed may have arrived all the same. With the same id, trying again makes one turn.
    const message = { id: unconfirmed?.text === text ? unconfirmed.id : newId(), text, steer };
    input.value = "";
    update();
    try {
      await send(message);
      unconfirmed = null;
    } catch (error) {
      unconfirmed = message;
      input.value = [text, input.value].filter(Boolean).join("\n");
      update();
      throw error;
    }
  }

  function onkeydown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || TOUCH.matches) return;
    event.preventDefault();
    submit(isBusy(status) && (event.ctrlKey || event.metaKey)).catch(report);
  }

  const show = whenChanged((busy, resumable, empty) => {
    const shown = { stop: busy, resume: resumable, steer: busy, queue: busy, send: !busy };
    for (const [name, each] of Object.entries(buttons)) {
      if (!shown[name] && each === document.activeElement) focus();
      each.hidden = !shown[name];
    }
    buttons.steer.disabled = buttons.queue.disabled = buttons.send.disabled = empty;
    input.placeholder = busy ? "Queue a message, or steer this turn" : "Write a message";
    fill(hint, busy ? "Enter queues · Ctrl+Enter steers" : "Enter sends · Shift+Enter adds a line");
  });

  function update(now = status) {
    status = now;
    show(isBusy(status), status === "interrupted" || status === "failed", !input.value.trim());
  }

  /** On a phone the focus would bring up the keyboard, over what the user is reading. */
  function focus() {
    if (!TOUCH.matches) input.focus();
  }

  update();
  return { element, update, focus };
}
