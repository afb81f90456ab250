// Building elements and formatting numbers. Text only ever enters the page as text nodes.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

const ICON_PATHS = {
  pointer: "M5 3l14 7-6 2.5L10.5 19z",
  marquee: "M4 8V4h4M16 4h4v4M20 16v4h-4M8 20H4v-4M11 4h2M11 20h2M4 11v2M20 11v2",
  add: "M12 4a8 8 0 100 16 8 8 0 000-16M12 8.5v7M8.5 12h7",
  lasso:
    "M7 15c-2.4-1-4-2.9-4-5 0-3.3 4-6 9-6s9 2.7 9 6-4 6-9 6h-2M8.5 14a2 2 0 100 4 2 2 0 000-4M8 18c0 2-1.5 3-3 3",
  plus: "M12 5v14M5 12h14",
  minus: "M5 12h14",
  fit: "M4 9V4h5M15 4h5v5M20 15v5h-5M9 20H4v-5M12 10a2 2 0 100 4 2 2 0 000-4",
  undo: "M9 5L4 10l5 5M4 10h10a5 5 0 010 10h-3",
  redo: "M15 5l5 5-5 5M20 10H10a5 5 0 000 10h3",
  directory: "M3 6h6l2 2.5h10V19H3z",
  save: "M12 4v11M7.5 11l4.5 4.5 4.5-4.5M5 20h14",
  camera: "M3 8h4l2-3h6l2 3h4v11H3zM12 9.5a3.5 3.5 0 100 7 3.5 3.5 0 000-7",
  theme: "M20 14.5A8 8 0 019.5 4 8 8 0 1020 14.5",
  help: "M12 3a9 9 0 100 18 9 9 0 000-18M9.5 9.5a2.5 2.5 0 114 2c-1 .7-1.5 1.2-1.5 2M12 17v.01",
  panel: "M3 5h18v14H3zM15 5v14",
  play: "M7 4.5v15L19 12z",
  pause: "M8 5v14M16 5v14",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  trash: "M4 7h16M9 7V4h6v3M6.5 7l1 13h9l1-13",
  pin: "M9 4h6l-1 6 4 4H6l4-4zM12 14v7",
  edit: "M4 20l1-4L16 5l3 3L8 19zM14 7l3 3",
  back: "M14 6l-6 6 6 6",
  next: "M10 6l6 6-6 6",
  enter: "M6 4v10h12M14 10l4 4-4 4",
  rectangle: "M4 6h16v12H4z",
  polygon: "M4 10l8-6 8 5-2 11-11-2z",
  range: "M5 5v14M19 5v14M5 12h14",
  close: "M6 6l12 12M18 6L6 18",
};

/** Create an element from "tag.class.class", its properties or listeners, and its children. */
export function h(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(properties)) {
    if (key === "style") Object.assign(element.style, value);
    else if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (key === "role" || key.includes("-")) element.setAttribute(key, value);
    else element[key] = value;
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

export function createSvg(tag, attributes, ...children) {
  const element = document.createElementNS(SVG_NAMESPACE, tag);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.append(...children);
  return element;
}

export function createIcon(name) {
  const attributes = { class: "icon", viewBox: "0 0 24 24", "aria-hidden": true };
  return createSvg("svg", attributes, createSvg("path", { d: ICON_PATHS[name] }));
}

/** Draw histograms on one axis, each scaled to its peak. `series` maps CSS classes to counts. */
export function createHistogram(series) {
  const paths = Object.entries(series).map(([className, counts]) => {
    const peak = Math.max(...counts) || 1;
    const steps = counts.map((count, i) => `V${1 - count / peak}H${(i + 1) / counts.length}`);
    return createSvg("path", { class: className, d: `M0 1${steps.join("")}V1z` });
  });
  const attributes = { class: "histogram", viewBox: "0 0 1 1", preserveAspectRatio: "none" };
  return createSvg("svg", attributes, ...paths);
}

/** Create the labels of a horizontal axis. Each tick's `position` is from 0 to 1. */
export function createTickLabels(ticks) {
  return ticks.map(({ position, label }) => {
    const style = { left: `${100 * position}%`, translate: `${-100 * position}%` };
    return h("span", { style }, label);
  });
}

/** Set an element's text. Equal text is skipped, which avoids a reflow. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Show one child per item. Children are reused, so that an update keeps clicks and the caret. */
export function updateList(list, items, createChild, updateChild) {
  while (list.children.length > items.length) list.lastChild.remove();
  items.forEach((item, i) =>
    updateChild(list.children[i] ?? list.appendChild(createChild(i)), item, i),
  );
}

export const createSwatch = (color) => h("span.swatch", { style: { background: color } });

export const formatGradient = (colors) => `linear-gradient(to right, ${colors.join(", ")})`;

export const formatInteger = (value) => value.toLocaleString("en-US");

export const formatCount = (count, noun) =>
  `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;

/** Format a number to three significant digits. Text is returned unchanged. */
export function formatValue(value) {
  if (typeof value !== "number") return value ?? "–";
  const magnitude = Math.abs(value);
  if (magnitude >= 1e15 || (magnitude > 0 && magnitude < 1e-4)) return value.toExponential(1);
  if (magnitude >= 1000) return formatInteger(Math.round(value));
  return String(Number(value.toPrecision(3)));
}

export function formatPercent(fraction) {
  if (fraction > 0 && fraction < 1e-4) return "<0.01%";
  return `${(100 * fraction).toFixed(fraction > 0 && fraction < 0.001 ? 2 : 1)}%`;
}

export const clamp = (value, minimum, maximum) => Math.min(Math.max(value, minimum), maximum);
