// Line icons, each one path on a grid of 16.

const CIRCLE = "M8 1.75a6.25 6.25 0 1 0 0 12.5a6.25 6.25 0 0 0 0-12.5";
const PATHS = {
  alert: `${CIRCLE}M8 5v3.5M8 11v.01`,
  check: "M3 8.5l3.2 3.2L13 4.5",
  chevron: "M6 3.5L10.5 8L6 12.5",
  clock: `${CIRCLE}M8 4.5V8l2.3 1.5`,
  copy: "M6 6h7.5v7.5H6zM10 3.5v-1H2.5V10h1",
  down: "M8 3v10M3.5 8.5L8 13l4.5-4.5",
  external: "M9.5 2.5h4v4M13.5 2.5L7.5 8.5M11.5 9.5v4h-9v-9h4",
  file: "M3.5 2h6l3 3v9h-9zM9 2v3.5h3.5",
  fork: "M8 14V9L3.5 4.5M8 9l4.5-4.5M3 7.5V4h3.5M13 7.5V4H9.5",
  handoff: "M2.5 8h11M9.5 4l4 4l-4 4",
  key: "M5.5 7.5a3 3 0 1 0 0 6a3 3 0 0 0 0-6M7.7 8.3L13 3M11 5l2 2",
  menu: "M2.5 4h11M2.5 8h11M2.5 12h11",
  pause: "M5.5 3.5v9M10.5 3.5v9",
  play: "M4.5 3l8.5 5l-8.5 5z",
  plus: "M8 3v10M3 8h10",
  shield: "M8 1.75l5.25 2V8c0 3-2.25 5.25-5.25 6.25C5 13.25 2.75 11 2.75 8V3.75zM5.8 8l1.6 1.6l2.9-3",
  spinner: "M8 2.25A5.75 5.75 0 1 1 2.25 8",
  stop: "M4 4h8v8H4z",
  theme: `${CIRCLE}M8 1.75v12.5M8 5.5l3-2.8M8 9l5-4.6M8 12.5l6-5.5`,
  trash: "M2.5 4.5h11M6 4.5v-2h4v2M4 4.5l.6 9h6.8l.6-9",
  up: "M8 13V3M3.5 7.5L8 3l4.5 4.5",
};

export function icon(name) {
  const [svg, path] = ["svg", "path"].map((tag) =>
    document.createElementNS("http://www.w3.org/2000/svg", tag),
  );
  svg.setAttribute("viewBox", "0 0 16 16");
  svg.setAttribute("aria-hidden", "true");
  svg.classList.add("icon", `icon-${name}`);
  path.setAttribute("d", PATHS[name]);
  svg.append(path);
  return svg;
}
