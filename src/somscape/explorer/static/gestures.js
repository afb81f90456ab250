// Pointer handling that the map and the plot share: drags, the wheel, panning and the lasso.

import { getSelectionMode } from "./mode.js";
import { Tooltip } from "./tooltip.js";

const DRAG_THRESHOLD_PX = 3;
const MAX_LASSO_VERTICES = 2000;

export class Gestures {
  /** The drag in progress: an object with any of `onMove`, `onEnd`, `onClick` and `onCancel`. */
  drag = null;

  constructor(view, mode, tooltipParent) {
    Object.assign(this, { view, mode, connection: view.connection });
    const { overlay, camera } = view;
    const tooltip = new Tooltip(view);
    tooltipParent.append(tooltip.element);
    mode.subscribe(() => (view.element.dataset.tool = mode.tool));

    overlay.onpointerdown = (event) => {
      if (this.drag || !this.connection.state.data) return;
      overlay.setPointerCapture(event.pointerId);
      tooltip.hide();
      const start = this.getPoint(event);
      const handlers = event.button === 0 ? this.beginDrag(event, start) : this.beginPan(start);
      this.drag = { ...handlers, start, pointerId: event.pointerId };
    };
    overlay.onpointermove = (event) => {
      const [{ drag }, point] = [this, this.getPoint(event)];
      if (!drag) {
        this.onHover(point);
        tooltip.schedule(point);
      } else if (drag.pointerId === event.pointerId) {
        const distance = Math.hypot(point[0] - drag.start[0], point[1] - drag.start[1]);
        drag.hasMoved ||= distance > DRAG_THRESHOLD_PX;
        if (drag.hasMoved) drag.onMove?.(point);
        if (view.outline) view.requestRedraw();
      }
    };
    overlay.onlostpointercapture = ({ pointerId }) => {
      if (this.drag?.pointerId !== pointerId) return;
      this.#finishDrag(this.drag.hasMoved ? this.drag.onEnd : this.drag.onClick);
    };
    overlay.onpointerleave = () => {
      tooltip.hide();
      this.onHover(null);
    };
    overlay.oncontextmenu = (event) => {
      event.preventDefault();
      event.stopPropagation();
    };
    const onWheel = (event) => {
      // In a notebook the wheel scrolls the page until the explorer has the focus.
      if (overlay.getRootNode().host.matches(".embedded:not(:focus-within)")) return;
      event.preventDefault();
      tooltip.hide();
      const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
      camera.zoom(Math.exp(-pixels * (event.ctrlKey ? 0.01 : 0.002)), this.getPoint(event));
    };
    overlay.addEventListener("wheel", onWheel, { passive: false });
  }

  getPoint(event) {
    const { left, top } = this.view.overlay.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  }

  /** Abandon the drag in progress. Return whether there was one. */
  cancelDrag() {
    const { drag } = this;
    if (drag) this.#finishDrag(drag.hasMoved ? drag.onCancel : undefined);
    return Boolean(drag);
  }

  /** Called with the pointer's position between drags, or null when it leaves the view. */
  onHover() {}

  beginDrag(event, start) {
    const isLasso = this.mode.tool === "lasso";
    return isLasso ? this.#beginLasso(start, getSelectionMode(event)) : this.beginPan(start);
  }

  beginPan(start) {
    let previous = start;
    return {
      onMove: (point) => {
        this.view.camera.pan(point[0] - previous[0], point[1] - previous[1]);
        previous = point;
      },
    };
  }

  #beginLasso(start, mode) {
    const { view, connection } = this;
    let vertices = [view.camera.toData(start)];
    return {
      onMove: (point) => {
        if (vertices.length === MAX_LASSO_VERTICES) vertices = vertices.filter((_, i) => i % 2);
        vertices.push(view.camera.toData(point));
        view.outline = vertices.map((vertex) => view.camera.toScreen(vertex));
      },
      onEnd: () =>
        vertices.length > 2 &&
        connection.send("select_polygon", { view: view.name, vertices, mode }),
      onClick: () => mode === "new" && connection.send("clear_selection"),
    };
  }

  #finishDrag(callback) {
    this.drag = this.view.outline = null;
    callback?.();
    this.view.requestRedraw();
  }
}
