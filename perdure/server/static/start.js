// A new chat: pick an agent and write the first message.

import * as api from "./api.js";
import { composer } from "./composer.js";
import { fill, h } from "./dom.js";
import { placeOf } from "./places.js";
import { emptyState, topBar } from "./widgets.js";

const LAST_AGENT = api.storageName("agent");
const RETRY_MS = 3000;

function choice({ name, description, tools }, checked) {
  return h(
    "label.agent",
    h("input", { type: "radio", name: "agent", value: name, checked }),
    h("strong", name),
    description && h("span", description),
    tools.length > 0 && h("small", tools.join(", ")),
  );
}

export async function showStart(main, signal) {
  document.title = "Perdure";
  const bar = topBar(h(".heading", h("h1", "New chat")));
  let agents;
  while (!(agents = await api.get("agents", { signal })).length) {
    const advice = [
      "Start a worker with ",
      h("code", "perdure worker MODULE:ATTR"),
      " and its agents appear here.",
    ];
    if (!bar.isConnected) fill(main, bar, emptyState("clock", "No agents yet", advice));
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }

  const chosen = agents.find(({ name }) => name === sessionStorage.getItem(LAST_AGENT)) ?? agents[0];
  const picker = h(
    "fieldset.agents",
    h("legend", "Choose an agent"),
    agents.map((each) => choice(each, each === chosen)),
  );
  const input = composer({
    async send(message) {
      const agent = picker.querySelector(":checked").value;
      sessionStorage.setItem(LAST_AGENT, agent);
      const { session_id: id } = await api.send(agent, null, message);
      if (!signal.aborted) location.hash = placeOf(id);
    },
  });
  fill(main, bar, h(".scroller", h(".column.start", picker, input.element)));
  input.focus();
}
