// The color legend: on the map, and in a saved image.

import {
  createSwatch,
  createTickLabels,
  formatGradient,
  formatInteger,
  formatPercent,
  h,
  setText,
  updateList,
} from "./dom.js";
import { FONT, PIN_COLOR } from "./drawing.js";
import { getSelectionMode } from "./mode.js";

const MIN_COLUMN_WIDTH_PX = 200;
const LINE_HEIGHT_PX = 18;

const getFootnote = ({ omitted, caption }) =>
  omitted ? `and ${formatInteger(omitted)} more` : caption;

export function createLegend(connection, mode) {
  const [title, ramp, ticks] = [h("summary"), h("div.ramp"), h("div.ticks")];
  const [entries, footnote] = [h("div"), h("p.hint")];
  const pinKey = h("p.hint.key", {}, createSwatch(PIN_COLOR), "Pinned landmark");

  function createEntry(category) {
    const onclick = (event) =>
      connection.send("select_category", { category, mode: getSelectionMode(event) });
    return h("button", { type: "button", onclick }, createSwatch(), h("span.label"), h("span"));
  }

  function updateEntry(entry, { label, color, fraction }) {
    entry.title = `Select the rows of ${label}`;
    entry.children[0].style.background = color;
    setText(entry.children[1], label);
    setText(entry.children[2], formatPercent(fraction));
  }

  connection.subscribe("legend", (legend) => {
    setText(title, legend.title);
    setText(footnote, getFootnote(legend));
    ramp.hidden = ticks.hidden = !legend.ramp.length;
    ramp.style.background = formatGradient(legend.ramp);
    ticks.replaceChildren(...createTickLabels(legend.ticks));
    updateList(entries, legend.entries, createEntry, updateEntry);
  });
  const updatePinKey = () =>
    (pinKey.hidden = !mode.isEditing || !connection.state.landmarks?.pinned.length);
  connection.subscribe("landmarks", updatePinKey);
  mode.subscribe(updatePinKey);
  const body = h("div.legend-body", {}, ramp, ticks, entries, footnote, pinKey);
  return h("details.legend.card", { open: true }, title, body);
}

/** Return a PNG of the map as it is shown, with the legend beside it. */
export function renderSnapshot(view) {
  const { title, entries, ramp, ticks } = view.connection.state.legend;
  const { width, height, pixel_ratio: pixelRatio } = view.camera.viewport;
  const canvas = new OffscreenCanvas(1, 1);
  const context = canvas.getContext("2d");
  context.font = `12px ${FONT}`;
  const labelWidths = entries.map(({ label }) => Math.ceil(context.measureText(label).width) + 44);
  const columnWidth = Math.max(MIN_COLUMN_WIDTH_PX, ...labelWidths);
  const lineCount = Math.max(Math.floor(height / LINE_HEIGHT_PX) - 4, 1);
  const columnCount = Math.max(Math.ceil(entries.length / lineCount), 1);
  canvas.width = (width + columnCount * columnWidth) * pixelRatio;
  canvas.height = height * pixelRatio;
  context.fillStyle = view.theme.background;
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.scale(pixelRatio, pixelRatio);
  context.drawImage(view.rowCanvas, ...view.getFrameBox());
  for (const layer of [view.graphCanvas, view.overlay]) {
    context.drawImage(layer, 0, 0, width, height);
  }

  const [left, innerWidth] = [width + 14, columnWidth - 28];
  const { foreground } = view.theme;
  Object.assign(context, { fillStyle: foreground, textBaseline: "middle" });
  context.font = `600 13px ${FONT}`;
  context.fillText(title, left, 22, innerWidth);
  context.font = `12px ${FONT}`;
  const footnote = getFootnote(view.connection.state.legend);
  context.fillText(footnote, left, ramp.length ? 80 : height - LINE_HEIGHT_PX, innerWidth);
  for (const { position, label } of ticks) {
    context.fillText(label, left + position * (innerWidth - context.measureText(label).width), 62);
  }
  entries.forEach(({ label, color }, i) => {
    const x = left + Math.floor(i / lineCount) * columnWidth;
    const y = 46 + (i % lineCount) * LINE_HEIGHT_PX;
    context.fillStyle = color;
    context.fillRect(x, y - 5, 10, 10);
    context.fillStyle = foreground;
    context.fillText(label, x + 16, y);
  });
  context.fillStyle = context.createLinearGradient(left, 0, left + innerWidth, 0);
  ramp.forEach((color, i) => context.fillStyle.addColorStop(i / (ramp.length - 1), color));
  if (ramp.length) context.fillRect(left, 38, innerWidth, 12);
  return canvas.convertToBlob();
}
