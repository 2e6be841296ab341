// The scrolling part of a chat. It holds only the latest entries, and follows them until the user scrolls up.

import { h, keyed } from "./dom.js";
import { viewOf } from "./entries.js";
import { button, iconButton } from "./widgets.js";

const WINDOW = 80;
const NEAR_PIXELS = 40;

/** `footer` comes after the entries. */
export function timeline(entries, chat, footer) {
  let first = Math.max(0, entries.length - WINDOW);
  let following = true;
  let lastTop = 0;

  const list = h(".entries");
  const showEntries = keyed(
    list,
    (entry) => viewOf(entry, chat),
    (entry) => entry,
  );
  const earlier = button(".small.earlier", null, "Show earlier", () => {
    const fromEnd = scroller.scrollHeight - scroller.scrollTop;
    [first, following] = [Math.max(0, first - WINDOW), false];
    update();
    scroller.scrollTop = scroller.scrollHeight - fromEnd;
    if (earlier.hidden) scroller.focus();
  });
  const latest = iconButton("down", "Go to the latest", () => {
    toEnd();
    scroller.focus();
  });
  const column = h(".column", earlier, list, footer);
  const scroller = h(
    "section.scroller",
    { tabIndex: 0, "aria-label": "Conversation", onscroll: noteScroll },
    column,
  );

  function noteScroll() {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    const atEnd = scrollHeight - scrollTop - clientHeight < NEAR_PIXELS;
    following = atEnd || (following && scrollTop >= lastTop);
    lastTop = scrollTop;
    latest.hidden = following;
  }

  function toEnd() {
    following = latest.hidden = true;
    scroller.scrollTop = scroller.scrollHeight;
    lastTop = scroller.scrollTop;
  }

  function update() {
    if (following && entries.length - first > 2 * WINDOW) first = entries.length - WINDOW;
    earlier.hidden = first === 0;
    showEntries(entries.slice(first));
  }

  // Opening something is a wish to read it, not to be carried past it.
  column.addEventListener("click", ({ target }) => {
    if (target.closest("details:not([open]) > summary")) following = false;
  });
  const resizes = new ResizeObserver(() => (following ? toEnd() : noteScroll()));
  for (const part of [column, scroller]) resizes.observe(part);
  latest.classList.add("latest");
  return { element: h(".timeline", scroller, latest), update, toEnd };
}
