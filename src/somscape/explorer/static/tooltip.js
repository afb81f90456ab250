// The values of the row under a stationary pointer.

import { createSwatch, formatInteger, formatValue, h } from "./dom.js";

const DELAY_MS = 180;
const SEARCH_RADIUS_PX = 8;
const OFFSET_PX = 16;

export class Tooltip {
  element = h("div.tooltip.card", { role: "tooltip", hidden: true });
  #view;
  #timer = 0;

  constructor(view) {
    this.#view = view;
  }

  hide() {
    clearTimeout(this.#timer);
    this.#timer = 0;
    this.element.hidden = true;
    this.#view.setHoveredPosition(null);
  }

  schedule(point) {
    this.hide();
    this.#timer = setTimeout(() => this.#view.isCurrent && this.#show(point), DELAY_MS);
  }

  async #show(point) {
    const [view, timer, { element }] = [this.#view, this.#timer, this];
    const { camera } = view;
    const row = await view.connection.send("describe_nearest_row", {
      view: view.name,
      position: camera.toData(point),
      radii: [SEARCH_RADIUS_PX / camera.xScale, SEARCH_RADIUS_PX / camera.yScale],
    });
    if (!row || timer !== this.#timer) return;
    const createEntry = ([label, value]) =>
      h("div", {}, h("dt", {}, label), h("dd", {}, formatValue(value)));
    const location = `${row.sample} · row ${formatInteger(row.row)}`;
    element.replaceChildren(
      h("h3", {}, createSwatch(row.color), row.title),
      h("p.hint", {}, `${location} · novelty ${formatValue(row.novelty)}`),
      h("dl.text", {}, row.texts.map(createEntry)),
      h(row.values.length > 10 ? "dl.wide" : "dl", {}, row.values.map(createEntry)),
      h("p.hint", {}, row.omitted ? `and ${formatInteger(row.omitted)} more columns` : ""),
    );
    element.hidden = false;
    // The tooltip is positioned in the explorer, since it may be wider than its view.
    const bounds = element.offsetParent.getBoundingClientRect();
    const origin = view.overlay.getBoundingClientRect();
    const getOffset = (start, size, limit) =>
      Math.max(start + OFFSET_PX + size > limit ? start - OFFSET_PX - size : start + OFFSET_PX, 4);
    const [x, y] = [origin.x - bounds.x + point[0], origin.y - bounds.y + point[1]];
    element.style.left = `${getOffset(x, element.offsetWidth, bounds.width)}px`;
    element.style.top = `${getOffset(y, element.offsetHeight, bounds.height)}px`;
    view.setHoveredPosition(row.position);
  }
}
