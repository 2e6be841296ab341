// One session: its stored steps first, then its events from the cursor that came with them.

import * as api from "./api.js";
import { approvalCard } from "./approval.js";
import { composer } from "./composer.js";
import { fill, h, keyed, paced, whenChanged } from "./dom.js";
import { bubble } from "./entries.js";
import { STATUS_NAMES, shorten, titleOf, tokenDetails, totalTokens } from "./format.js";
import { icon } from "./icons.js";
import { oneAtATime, refreshAll, sessions } from "./listing.js";
import { announce, confirmed, report } from "./notices.js";
import { START, placeOf } from "./places.js";
import { events, follow } from "./stream.js";
import { timeline } from "./timeline.js";
import { Transcript } from "./transcript.js";
import { button, statusBadge, topBar } from "./widgets.js";

function header(session, { fork, remove }) {
  const [status, usage] = [h("span"), h("span.usage")];
  const properties = { href: session.workflow_url, target: "_blank", rel: "noopener noreferrer" };
  const element = topBar(
    h(".heading", h("h1", titleOf(session)), h(".facts", status, h("span", session.agent_name), usage)),
    session.workflow_url && h("a.button.quiet.compact", properties, icon("external"), h("span", "Temporal")),
    button(".quiet.compact", "fork", "Fork", () => fork()),
    button(".quiet.compact", "trash", "Delete", remove),
  );
  const showUsage = whenChanged((counts) => {
    fill(usage, counts && totalTokens(counts));
    usage.title = counts ? tokenDetails(counts) : "";
  });
  return { element, showUsage, showStatus: whenChanged((now) => fill(status, statusBadge(now))) };
}

/** What a screen reader should say of an event. Reading out every token would drown it. */
function spoken({ type, request, status, error, answer }) {
  if (type === "approval" && request.status === "pending") return `${request.tool_name} needs approval.`;
  if (type !== "final") return null;
  return status in STATUS_NAMES ? `${STATUS_NAMES[status]}. ${error?.message ?? ""}` : shorten(answer, 1000);
}

export async function showChat(main, signal, id) {
  const session = await api.getSession(id, signal);
  const transcript = new Transcript(session);
  const stored = new Set(transcript.turns.values());
  const recalled = new Map();
  const redraw = paced(draw);
  const steering = new Set();
  let summary = session;
  let stoppedRun = null; // It goes on until its tools have finished.

  const chat = {
    async fork(at) {
      location.hash = placeOf((await api.control(id, "fork", { at })).id);
    },
    async remove() {
      const warning = `“${titleOf(session)}” will be stopped and erased. This cannot be undone.`;
      if (!(await confirmed("Delete this session?", warning, "Delete"))) return;
      location.replace(START);
      await api.deleteSession(id);
      await refreshAll();
    },
    recall(turn) {
      if (stored.has(turn) && !recalled.has(turn)) recalled.set(turn, recall(turn));
      return recalled.get(turn);
    },
  };

  async function recall(turn) {
    try {
      for await (const event of events({ id, turn_id: turn.id, follow: false }, signal))
        transcript.recall(event);
    } catch (error) {
      if (error.status !== 404) report(error); // The turns that a fork has copied have no events.
    }
    redraw();
  }

  const input = composer({
    async send(message) {
      if (message.steer) steering.add(message.id);
      await api.send(session.agent_name, id, message);
      conversation.toEnd();
      refreshSummary();
    },
    async stop() {
      const { runs } = transcript;
      if ((await api.control(id, "interrupt")).interrupted) stoppedRun = runs;
      redraw();
    },
    resume: () => api.control(id, "resume"),
  });

  const [waiting, queue] = [h(".cards"), h(".queue")];
  const working = h(".working", { "aria-hidden": true }, h("i"), h("i"), h("i"));
  const offline = h(".offline", { role: "status" });
  const showApprovals = keyed(waiting, (request) => approvalCard(request, input.focus));
  const queuedView = ({ task, turn_id: turnId }) => ({
    element: bubble(task, [icon("clock"), steering.has(turnId) ? "Joins at the next step" : "Queued"]),
  });
  const showQueue = keyed(queue, queuedView, (step) => step.turn_id);
  const showConnection = whenChanged((connected) =>
    fill(offline, !connected && [icon("spinner"), "Reconnecting"]),
  );
  const top = header(session, chat);
  const conversation = timeline(transcript.entries, chat, [waiting, working, queue]);

  function draw() {
    conversation.update();
    showApprovals([...transcript.approvals.values()]);
    showQueue(summary.queued.filter((step) => !transcript.turns.has(step.turn_id)));
    top.showUsage(summary.usage);
    const { status, runs } = transcript;
    working.hidden = status !== "running";
    top.showStatus(status === "running" && runs === stoppedRun ? "stopping" : status);
    input.update(status);
  }

  // No event tells of a queued message, or of the tokens of sub-agents and discarded replies.
  const refreshSummary = oneAtATime(async () => {
    summary = await api.getSummary(id, signal).catch(() => summary); // The stream reports an outage.
    redraw();
  });
  sessions.addEventListener("change", refreshSummary, { signal });

  document.title = `${titleOf(session)} · Perdure`;
  fill(main, top.element, conversation.element, h(".dock", offline, input.element));
  draw();
  input.focus();

  // New events can be about a sub-agent's earlier calls, so those must be known first.
  if (session.status !== "idle") await chat.recall(transcript.turn);
  for await (const event of follow(id, session.cursor, signal, showConnection)) {
    transcript.apply(event);
    redraw();
    const words = spoken(event);
    if (words) announce(words);
    if (["turn_started", "approval", "final"].includes(event.type)) refreshAll();
    if (event.step?.type === "task") refreshSummary();
  }
}
