// The viewer: assembles the views, their tools and the panels inside a host element.

import {
  createHeader,
  createLandmarkBar,
  createNotices,
  createStatusBar,
  createToolbar,
} from "./bars.js";
import { showExportDialog, showHelpDialog, showOpenDialog } from "./dialogs.js";
import { clamp, h } from "./dom.js";
import { GateGestures } from "./gate_gestures.js";
import { createLegend, renderSnapshot } from "./legend.js";
import { MapGestures } from "./map_gestures.js";
import { MapView } from "./map_view.js";
import { Mode, TOOLS } from "./mode.js";
import { createHeatmapPane } from "./pane_heatmap.js";
import { createPlotPane } from "./pane_plot.js";
import { createTablePane } from "./pane_table.js";
import { createClustersPanel } from "./panel_clusters.js";
import { createColorPanel } from "./panel_color.js";
import { createColumnsPanel } from "./panel_columns.js";
import { createSelectionPanel } from "./panel_selection.js";
import { createTrainingPanel } from "./panel_training.js";
import { PlotView } from "./plot_view.js";
import { installShortcuts } from "./shortcuts.js";

const PAN_STEP_PX = 60;
const ZOOM_FACTOR = 1.4;
const MIN_MAP_WIDTH_FOR_LEGEND_PX = 720;
const PANES = { plot: createPlotPane, heatmap: createHeatmapPane, table: createTablePane };
const PANELS = {
  Clusters: { create: createClustersPanel },
  Colour: { create: createColorPanel },
  Selection: { create: createSelectionPanel },
  Train: { create: createTrainingPanel, editsMap: true },
  Columns: { create: createColumnsPanel, editsMap: true },
};
const DISCONNECTED_MESSAGE =
  "somscape has stopped or cannot be reached, so the controls are disabled. " +
  "If it has stopped, start it again and open the new address.";

/** Build the viewer in a shadow tree of `host`, isolated from the host page's styles. */
export function mountViewer(host, connection, css) {
  const [app, mode] = [h("div.app"), new Mode()];
  const views = { map: new MapView(connection, mode), plot: new PlotView(connection) };
  const gestures = [new MapGestures(views.map, mode, app), new GateGestures(views.plot, mode, app)];
  const actions = createActions(app, connection, mode, views, gestures);
  const legend = createLegend(connection, mode);
  const { map } = views;
  map.element.append(createToolbar(mode, actions), legend, createLandmarkBar(map, actions));
  const regions = [
    createHeader(connection, actions),
    h("main", {}, map.element, createPanes(connection, views, mode)),
    createSidebar(connection, mode, actions),
  ];
  const alert = h("p.notice.failed.banner", { hidden: true }, DISCONNECTED_MESSAGE);
  app.prepend(...regions, createStatusBar(connection, mode, views));
  app.append(createNotices(connection), alert);

  connection.on("connection", () => {
    alert.hidden = connection.isOpen;
    for (const region of regions) region.inert = !connection.isOpen;
    if (!connection.isOpen) app.querySelector("dialog")?.close();
  });
  connection.subscribe("style", ({ theme }) => (app.dataset.theme = theme));
  let layoutKey;
  connection.subscribe(["pane", "legend"], ({ name }, { ramp }) => {
    // Beside a pane, a list of categories would cover much of the map.
    const key = [name === "none", ramp.length > 0];
    if (key.join() === layoutKey) return;
    layoutKey = key.join();
    legend.open = key.includes(true) || map.element.clientWidth >= MIN_MAP_WIDTH_FOR_LEGEND_PX;
  });

  const shadow = host.attachShadow({ mode: "open" });
  shadow.adoptedStyleSheets = [new CSSStyleSheet()];
  shadow.adoptedStyleSheets[0].replaceSync(css);
  shadow.append(app);
  return {
    onKeyDown: installShortcuts(app, connection, actions),
    destroy: () => Object.values(views).forEach((view) => view.destroy()),
  };
}

function createActions(app, connection, mode, { map, plot }, gestures) {
  const { state } = connection;
  const setStyle = (values) => connection.send("set_style", values);
  const createLandmarkAction = (type) => async () => {
    if (!map.selectedIds.size) return;
    const result = await connection.send(type, { ids: [...map.selectedIds] });
    if (result?.ids) map.selectLandmarks(result.ids);
  };
  return {
    focusMap: () => map.element.focus({ preventScroll: true }),
    setTool(tool) {
      mode.setTool(tool);
      if (TOOLS[tool].editsMap && !state.style.landmarks) setStyle({ landmarks: true });
    },
    pan: (dx, dy) => map.camera.pan(dx * PAN_STEP_PX, dy * PAN_STEP_PX),
    zoomIn: () => map.camera.zoom(ZOOM_FACTOR),
    zoomOut: () => map.camera.zoom(1 / ZOOM_FACTOR),
    fitViews: () => [map, plot].forEach((view) => view.fitContent()),
    undo: () => connection.send("undo"),
    redo: () => connection.send("redo"),
    goBack: () => connection.send("close_workspace"),
    duplicateLandmarks: createLandmarkAction("duplicate_landmarks"),
    pinLandmarks: createLandmarkAction("pin_landmarks"),
    removeLandmarks: createLandmarkAction("remove_landmarks"),
    cancel() {
      if (gestures.some((handler) => handler.cancelDrag())) return;
      if (map.selectedIds.size) map.selectLandmarks([]);
      else connection.send("clear_selection");
    },
    toggleEditing() {
      mode.setEditing(!mode.isEditing);
      if (!mode.isEditing) {
        connection.send("set_training", { running: false, layout_running: false });
      }
    },
    toggleLandmarks: () => mode.isEditing && setStyle({ landmarks: !state.style.landmarks }),
    toggleTraining() {
      const running = !state.training.running && !state.training.layout_running;
      if (running && !mode.isEditing) return;
      // A SOM is trained towards its layout, so running both would not converge.
      const values = { running, layout_running: running && state.training.method !== "som" };
      connection.send("set_training", values);
    },
    toggleTheme: () => setStyle({ theme: state.style.theme === "dark" ? "light" : "dark" }),
    toggleSidebar: () => app.classList.toggle("no-sidebar"),
    showOpen: () => showOpenDialog(app, connection),
    showExport: (type) => showExportDialog(app, connection, type),
    showHelp: () => showHelpDialog(app),
    async saveSnapshot() {
      const href = URL.createObjectURL(await renderSnapshot(map));
      h("a", { href, download: "somscape-map.png" }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    },
  };
}

/** Create the area beside the map, which shows one pane and is resized by its left edge. */
function createPanes(connection, views, mode) {
  const panes = Object.entries(PANES).map(([name, create]) =>
    h("div.pane", { "data-name": name }, create(connection, views, mode)),
  );
  const splitter = h("div.splitter", {
    onpointerdown: ({ pointerId }) => splitter.setPointerCapture(pointerId),
    onpointermove({ pointerId, clientX }) {
      if (!splitter.hasPointerCapture(pointerId)) return;
      const { right, width } = container.parentElement.getBoundingClientRect();
      container.style.width = `${clamp((100 * (right - clientX)) / width, 25, 80)}%`;
    },
  });
  const container = h("div.panes", { hidden: true }, splitter, panes);
  connection.subscribe("pane", ({ name }) => {
    container.hidden = name === "none";
    for (const pane of panes) pane.hidden = pane.dataset.name !== name;
  });
  return container;
}

function createSidebar(connection, mode, actions) {
  const entries = Object.entries(PANELS).map(([name, { create, editsMap }]) => ({
    name,
    editsMap,
    tab: h("button", { type: "button", role: "tab", onclick: () => showPanel(name) }, name),
    panel: h("div.panel", { role: "tabpanel", "aria-label": name }, create(connection, actions)),
  }));
  let activeName;
  function showPanel(requestedName) {
    activeName = requestedName;
    for (const { name, tab, panel } of entries) {
      tab.ariaSelected = name === activeName;
      panel.hidden = name !== activeName;
    }
  }
  showPanel("Clusters");
  mode.subscribe(() => {
    for (const { tab, editsMap } of entries) tab.hidden = Boolean(editsMap) && !mode.isEditing;
    if (PANELS[activeName].editsMap && !mode.isEditing) showPanel("Clusters");
  });
  let selectedCount;
  const sidebar = h("aside");
  connection.subscribe("selection", (selection) => {
    // A selection made in a panel leaves that panel open.
    const isNew = selection && selection.row_count !== selectedCount;
    if (isNew && !sidebar.matches(":hover, :focus-within")) showPanel("Selection");
    selectedCount = selection?.row_count;
  });
  const tabs = entries.map(({ tab }) => tab);
  sidebar.append(h("nav", { role: "tablist" }, tabs), ...entries.map(({ panel }) => panel));
  return sidebar;
}
