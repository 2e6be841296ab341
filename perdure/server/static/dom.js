// Building nodes. A string always becomes a text node, never markup.

/** `h("a.row.wide", {href}, ...children)`. The properties are optional; those with a dash are attributes. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) {
      if (name.includes("-")) element.setAttribute(name, value);
      else element[name] = value;
    }
  }
  return fill(element, ...children);
}

/** Replace an element's children. Arrays are flattened and falsy values left out. */
export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

/** Returns a function that shows a list in `parent`. Rows that stay keep their nodes, and so the focus. */
export function keyed(parent, create, keyOf = (item) => item.id) {
  let views = new Map();
  return (items) => {
    const kept = new Map(items.map((item) => [keyOf(item), views.get(keyOf(item)) ?? create(item)]));
    for (const [key, view] of views) if (!kept.has(key)) view.element.remove();
    views = kept;
    let place = parent.firstChild;
    for (const item of items) {
      const { element, update } = views.get(keyOf(item));
      if (element === place) place = place.nextSibling;
      else parent.insertBefore(element, place);
      update?.(item);
    }
  };
}

/** Returns a function that runs `draw` only when its arguments differ from the last ones. */
export function whenChanged(draw) {
  let last;
  return (...values) => {
    if (last?.every((value, index) => value === values[index])) return;
    last = values;
    draw(...values);
  };
}

/** Returns a function that asks for `draw` on a coming frame. A slow draw waits longer, to leave time for input. */
export function paced(draw) {
  let asked = false;
  let notBefore = 0;
  const frame = () => {
    const start = performance.now();
    if (start < notBefore) return requestAnimationFrame(frame);
    asked = false;
    draw();
    notBefore = start + Math.min(4 * (performance.now() - start), 500);
  };
  return () => {
    if (!asked) requestAnimationFrame(frame);
    asked = true;
  };
}
