// The navigation: a new chat, the inbox and the sessions. On a narrow screen it is a drawer.

import { signOut, storedKey } from "./api.js";
import { fill, h, keyed, whenChanged } from "./dom.js";
import { age, titleOf } from "./format.js";
import { icon } from "./icons.js";
import { approvals, sessions } from "./listing.js";
import { INBOX, START, placeOf } from "./places.js";
import { switchTheme } from "./theme.js";
import { button, iconButton, statusBadge } from "./widgets.js";

function sessionRow({ id, agent_name: agent }) {
  const link = h("a.session", { href: placeOf(id) });
  const show = whenChanged((title, status, since) => {
    const facts = h("span.facts", h("span", agent), status !== "idle" && statusBadge(status));
    fill(link, h("span.title", title), h("span.age", since), facts);
  });
  return { element: h("li", link), update: (now) => show(titleOf(now), now.status, age(now.updated_at)) };
}

export function sidebar() {
  const [list, note, badge] = [h("ul", { "aria-label": "Sessions" }), h("p.note"), h("span.badge")];
  const more = button(".quiet.small", null, "Show more", () => sessions.showMore());
  const leave = iconButton("key", "Forget the key", signOut);
  const logo = h("img", { src: "console/icon.svg", alt: "" });
  const element = h(
    "nav",
    { id: "sidebar", popover: "auto", "aria-label": "Console" },
    h(".brand", logo, h("span", "Perdure"), leave, iconButton("theme", "Switch theme", switchTheme)),
    h("a.place", { href: START }, icon("plus"), "New chat"),
    h("a.place", { href: INBOX }, icon("shield"), "Approvals", badge),
    h(".label", "Sessions"),
    h(".sessions", list, note, more),
    h(".scrim"), // Not ::backdrop, which lets a tap through to the button behind it.
  );
  const showRows = keyed(list, sessionRow);

  function markCurrent() {
    for (const link of element.querySelectorAll("a")) {
      link.ariaCurrent = link.hash === (location.hash || START) ? "page" : null;
    }
  }

  sessions.watch(() => {
    showRows(sessions.items);
    fill(note, sessions.error?.message ?? (sessions.loaded && !sessions.items.length && "None yet."));
    more.hidden = !sessions.hasMore;
    leave.hidden = !storedKey();
    markCurrent();
  });
  approvals.watch(() => {
    fill(badge, approvals.items.length > 0 && `${approvals.items.length}${approvals.hasMore ? "+" : ""}`);
  });
  addEventListener("hashchange", markCurrent);
  element.addEventListener(
    "click",
    ({ target }) => target.closest("a, .scrim") && element.togglePopover(false),
  );
  return element;
}
