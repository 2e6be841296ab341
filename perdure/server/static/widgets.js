// Small parts that several views use.

import { fill, h } from "./dom.js";
import { STATUS_NAMES, count } from "./format.js";
import { icon } from "./icons.js";
import { announce, report } from "./notices.js";

const FIRST_CHARACTERS = 20_000;
const MORE_CHARACTERS = 100_000;

/** Wrap an event handler: it reports its errors, and ignores a second click while the first is at work. */
export function action(work) {
  let busy = false;
  return async (event) => {
    if (busy) return;
    busy = true;
    try {
      await work(event);
    } catch (error) {
      report(error);
    }
    busy = false;
  };
}

export function button(classes, iconName, label, work) {
  const content = [iconName && icon(iconName), h("span", label)];
  return h(`button${classes}`, { type: "button", onclick: action(work) }, content);
}

export function iconButton(iconName, label, work) {
  const properties = { type: "button", title: label, "aria-label": label, onclick: action(work) };
  return h("button.quiet.square", properties, icon(iconName));
}

/** Browsers offer the clipboard only over HTTPS and on localhost. */
export function copyButton(label, getText) {
  const element = iconButton("copy", label, async () => {
    await navigator.clipboard.writeText(getText());
    announce("Copied.");
    fill(element, icon("check"));
    setTimeout(() => fill(element, icon("copy")), 1500);
  });
  return navigator.clipboard && element;
}

export const statusBadge = (status) => h("span.status", { "data-status": status }, STATUS_NAMES[status]);

export function topBar(...content) {
  const menu = h("button.quiet.square.menu", { "aria-label": "Menu" }, icon("menu"));
  menu.setAttribute("popovertarget", "sidebar");
  return h("header.top-bar", menu, content);
}

export const emptyState = (iconName, title, ...text) =>
  h(".empty", icon(iconName), h("h2", title), h("p", ...text));

function download(content, name) {
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Text of any length. Only its start is laid out, until the user asks for more. */
export function longText(selector, text) {
  const body = h(selector, text.slice(0, FIRST_CHARACTERS));
  if (body.tagName === "PRE") body.tabIndex = 0; // It scrolls.
  if (text.length <= FIRST_CHARACTERS) return body;
  let shown = FIRST_CHARACTERS;
  const describe = () => `${count(Math.min(shown, text.length))} of ${count(text.length)} characters`;
  const extent = h("span", describe());
  const more = button(".small", null, "Show more", () => {
    body.append(text.slice(shown, (shown += MORE_CHARACTERS)));
    fill(extent, describe());
    more.disabled = shown >= text.length;
  });
  return [
    body,
    h(
      ".clipped",
      extent,
      more,
      button(".small", null, "Download", () => download(text, "text.txt")),
    ),
  ];
}

export function attachmentList(attachments) {
  const show = ({ data, media_type: type, name }) => {
    const base64 = data.replaceAll("-", "+").replaceAll("_", "/");
    if (type.startsWith("image/"))
      return h("img", { src: `data:${type};base64,${base64}`, alt: name ?? "Image" });
    const bytes = () => Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
    return button(".small", "file", name ?? "PDF", () => download(bytes(), name ?? "attachment.pdf"));
  };
  return attachments.length > 0 && h(".attachments", attachments.map(show));
}
