// Shows the view that the URL names, and keeps the lists fresh.

import { showChat } from "./chat.js";
import { fill, h } from "./dom.js";
import { showInbox } from "./inbox.js";
import { refreshAll } from "./listing.js";
import { INBOX, openSessionId } from "./places.js";
import { sidebar } from "./sidebar.js";
import { showStart } from "./start.js";
import { applyTheme } from "./theme.js";
import { button, emptyState, topBar } from "./widgets.js";

const POLL_MS = 5000;

const main = h("main", { tabIndex: -1 });
let visit = new AbortController();

async function navigate() {
  visit.abort();
  const { signal } = (visit = new AbortController());
  const id = openSessionId();
  fill(main, topBar());
  refreshAll();
  try {
    if (id) await showChat(main, signal, id);
    else await (location.hash === INBOX ? showInbox : showStart)(main, signal);
  } catch (error) {
    if (signal.aborted) return;
    const problem = emptyState(
      "alert",
      error.status === 404 ? "Not found" : "This did not load",
      error.message,
    );
    problem.append(button("", null, "Try again", () => void navigate()));
    fill(main, topBar(), Object.assign(problem, { role: "alert" }));
  }
}

const poll = () => document.hidden || refreshAll();
const skip = button(".skip", null, "Skip to the content", () =>
  (main.querySelector(".composer textarea") ?? main).focus(),
);

applyTheme();
document.body.prepend(skip, sidebar(), main);
addEventListener("hashchange", navigate);
document.addEventListener("visibilitychange", poll);
setInterval(poll, POLL_MS);
navigate();
