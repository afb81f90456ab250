// The bars around the views: header, tools, picked landmarks, notices and status.

import { bindSetting, createButton, createIconButton, createRadioGroup } from "./controls.js";
import { createSvg, formatCount, formatInteger, h, setText } from "./dom.js";
import { TOOLS } from "./mode.js";

const NOTICE_BASE_MS = 3500;
const NOTICE_MS_PER_CHARACTER = 50;
const PANE_OPTIONS = [
  ["none", "Map"],
  ["plot", "Plot"],
  ["heatmap", "Heat map"],
  ["table", "Table"],
];

function createLogo() {
  const dots = [
    { cx: 7, cy: 8, r: 5, fill: "#4f7df3" },
    { cx: 18, cy: 9, r: 3.5, fill: "#f2a33c" },
    { cx: 13, cy: 18, r: 4, fill: "#2fb89a" },
  ];
  const circles = dots.map((attributes) => createSvg("circle", attributes));
  return createSvg("svg", { class: "logo", viewBox: "0 0 24 24" }, ...circles);
}

export function createHeader(connection, actions) {
  const [title, badge] = [h("span.title"), h("span.badge", { hidden: true }, "Edited")];
  const backButton = createButton("Back", actions.goBack, { icon: "back", variant: "quiet" });
  const undoButton = createIconButton("undo", "Undo", actions.undo);
  const redoButton = createIconButton("redo", "Redo", actions.redo);
  connection.subscribe("data", (data) => {
    title.textContent = title.title = data.title;
    backButton.hidden = data.parent_title === null;
    backButton.lastChild.textContent = data.parent_title;
    backButton.title = `Back to ${data.parent_title}`;
  });
  connection.subscribe("history", (history) => {
    badge.hidden = !history.is_edited;
    badge.title = connection.state.data.is_autosaved
      ? "Edits are saved as you make them. Export to use them in other commands."
      : "Export the atlas to keep your edits.";
    [undoButton.disabled, redoButton.disabled] = [!history.undo, !history.redo];
    undoButton.title = `Undo ${history.undo ?? ""}`;
    redoButton.title = `Redo ${history.redo ?? ""}`;
  });
  return h(
    "header.top",
    {},
    createLogo(),
    h("h1", {}, "somscape"),
    h("div.location", {}, backButton, title, badge),
    createRadioGroup("View", bindSetting(connection, "pane", "name"), PANE_OPTIONS),
    h("span.divider"),
    undoButton,
    redoButton,
    h("span.divider"),
    createIconButton("camera", "Save the view as PNG", actions.saveSnapshot),
    createIconButton("theme", "Light or dark", actions.toggleTheme),
    createIconButton("help", "Mouse and keys", actions.showHelp, "?"),
    createIconButton("panel", "Show or hide the panels", actions.toggleSidebar),
    h("span.divider"),
    createButton("Open", actions.showOpen, { icon: "directory" }),
    createButton("Export", () => actions.showExport(), { icon: "save", variant: "primary" }),
  );
}

export function createToolbar(mode, actions) {
  function createToolButton(tool) {
    const { label, key, editsMap } = TOOLS[tool];
    const button = createIconButton(tool, label, () => actions.setTool(tool), key);
    mode.subscribe(() => {
      button.ariaPressed = mode.tool === tool;
      button.hidden = Boolean(editsMap) && !mode.isEditing;
    });
    return button;
  }
  const editButton = createIconButton("edit", "Edit the map", actions.toggleEditing, "E");
  mode.subscribe(() => (editButton.ariaPressed = mode.isEditing));
  return h(
    "div.toolbar.card",
    { role: "toolbar", "aria-label": "Tools" },
    ["pointer", "lasso"].map(createToolButton),
    h("hr"),
    createIconButton("plus", "Zoom in", actions.zoomIn, "+"),
    createIconButton("minus", "Zoom out", actions.zoomOut, "−"),
    createIconButton("fit", "Fit the map", actions.fitViews, "F"),
    h("hr"),
    editButton,
    ["marquee", "add"].map(createToolButton),
  );
}

export function createLandmarkBar(map, actions) {
  const label = h("span");
  const variant = "quiet";
  const title = "Pin or unpin for the layout";
  const bar = h(
    "div.landmark-bar.card",
    { hidden: true },
    label,
    createButton("Duplicate", actions.duplicateLandmarks, { icon: "copy", variant }),
    createButton("Pin", actions.pinLandmarks, { icon: "pin", variant, title }),
    createButton("Remove", actions.removeLandmarks, { icon: "trash", variant }),
  );
  map.addEventListener("select", () => {
    bar.hidden = !map.selectedIds.size;
    setText(label, formatCount(map.selectedIds.size, "landmark"));
  });
  return bar;
}

export function createNotices(connection) {
  const container = h("div.notices", { role: "status" });
  connection.on("notice", ({ text, isError }) => {
    const onclick = () => notice.remove();
    const notice = h(isError ? "p.notice.failed" : "p.notice", { onclick }, text);
    container.replaceChildren(notice);
    setTimeout(onclick, NOTICE_BASE_MS + NOTICE_MS_PER_CHARACTER * text.length);
  });
  connection.subscribe("data", ({ notice }) => {
    if (notice && notice !== container.dataNotice) connection.notify(notice);
    container.dataNotice = notice;
  });
  return container;
}

export function createStatusBar(connection, mode, { map, plot }) {
  const [help, counts] = [h("span.help"), h("span")];
  const progress = h("span.progress", {}, "Connecting…");
  mode.subscribe(() => (help.textContent = mode.help));
  const parts = ["data", "landmarks", "clusters", "excluded_count"];
  connection.subscribe(parts, (data, landmarks, clusters, excludedCount) => {
    const excluded = excludedCount ? ` (${formatInteger(excludedCount)} not on the map)` : "";
    const texts = [
      formatCount(data.row_count, "row") + excluded,
      formatCount(data.sample_count, "sample"),
      formatCount(landmarks.ids.length, "landmark"),
      formatCount(clusters.length, "cluster"),
    ];
    setText(counts, texts.join(" · "));
  });
  function getStatus() {
    const { isOpen, state } = connection;
    if (!isOpen) return ["disconnected", "Not connected"];
    if (map.isCurrent && (!state.plot || plot.isCurrent)) return ["done", "All rows drawn"];
    const rowCount = map.frame?.row_count;
    const isPreview = rowCount < state.data?.row_count;
    return ["busy", isPreview ? `Previewing ${formatInteger(rowCount)} rows` : "Working…"];
  }
  function updateStatus() {
    const [status, text] = getStatus();
    if (progress.dataset.status !== status) progress.dataset.status = status;
    setText(progress, text);
  }
  connection.on("connection", updateStatus);
  connection.on("activity", updateStatus);
  for (const view of [map, plot]) view.element.addEventListener("frame", updateStatus);
  return h("footer.status", {}, help, counts, progress);
}
