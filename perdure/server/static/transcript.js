// A session as a list of entries, folded from its stored steps and then from its events. No DOM here.

import { isBusy } from "./format.js";

const FINAL_ANSWER = "final_answer"; // A call that is shown as the answer that it gives.

function sum(a, b) {
  return a && b ? Object.fromEntries(Object.keys(a).map((name) => [name, a[name] + b[name]])) : (a ?? b);
}

export class Transcript {
  /** Each has a `kind`: message, reply, call, handoff or ending. */
  entries = [];
  /** By id: `{id, usage, ending}`. */
  turns = new Map();
  /** The requests that wait, by id. */
  approvals = new Map();
  /** The turn that started last. */
  turn = null;
  /** How often an event has started or resumed a turn. */
  runs = 0;
  #status;
  #calls = new Map();
  #draft = null;

  constructor({ steps, status, approvals, cursor }) {
    this.cursor = cursor;
    this.#status = isBusy(status) ? "running" : status;
    steps.forEach((step, index) => {
      this.#addStored(step);
      const following = steps[index + 1];
      if (following ? following.turn_id === step.turn_id : isBusy(status)) return;
      const answered = step.type === "final" && !step.model_message.interrupted;
      const unanswered = following ? "unanswered" : status;
      this.#end(this.turn, {
        status: answered && (following || status === "idle") ? "completed" : unanswered,
      });
    });
    for (const request of approvals) this.#setApproval(request);
  }

  get status() {
    return this.#status === "running" && this.approvals.size ? "waiting_approval" : this.#status;
  }

  /** Fold in the next event after `cursor`. */
  apply(event) {
    const { agent_name: agent, parent_call_id: parentId } = event;
    switch (event.type) {
      case "turn_started":
        this.#enter(event.turn_id);
        if (!event.resumed) this.#addMessage({ task: event.message }, false);
        this.#status = "running";
        this.runs += 1;
        return this.#reopen();
      case "text_delta":
        return void (this.#reply(agent).text += event.text);
      case "reasoning_delta":
        return void (this.#reply(agent).reasoning += event.text);
      case "step_reset":
        return this.#draft && Object.assign(this.#draft, { text: "", reasoning: "" });
      case "tool_call":
        if (!parentId) this.#closeReply();
        return this.#addCall(event.tool_call, agent, parentId);
      case "tool_progress":
        return this.#updateCall(event.call_id, { progress: event });
      case "tool_result":
        return this.#updateCall(event.result.tool_call_id, { result: event.result });
      case "approval":
        return this.#setApproval(event.request);
      case "transfer":
        return this.#add(
          { kind: "handoff", agent, target: event.target_agent, reason: event.reason },
          parentId,
        );
      case "step":
        return event.step.type === "task" ? this.#addMessage(event.step, true) : this.#finishStep(event.step);
      case "final":
        this.#closeReply();
        this.#status = ["interrupted", "failed"].includes(event.status) ? event.status : "idle";
        return this.#end(this.turn, event);
    }
  }

  /** Take from an event before `cursor` what steps do not hold: sub-agents, progress, decisions, endings. */
  recall(event) {
    if (parseInt(event.cursor) > parseInt(this.cursor)) return;
    if (event.type === "final") this.#end(this.turns.get(event.turn_id), event);
    else if (event.parent_call_id || ["tool_progress", "approval"].includes(event.type)) this.apply(event);
  }

  #addStored(step) {
    const steers = step.turn_id === this.turn?.id;
    this.#enter(step.turn_id);
    if (step.type === "task") return this.#addMessage(step, steers);
    const { agent_name: agent, model_message: message, tool_results: results = [] } = step;
    this.#finishStep(step, true);
    for (const call of message.tool_calls) if (call.name !== FINAL_ANSWER) this.#addCall(call, agent);
    for (const result of results) this.#updateCall(result.tool_call_id, { result });
    const transfer = results.find((result) => result.effects?.transfer_to);
    if (transfer && results.length === message.tool_calls.length) {
      const { reason } = this.#calls.get(transfer.tool_call_id).arguments;
      this.#add({ kind: "handoff", agent, target: transfer.effects.transfer_to, reason });
    }
  }

  /** The text of a step with calls has been shown before them, unless the step comes from the store. */
  #finishStep(step, withText = step.type === "final") {
    const { content: text, reasoning, interrupted: cut, usage } = step.model_message;
    if (withText && (text || reasoning)) {
      Object.assign(this.#reply(step.agent_name), { text, reasoning, cut, finish: step.finish_reason });
      this.turn.answer = text;
    }
    this.#closeReply();
    this.turn.usage = sum(this.turn.usage, usage);
  }

  #enter(id) {
    if (!this.turns.has(id)) this.turns.set(id, { id, usage: null, ending: null, answer: "" });
    this.turn = this.turns.get(id);
  }

  #add(fields, parentId) {
    const entry = { ...fields, turn: this.turn };
    const parent = this.#calls.get(parentId);
    if (parent) {
      parent.children.push(Object.assign(entry, { turn: parent.turn }));
    } else if (!parentId) {
      this.#reopen();
      this.entries.push(entry);
    }
    return entry;
  }

  #addMessage({ task: text, attachments = [] }, steers) {
    this.#add({ kind: "message", text, attachments, steers });
  }

  #reply(agent) {
    return (this.#draft ??= this.#add({ kind: "reply", agent, text: "", reasoning: "", live: true }));
  }

  #closeReply() {
    if (this.#draft) this.#draft.live = false;
    this.#draft = null;
  }

  #addCall(call, agent, parentId) {
    if (this.#calls.has(call.id)) return;
    this.#calls.set(call.id, this.#add({ kind: "call", ...call, agent, children: [] }, parentId));
  }

  #updateCall(id, fields) {
    if (this.#calls.has(id)) Object.assign(this.#calls.get(id), fields);
  }

  #setApproval(request) {
    if (request.status === "pending") this.approvals.set(request.id, request);
    else this.approvals.delete(request.id);
    this.#updateCall(request.call_id, { approval: request });
  }

  #end(turn, { status, error, usage }) {
    turn.ending ??= this.#add({ kind: "ending" });
    turn.usage = usage ?? turn.usage;
    Object.assign(turn.ending, { status, error });
  }

  /** A turn that goes on has not ended after all. */
  #reopen() {
    if (!this.turn.ending) return;
    this.entries.splice(this.entries.lastIndexOf(this.turn.ending), 1);
    this.turn.ending = null;
  }
}
