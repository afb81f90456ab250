// Drawing and dragging gates in the plot. Only the active gate can be dragged, so a pan never edits.

import { drawDots, drawLabels, drawPolygon, getCorners } from "./drawing.js";
import { clamp, formatPercent } from "./dom.js";
import { Gestures } from "./gestures.js";
import { getSelectionMode, TOOLS } from "./mode.js";

const HIT_RADIUS_PX = 7;
/** The position that Python takes for an open bound. */
const OPEN_POSITION = 1e6;

const isNear = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]) <= HIT_RADIUS_PX;

function containsPoint(polygon, [x, y]) {
  const crossings = polygon.filter(([x0, y0], i) => {
    const [x1, y1] = polygon.at(i - 1);
    return y0 > y !== y1 > y && x < x0 + ((y - y0) * (x1 - x0)) / (y1 - y0);
  });
  return crossings.length % 2 === 1;
}

/** A gate's `vertices` are a polygon's corners, or two opposite corners of a rectangle or range. */
export class GateGestures extends Gestures {
  /** The vertices of the polygon being drawn, in data coordinates. */
  #draftVertices = [];
  /** The gate being dragged, whose vertices are ahead of Python's. */
  #draggedGate = null;

  constructor(view, mode, tooltipParent) {
    super(view, mode, tooltipParent);
    view.drawGates = (context) => this.#drawGates(context);
    mode.subscribe(() => this.#setDraft([]));
  }

  cancelDrag() {
    const hasDraft = this.#draftVertices.length > 0;
    this.#setDraft([]);
    return super.cancelDrag() || hasDraft;
  }

  onHover(point) {
    if (this.#draftVertices.length) this.#setDraft(this.#draftVertices, point);
    const isOverHandle = point && this.mode.tool === "pointer" && this.#findHandle(point);
    this.view.overlay.classList.toggle("over-handle", Boolean(isOverHandle));
  }

  beginDrag(event, start) {
    const { tool } = this.mode;
    if (tool === "lasso") return super.beginDrag(event, start);
    if (tool === "polygon") {
      const addVertex = () => this.#addVertex(start);
      return { onClick: addVertex, onEnd: addVertex };
    }
    if (TOOLS[tool].drawsGate) return this.#beginBox(tool, start);
    const handle = this.#findHandle(start);
    if (handle) return this.#beginMove(start, handle);
    const gate = this.#gates.findLast((gate) => containsPoint(this.#toPolygon(gate), start));
    const values = { path: gate?.path, mode: getSelectionMode(event) };
    const onClick = () => gate && this.connection.send("select_gate", values);
    return { ...this.beginPan(start), onClick };
  }

  get #gates() {
    const gates = this.connection.state.plot?.gates.filter(({ vertices }) => vertices) ?? [];
    const dragged = this.#draggedGate;
    return gates.map((gate) => (gate.path === dragged?.path ? dragged : gate));
  }

  #toPolygon({ shape, vertices }) {
    const { camera } = this.view;
    const points = vertices.map((vertex) => camera.toScreen(vertex));
    if (shape === "polygon") return points;
    const [first, second] = points.map(([x, y]) => [
      clamp(x, -9, camera.width + 9),
      clamp(y, -9, camera.height + 9),
    ]);
    return getCorners(first, second);
  }

  /** Return the active gate and, for each vertex, which coordinates a drag from `point` moves. */
  #findHandle(point) {
    const gate = this.#gates.find(({ is_active, is_editable }) => is_active && is_editable);
    if (!gate) return null;
    const points = gate.vertices.map((vertex) => this.view.camera.toScreen(vertex));
    const isInside = containsPoint(this.#toPolygon(gate), point);
    let moves;
    if (gate.shape === "polygon") {
      const index = points.findIndex((vertex) => isNear(vertex, point));
      moves = points.map((_, i) => [i === index, i === index]);
    } else {
      const isWithin = (axis) =>
        Math.abs(point[axis] - (points[0][axis] + points[1][axis]) / 2) <=
        Math.abs(points[0][axis] - points[1][axis]) / 2 + HIT_RADIUS_PX;
      const isOnEdge = (vertex, axis) =>
        Math.abs(vertex[axis] - point[axis]) <= HIT_RADIUS_PX && isWithin(1 - axis);
      const first = [0, 1].map((axis) => isOnEdge(points[0], axis));
      moves = [first, [0, 1].map((axis) => !first[axis] && isOnEdge(points[1], axis))];
    }
    if (moves.flat().includes(true)) return { gate, moves };
    return isInside ? { gate, moves: points.map(() => [true, true]) } : null;
  }

  #beginMove(start, { gate, moves }) {
    const { view, connection } = this;
    const origin = view.camera.toData(start);
    const finish = async (type, values) => {
      connection.dropQueued("preview_gate");
      await connection.send(type, values);
      this.#draggedGate = null;
      view.requestRedraw();
    };
    return {
      onMove: (point) => {
        const offset = view.camera.toData(point).map((value, axis) => value - origin[axis]);
        const vertices = gate.vertices.map((vertex, i) =>
          vertex.map((value, axis) => value + (moves[i][axis] ? offset[axis] : 0)),
        );
        this.#draggedGate = { ...gate, vertices, fraction: null };
        connection.sendCoalesced("preview_gate", { shape: gate.shape, vertices });
        view.requestRedraw();
      },
      onEnd: () => finish("move_gate", { path: gate.path, vertices: this.#draggedGate.vertices }),
      onCancel: () => finish("preview_gate", {}),
    };
  }

  #beginBox(tool, start) {
    const [{ view, connection }, shape] = [this, "rectangle"];
    let vertices;
    return {
      onMove: (point) => {
        vertices = [start, point].map((corner) => view.camera.toData(corner));
        if (tool === "range") [vertices[0][1], vertices[1][1]] = [-OPEN_POSITION, OPEN_POSITION];
        view.outline = this.#toPolygon({ shape, vertices });
        connection.sendCoalesced("preview_gate", { shape, vertices });
      },
      onEnd: () => this.#addGate(shape, vertices),
      onCancel() {
        connection.dropQueued("preview_gate");
        connection.send("preview_gate");
      },
    };
  }

  /** Add a vertex, or close the polygon if `point` is on its first or last one. */
  #addVertex(point) {
    const [vertices, { camera }] = [this.#draftVertices, this.view];
    const ends = vertices.length ? [vertices[0], vertices.at(-1)] : [];
    const isOnEnd = ends.some((vertex) => isNear(camera.toScreen(vertex), point));
    if (isOnEnd && vertices.length > 2) this.#addGate("polygon", vertices);
    else this.#setDraft(isOnEnd ? vertices : [...vertices, camera.toData(point)], point);
  }

  #setDraft(vertices, pointer) {
    this.#draftVertices = vertices;
    const points = vertices.map((vertex) => this.view.camera.toScreen(vertex));
    this.view.outline = vertices.length ? [...points, pointer ?? points[0]] : null;
    this.view.requestRedraw();
  }

  #addGate(shape, vertices) {
    this.connection.dropQueued("preview_gate");
    this.connection.send("add_gate", { shape, vertices });
    this.mode.setTool("pointer");
  }

  #drawGates(context) {
    const { theme, camera } = this.view;
    const labels = this.#gates.map((gate) => {
      const polygon = this.#toPolygon(gate);
      drawPolygon(context, polygon, gate.is_active ? theme.accent : theme.foreground, "transparent");
      if (gate.is_active && gate.is_editable) {
        drawDots(context, polygon, 3, theme.background, theme.accent);
      }
      const [xs, ys] = [0, 1].map((axis) => polygon.map((point) => point[axis]));
      const x = clamp((Math.min(...xs) + Math.max(...xs)) / 2, 50, camera.width - 50);
      const text = gate.name + (gate.fraction === null ? "" : ` ${formatPercent(gate.fraction)}`);
      return { text, point: [x, clamp(Math.min(...ys), 24, camera.height)] };
    });
    drawLabels(context, labels, theme);
  }
}
