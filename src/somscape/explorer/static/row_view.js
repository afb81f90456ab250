// The base of the map and the plot: frames rendered by Python, a camera, and an overlay canvas.

import { Camera } from "./camera.js";
import { h } from "./dom.js";
import { drawDots, drawPolygon, resetCanvas, THEMES } from "./drawing.js";

export class RowView extends EventTarget {
  camera = new Camera(() => this.#onCameraChange());
  rowCanvas = h("canvas.rows");
  overlay = h("canvas.overlay");
  /** The lasso or rectangle being drawn, in screen coordinates. */
  outline = null;
  /** The data position of the row that the tooltip or the table points at. */
  hoveredPosition = null;
  frame = null;
  /** True from `fitContent` until the user pans or zooms. */
  isFitted = true;

  #animationFrame = 0;
  #observer = new ResizeObserver(() => this.updateSize());

  /** `name` is "map" or "plot". Subclasses define `fitCamera` and `drawOverlay`. */
  constructor(connection, name, label) {
    super();
    Object.assign(this, { connection, name });
    const properties = { tabIndex: 0, "aria-label": label };
    this.element = h(`div.view.${name}`, properties, this.rowCanvas, this.overlay);
    this.#observer.observe(this.element);
    connection.frameHandlers[name] = (frame, bitmap) => this.showFrame(frame, bitmap);
    connection.on("connection", () => connection.isOpen && this.#sendViewport());
  }

  destroy() {
    this.#observer.disconnect();
    cancelAnimationFrame(this.#animationFrame);
  }

  get theme() {
    return THEMES[this.connection.state.style.theme];
  }

  /** Whether the frame on screen shows all rows of the current state. */
  get isCurrent() {
    const { hasPendingRequests, state } = this.connection;
    const { final, revision } = this.frame ?? {};
    return !hasPendingRequests && final === true && revision === state.revisions[this.name];
  }

  fitContent() {
    if (this.camera.width) this.fitCamera();
    this.isFitted = true;
  }

  updateSize() {
    const { clientWidth: width, clientHeight: height } = this.element;
    if (!width || !height || !this.connection.state.data) return;
    Object.assign(this.camera, { width, height });
    if (this.isFitted) this.fitContent();
    else this.camera.update({});
  }

  setHoveredPosition(position) {
    if (position !== this.hoveredPosition) this.requestRedraw();
    this.hoveredPosition = position;
  }

  requestRedraw() {
    this.#animationFrame ||= requestAnimationFrame(() => {
      this.#animationFrame = 0;
      if (!this.camera.width) return;
      const { camera, theme, hoveredPosition, outline } = this;
      const context = resetCanvas(this.overlay, camera.viewport);
      this.drawOverlay(context);
      if (hoveredPosition) {
        drawDots(context, [camera.toScreen(hoveredPosition)], 5, "transparent", theme.foreground);
      }
      if (outline) drawPolygon(context, outline, theme.accent);
    });
  }

  showFrame(frame, bitmap) {
    this.frame = frame;
    this.rowCanvas.getContext("bitmaprenderer").transferFromImageBitmap(bitmap);
    this.#positionFrame();
    const detail = { ...frame, isCurrent: this.isCurrent };
    this.element.dispatchEvent(new CustomEvent("frame", { detail, bubbles: true, composed: true }));
  }

  /** Return [left, top, width, height] of the last frame under the current camera. */
  getFrameBox() {
    const { x, y, x_scale: xScale, y_scale: yScale, width, height } = this.frame.viewport;
    const corner = this.camera.toScreen([x - width / 2 / xScale, y + height / 2 / yScale]);
    const zoom = [this.camera.xScale / xScale, this.camera.yScale / yScale];
    return [...corner, width * zoom[0], height * zoom[1]];
  }

  #positionFrame() {
    if (!this.frame) return;
    const [left, top, width, height] = this.getFrameBox().map((value) => `${value.toFixed(2)}px`);
    Object.assign(this.rowCanvas.style, { left, top, width, height });
  }

  #sendViewport() {
    if (!this.camera.width) return;
    const values = { view: this.name, ...this.camera.viewport };
    this.connection.sendCoalesced("set_viewport", values, this.name);
  }

  #onCameraChange() {
    this.isFitted = false;
    this.hoveredPosition = null;
    this.#sendViewport();
    this.#positionFrame();
    this.dispatchEvent(new Event("camera"));
    this.requestRedraw();
  }
}
