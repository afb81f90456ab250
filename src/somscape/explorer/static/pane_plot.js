// The pane with the plot, its axes, and the tree of gates.

import {
  bindSetting,
  createField,
  createIconButton,
  createRenameInput,
  createSelect,
  setInputValue,
  setOptions,
  toOptions,
} from "./controls.js";
import { formatInteger, formatPercent, h, setText, updateList } from "./dom.js";
import { getSelectionMode, TOOLS } from "./mode.js";

const INDENT_PX = 14;

function createGateEntry(connection) {
  const send = (type, values) => connection.send(type, { path: entry.gate.path, ...values });
  const onclick = (event) => send("select_gate", { mode: getSelectionMode(event) });
  const input = createRenameInput("Name of the gate", () => {
    const { path } = entry.gate;
    return (name) => send("rename_gate", { path, name });
  });
  const entry = h(
    "div.gate",
    { role: "treeitem" },
    input,
    h("button.count", { type: "button", onclick, title: "Show the gate and select its rows" }),
    createIconButton("enter", "Plot the rows inside", () =>
      connection.send("set_pane", { gate: entry.gate.path }),
    ),
    createIconButton("trash", "Remove the gate", () => send("remove_gate")),
  );
  return entry;
}

function updateGateEntry(entry, gate) {
  const [input, countButton, , removeButton] = entry.children;
  Object.assign(entry, { gate, ariaLevel: gate.depth + 1, ariaSelected: gate.is_active });
  entry.style.paddingLeft = `${INDENT_PX * gate.depth}px`;
  input.readOnly = removeButton.disabled = gate.is_filter;
  input.title = [
    gate.is_filter ? "It selects the rows of this map, and cannot be changed here." : "",
    gate.varies ? "It differs between samples. The outline is the commonest one." : "",
  ].join(" ").trim();
  setInputValue(input, gate.name);
  setText(countButton, `${formatInteger(gate.count)} · ${formatPercent(gate.fraction)}`);
}

export function createPlotPane(connection, { plot }, mode) {
  const bindPane = (key) => bindSetting(connection, "pane", key);
  const [x, y] = ["x", "y"].map((axis) => createSelect(bindPane(axis)));
  const parent = createSelect(bindPane("gate"));
  const tree = h("div.gates", { role: "tree", "aria-label": "Gates" });
  const toolButtons = Object.entries(TOOLS)
    .filter(([, { drawsGate }]) => drawsGate)
    .map(([tool, { label }]) => {
      const button = createIconButton(tool, label, () => mode.setTool(tool));
      mode.subscribe(() => (button.ariaPressed = mode.tool === tool));
      return button;
    });

  connection.subscribe(["data", "pane", "plot"], (data, pane, plotState) => {
    const columnOptions = toOptions(data.columns.filter(({ numeric }) => numeric));
    setOptions(x, columnOptions, pane.x);
    setOptions(y, columnOptions, pane.y);
    const gates = plotState?.gates ?? [];
    setOptions(parent, [["", "All"], ...gates.map(({ path }) => [path, path])], pane.gate);
    tree.hidden = !gates.length;
    updateList(tree, gates, () => createGateEntry(connection), updateGateEntry);
    if (pane.name !== "plot" && TOOLS[mode.tool].drawsGate) mode.setTool("pointer");
  });
  return [
    h("div.pane-bar", {}, createField("X", x), createField("Y", y)),
    h("div.plot-area", {}, plot.axisCanvas, plot.element),
    h("div.pane-footer", {}, createField("Rows", parent), toolButtons),
    tree,
  ];
}
