// Pointer handling for landmarks, which is active only while the map is being edited.

import { createGestureId } from "./controls.js";
import { getCorners } from "./drawing.js";
import { Gestures } from "./gestures.js";

export class MapGestures extends Gestures {
  constructor(view, mode, tooltipParent) {
    super(view, mode, tooltipParent);
    view.overlay.ondblclick = (event) => {
      const { ids, clusters } = this.connection.state.landmarks;
      const index = ids.indexOf(view.findLandmark(this.getPoint(event)));
      if (index >= 0) view.selectLandmarks(ids.filter((_, i) => clusters[i] === clusters[index]));
    };
  }

  onHover(point) {
    const { view } = this;
    const id = point && this.mode.tool === "pointer" ? view.findLandmark(point) : null;
    if (id === view.hoveredId) return;
    view.hoveredId = id;
    view.overlay.classList.toggle("over-handle", id !== null);
    view.requestRedraw();
  }

  beginDrag(event, start) {
    const { view, mode, connection } = this;
    if (!mode.isEditing || mode.tool === "lasso") return super.beginDrag(event, start);
    if (mode.tool === "add") {
      const position = view.camera.toData(start);
      const onClick = () => connection.send("add_landmark", { position });
      return { ...this.beginPan(start), onClick };
    }
    const id = view.findLandmark(start);
    if (mode.tool === "marquee" || event.shiftKey) {
      return this.#beginMarquee(start, id, event.shiftKey ? [...view.selectedIds] : []);
    }
    if (id !== null) return this.#beginMove(start, id);
    return { ...this.beginPan(start), onClick: () => view.selectLandmarks([]) };
  }

  #beginMove(start, grabbedId) {
    const { view, connection } = this;
    if (!view.selectedIds.has(grabbedId)) view.selectLandmarks([grabbedId]);
    const ids = view.ids.filter((id) => view.selectedIds.has(id));
    const origins = view.positions.filter((_, i) => view.selectedIds.has(view.ids[i]));
    const [x0, y0] = view.camera.toData(start);
    const gesture = createGestureId();
    let positions;
    const finish = async (type, values) => {
      connection.dropQueued("move_landmarks");
      await connection.send(type, values);
      if (!this.drag?.movesLandmarks || !this.drag.hasMoved) view.setDraggedPositions(new Map());
    };
    return {
      movesLandmarks: true,
      onMove: (point) => {
        const [x, y] = view.camera.toData(point);
        positions = origins.map((origin) => [origin[0] + x - x0, origin[1] + y - y0]);
        view.setDraggedPositions(new Map(ids.map((id, i) => [id, positions[i]])));
        connection.sendCoalesced("move_landmarks", { ids, positions, gesture, dragging: true });
      },
      onEnd: () => finish("move_landmarks", { ids, positions, gesture }),
      onCancel: () => finish("cancel_gesture", { gesture }),
    };
  }

  #beginMarquee([x0, y0], clickedId, initialIds) {
    const { view } = this;
    return {
      onMove: ([x1, y1]) => {
        view.outline = getCorners([x0, y0], [x1, y1]);
        const enclosedIds = view.positions.flatMap((position, i) => {
          const [x, y] = view.camera.toScreen(position);
          return (x - x0) * (x - x1) <= 0 && (y - y0) * (y - y1) <= 0 ? [view.ids[i]] : [];
        });
        view.selectLandmarks([...initialIds, ...enclosedIds]);
      },
      onEnd: () => this.mode.setTool("pointer"),
      onCancel: () => view.selectLandmarks(initialIds),
      onClick: () => {
        const clickedIds = new Set(clickedId === null ? [] : [clickedId]);
        view.selectLandmarks(new Set(initialIds).symmetricDifference(clickedIds));
      },
    };
  }
}
