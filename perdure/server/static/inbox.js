// The calls that wait for this user's decision, from all sessions.

import { approvalCard } from "./approval.js";
import { fill, h, keyed } from "./dom.js";
import { moment, titleOf } from "./format.js";
import { approvals, sessions } from "./listing.js";
import { placeOf } from "./places.js";
import { button, emptyState, topBar } from "./widgets.js";

/** The holder of a role also decides for other users, whose sessions it cannot open. */
function origin({ session_id: id, user_id: user, role, requested_at: time }) {
  const known = sessions.items.find((session) => session.id === id && session.status === "waiting_approval");
  const link = (known || !role) && h("a", { href: placeOf(id) }, known ? titleOf(known) : "Open the session");
  return [link, user && h("span", `For ${user}`), h("span", moment(time))];
}

export async function showInbox(main, signal) {
  document.title = "Approvals · Perdure";
  await sessions.refresh();
  signal.throwIfAborted();
  const title = h("h1", { tabIndex: -1 }, "Approvals");
  const cards = h(".cards");
  const empty = emptyState("shield", "Nothing is waiting", "Tool calls that need your decision appear here.");
  const more = button(".small.earlier", null, "Show more", () => approvals.showMore());
  const showCards = keyed(cards, (request) => approvalCard(request, () => title.focus(), origin(request)));
  fill(main, topBar(h(".heading", title)), h(".scroller", h(".column", cards, empty, more)));
  title.focus();
  approvals.watch(() => {
    showCards(approvals.items);
    empty.hidden = !approvals.loaded || approvals.items.length > 0;
    more.hidden = !approvals.hasMore;
  }, signal);
}
