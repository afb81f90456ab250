// What the pointer does: the active tool, and whether landmarks may be edited.

export const TOOLS = {
  pointer: { key: "V", label: "Move", help: "Drag to pan. Rest the pointer to read a row." },
  lasso: { key: "L", label: "Lasso rows", help: "Draw around rows. Shift adds, Alt removes." },
  marquee: {
    key: "R",
    label: "Pick landmarks",
    help: "Drag a rectangle around landmarks.",
    editsMap: true,
  },
  add: {
    key: "A",
    label: "Add a landmark",
    help: "Click where the map needs more detail.",
    editsMap: true,
  },
  rectangle: { label: "Rectangle gate", help: "Drag a rectangle in the plot.", drawsGate: true },
  polygon: {
    label: "Polygon gate",
    help: "Click each corner in the plot, and then the first one again.",
    drawsGate: true,
  },
  range: { label: "Range gate", help: "Drag along the X axis in the plot.", drawsGate: true },
};

export class Mode extends EventTarget {
  tool = "pointer";
  isEditing = false;

  get help() {
    const canDrag = this.isEditing && this.tool === "pointer";
    return canDrag ? "Drag a landmark to move it, or the map to pan." : TOOLS[this.tool].help;
  }

  setTool(tool) {
    this.tool = tool;
    this.isEditing ||= Boolean(TOOLS[tool].editsMap);
    this.dispatchEvent(new Event("change"));
  }

  setEditing(isEditing) {
    this.isEditing = isEditing;
    this.setTool("pointer");
  }

  /** Call `listener` now and after every change. */
  subscribe(listener) {
    this.addEventListener("change", listener);
    listener();
  }
}

/** Return how a click or lasso combines with the selected rows. */
export const getSelectionMode = (event) =>
  event.shiftKey ? "add" : event.altKey ? "remove" : "new";
