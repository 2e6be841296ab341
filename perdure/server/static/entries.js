// A view for each kind of entry in a transcript. `update` is cheap when nothing has changed.

import { callView } from "./call.js";
import { fill, h, whenChanged } from "./dom.js";
import { tokenDetails } from "./format.js";
import { icon } from "./icons.js";
import { markdownView } from "./markdown.js";
import { attachmentList, copyButton, iconButton, longText } from "./widgets.js";

const CUT_REASONS = {
  length: "Cut short by the output limit",
  content_filter: "Cut short by a content filter",
};
const ENDINGS = {
  interrupted: "Stopped",
  max_steps: "Reached the step limit",
  unanswered: "Ended without an answer",
};

export function bubble(text, note, attachments = []) {
  const body = h(".bubble", { dir: "auto" }, longText("p.verbatim", text), attachmentList(attachments));
  return h(".message", h("span.unseen", "You:"), body, note && h(".note", note));
}

function messageView({ text, steers, attachments }) {
  return { element: bubble(text, steers && "Steered the turn", attachments) };
}

function replyView(reply) {
  const [thoughts, answer] = [markdownView(), markdownView()];
  const [label, cut] = [h("span"), h(".note.cut")];
  const reasoning = h(
    "details.reasoning",
    { ontoggle: update },
    h("summary", label, icon("chevron")),
    thoughts.element,
  );
  const element = h(".reply", h("span.unseen", `${reply.agent}:`), reasoning, answer.element, cut);
  const [showThoughts, showAnswer] = [whenChanged(thoughts.update), whenChanged(answer.update)];
  const showNotes = whenChanged((thinking, why) => {
    fill(label, thinking ? "Reasoning…" : "Reasoning");
    fill(cut, why && [icon("pause"), why]);
  });

  function update() {
    element.hidden = !reply.text && !reply.reasoning;
    reasoning.hidden = !reply.reasoning;
    if (reasoning.open) showThoughts(reply.reasoning, reply.live);
    showAnswer(reply.text, reply.live);
    showNotes(reply.live && !reply.text, reply.cut ? "Cut short" : CUT_REASONS[reply.finish]);
  }

  return { element, update };
}

function handoffView({ agent, target, reason }) {
  const words = h(
    "span",
    h("strong", agent),
    " handed over to ",
    h("strong", target),
    reason && `: ${reason}`,
  );
  return { element: h(".handoff", icon("handoff"), words) };
}

function endingView(ending, chat) {
  const { turn } = ending;
  const element = h(".ending");
  if (ending.status !== "completed") chat.recall(turn);
  const show = whenChanged((status, error, usage) => {
    const cause = error && [h("code", error.type), h("p.verbatim", error.message)];
    fill(
      element,
      status === "failed" && h(".failure", icon("alert"), h("", h("strong", "The turn failed"), cause)),
      h(
        ".turn-footer",
        turn.answer && copyButton("Copy answer", () => turn.answer),
        iconButton("fork", "Fork from here", () => chat.fork(turn.id)),
        ENDINGS[status] && h("span", ENDINGS[status]),
        usage && h("span", tokenDetails(usage)),
      ),
    );
  });
  return { element, update: () => show(ending.status, ending.error, turn.usage) };
}

const VIEWS = {
  message: messageView,
  reply: replyView,
  call: callView,
  handoff: handoffView,
  ending: endingView,
};

/** `chat` has `fork(turnId)`, and `recall(turn)`, which fetches what the stored steps leave out. */
export const viewOf = (entry, chat) => VIEWS[entry.kind](entry, chat, viewOf);
