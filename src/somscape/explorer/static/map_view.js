// The map: the rendered rows, and over them the landmarks, edges and labels.

import { clamp, h } from "./dom.js";
import { drawDots, drawEdges, drawLabels, PIN_COLOR, resetCanvas } from "./drawing.js";
import { RowView } from "./row_view.js";

const MAX_HIT_RADIUS_PX = 7;
const LEGEND_WIDTH_PX = 180;
const MARGIN_PX = 56;

export class MapView extends RowView {
  /** The landmarks and edges, which are slow to draw and so are redrawn only when they change. */
  graphCanvas = h("canvas.graph");
  selectedIds = new Set();
  hoveredId = null;

  #mode;
  /** By id, the positions of the dragged landmarks, which are ahead of Python's. */
  #draggedPositions = new Map();
  #isGraphStale = true;

  constructor(connection, mode) {
    super(connection, "map", "Map");
    this.#mode = mode;
    this.overlay.before(this.graphCanvas);
    this.addEventListener("camera", () => this.#invalidateGraph());
    mode.addEventListener("change", () => {
      if (!mode.isEditing) this.selectLandmarks([]);
      this.#invalidateGraph();
    });

    let dataId;
    connection.subscribe(["data", "viewport"], ({ id }, viewport) => {
      if (id === dataId) return;
      // A reloaded page continues at its last viewport.
      this.isFitted = dataId !== undefined || !viewport;
      if (!this.isFitted) {
        const { x, y, x_scale: xScale, y_scale: yScale } = viewport;
        Object.assign(this.camera, { x, y, xScale, yScale });
      }
      dataId = id;
      this.updateSize();
    });
    connection.subscribe("landmarks", ({ ids, positions }) => {
      this.selectLandmarks(ids.filter((id) => this.selectedIds.has(id)));
      const canFollow = this.isFitted && !this.#draggedPositions.size;
      const isMoving = connection.state.training.layout_running;
      if (canFollow && (isMoving || !positions.every((xy) => this.#isVisible(xy)))) {
        this.fitContent();
      }
    });
    connection.subscribe(["edges", "style"], () => this.#invalidateGraph());
    connection.subscribe(["training", "landmarks", "labels"], (training) => {
      if (training.layout_running || !this.#draggedPositions.size) this.#invalidateGraph();
    });
  }

  get ids() {
    return this.connection.state.landmarks?.ids ?? [];
  }

  get positions() {
    const { positions = [] } = this.connection.state.landmarks ?? {};
    if (!this.#draggedPositions.size) return positions;
    return this.ids.map((id, i) => this.#draggedPositions.get(id) ?? positions[i]);
  }

  get showsLandmarks() {
    return this.#mode.isEditing && this.connection.state.style?.landmarks;
  }

  fitCamera() {
    const { width, height } = this.camera;
    const legendWidth = width > 4 * LEGEND_WIDTH_PX ? LEGEND_WIDTH_PX : 0;
    const [[left, right], [bottom, top]] = [0, 1].map((axis) => {
      const values = this.positions.map((position) => position[axis]);
      return [Math.min(...values) - 1, Math.max(...values) + 1];
    });
    const removeMargins = (size) => Math.max(size - 2 * MARGIN_PX, size / 2);
    const scale = Math.min(
      removeMargins(width - legendWidth) / (right - left),
      removeMargins(height + MARGIN_PX) / (top - bottom),
    );
    const [x, y] = [(left + right) / 2 + legendWidth / 2 / scale, (bottom + top) / 2];
    this.camera.update({ x, y, xScale: scale, yScale: scale });
  }

  selectLandmarks(ids) {
    this.selectedIds = new Set(ids);
    this.dispatchEvent(new Event("select"));
    this.requestRedraw();
  }

  /**
   * Take the positions of the dragged landmarks, or an empty map when the drag ends. They are
   * drawn with the next frame: painting in between lowers the frame rate without a GPU.
   */
  setDraggedPositions(positions) {
    const hasChanged = positions.size !== this.#draggedPositions.size;
    this.#isGraphStale ||= hasChanged || this.connection.state.style.edges;
    this.#draggedPositions = positions;
    if (!positions.size) this.requestRedraw();
  }

  /** Return the id of the visible landmark at a screen position, or null. */
  findLandmark([x, y]) {
    if (!this.showsLandmarks) return null;
    let [nearestId, minDistance] = [null, Math.min(MAX_HIT_RADIUS_PX, this.#radius + 3)];
    this.positions.forEach((position, i) => {
      const point = this.camera.toScreen(position);
      const distance = Math.hypot(point[0] - x, point[1] - y);
      if (distance < minDistance) [nearestId, minDistance] = [this.ids[i], distance];
    });
    return nearestId;
  }

  showFrame(frame, bitmap) {
    if (this.#draggedPositions.size) this.requestRedraw();
    super.showFrame(frame, bitmap);
  }

  drawOverlay(context) {
    const { style, edges, labels, landmarks } = this.connection.state;
    const [{ theme, ids }, radius] = [this, this.#radius];
    const { foreground, background, accent } = theme;
    const points = this.positions.map((position) => this.camera.toScreen(position));
    const getPoints = (idSet) => points.filter((_, i) => idSet.has(ids[i]));
    if (this.#isGraphStale) {
      this.#isGraphStale = false;
      const graphContext = resetCanvas(this.graphCanvas, this.camera.viewport);
      if (style.edges && this.#mode.isEditing) drawEdges(graphContext, points, edges, theme);
      if (this.showsLandmarks) {
        const stationary = points.filter((_, i) => !this.#draggedPositions.has(ids[i]));
        drawDots(graphContext, stationary, radius, `${foreground}b0`, `${background}90`);
      }
    }
    if (this.showsLandmarks) {
      drawDots(context, getPoints(this.selectedIds), radius + 1.5, accent, background);
      drawDots(context, getPoints(new Set([this.hoveredId])), radius + 3, accent, background);
      drawDots(context, getPoints(new Set(landmarks.pinned)), radius, PIN_COLOR, background);
    }
    if (style.labels) {
      const placedLabels = labels.map(({ text, landmark }) => ({ text, point: points[landmark] }));
      drawLabels(context, placedLabels, theme);
    }
  }

  get #radius() {
    return clamp(Math.round(this.camera.xScale / 2) / 4, 1.25, 5);
  }

  #isVisible(position) {
    const [x, y] = this.camera.toScreen(position);
    return x >= 0 && y >= 0 && x <= this.camera.width && y <= this.camera.height;
  }

  #invalidateGraph() {
    this.#isGraphStale = true;
    this.requestRedraw();
  }
}
