// Keyboard shortcuts, and returning the focus to the map so that they keep working.

import { TOOLS } from "./mode.js";

const TEXT_INPUT = "input:is([type=text], [type=number], [type=search])";

function getShortcuts(event, actions) {
  if (event.ctrlKey || event.metaKey) {
    return { z: event.shiftKey ? actions.redo : actions.undo, y: actions.redo };
  }
  const toolKeys = Object.entries(TOOLS).map(([tool, { key }]) => [
    key?.toLowerCase(),
    () => actions.setTool(tool),
  ]);
  return {
    ...Object.fromEntries(toolKeys),
    arrowleft: () => actions.pan(1, 0),
    arrowright: () => actions.pan(-1, 0),
    arrowup: () => actions.pan(0, 1),
    arrowdown: () => actions.pan(0, -1),
    "+": actions.zoomIn,
    "=": actions.zoomIn,
    "-": actions.zoomOut,
    f: actions.fitViews,
    e: actions.toggleEditing,
    d: actions.duplicateLandmarks,
    p: actions.pinLandmarks,
    h: actions.toggleLandmarks,
    delete: actions.removeLandmarks,
    backspace: actions.removeLandmarks,
    escape: actions.cancel,
    " ": actions.toggleTraining,
    "?": actions.showHelp,
  };
}

/** Install the listeners on `app`, and return the one for "keydown". */
export function installShortcuts(app, connection, actions) {
  function onKeyDown(event) {
    const { target, key } = event;
    if (target.closest("dialog") || !connection.isOpen || event.altKey || event.isComposing) return;
    if (target.matches(TEXT_INPUT)) {
      if (key === "Escape") target.value = target.defaultValue;
      if (key === "Escape" || (key === "Enter" && !target.form)) actions.focusMap();
      return;
    }
    // A control that was reached by keyboard keeps its own keys.
    const isModified = event.ctrlKey || event.metaKey;
    if (target.matches("select") && !isModified) return;
    if (target.matches("button, input, summary") && /^( |Arrow.*)$/.test(key)) return;
    const action = getShortcuts(event, actions)[key.toLowerCase()];
    if (!action) return;
    event.preventDefault();
    event.stopPropagation();
    action();
  }

  let lastInputDevice;
  function releaseFocus({ type }) {
    const focused = app.getRootNode().activeElement;
    const selector = type === "change" ? "select:not([size])" : "button, input, summary";
    const isControl = focused?.matches(selector) && !focused.matches(TEXT_INPUT);
    if (isControl && lastInputDevice === "pointer" && !focused.closest("dialog")) {
      actions.focusMap();
    }
  }
  app.addEventListener("pointerdown", () => (lastInputDevice = "pointer"), true);
  app.addEventListener("keydown", () => (lastInputDevice = "keyboard"), true);
  app.addEventListener("click", releaseFocus);
  app.addEventListener("change", releaseFocus);
  app.addEventListener("submit", ({ target }) => target.closest("dialog") || actions.focusMap());
  app.addEventListener("close", actions.focusMap, true);
  app.addEventListener("keydown", onKeyDown);
  return onKeyDown;
}
