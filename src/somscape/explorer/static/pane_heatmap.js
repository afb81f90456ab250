// The pane with each group's median in each column. Groups are picked, merged and named here.

import { createHint, createNameInput } from "./controls.js";
import { createSwatch, formatGradient, formatPercent, formatValue, h } from "./dom.js";
import { getLandmarkIds } from "./panel_clusters.js";

export function createHeatmapPane(connection) {
  const table = h("table.heatmap", { "aria-label": "Heat map" });
  const ramp = h("div.ramp");
  const nameInput = createNameInput("Name of the picked clusters");
  const submitButton = h("button.primary");
  const hint = createHint("Click a line to pick it, and Shift-click to add more.");
  const form = h("form.row", { onsubmit }, nameInput, submitButton);
  let pickedIndices = new Set();
  const getPickedGroups = () => [...pickedIndices].map((i) => connection.state.heatmap.groups[i]);

  function setPicked(indices) {
    pickedIndices = indices;
    for (const row of table.tBodies[0]?.rows ?? []) {
      row.ariaSelected = indices.has(row.sectionRowIndex);
    }
    [form.hidden, hint.hidden] = [!indices.size, indices.size > 0];
    const [first] = getPickedGroups();
    nameInput.placeholder = first?.name || first?.suggestion || "Name…";
    nameInput.required = !(first?.name || first?.suggestion);
    submitButton.textContent = indices.size > 1 ? `Merge ${indices.size}` : "Name";
  }

  function onsubmit(event) {
    event.preventDefault();
    const groups = getPickedGroups();
    const clusters = groups.flatMap((group) => group.clusters);
    connection.send("set_name", {
      ids: getLandmarkIds(connection, clusters),
      populations: groups.map(({ name }) => name).filter(Boolean),
      name: nameInput.value || nameInput.placeholder,
    });
    nameInput.value = "";
  }

  function createRow(columns, { label, color, fraction, medians, colors }, index) {
    const onclick = ({ shiftKey, ctrlKey, metaKey }) => {
      const retained = shiftKey || ctrlKey || metaKey ? pickedIndices : new Set();
      setPicked(retained.symmetricDifference(new Set([index])));
      connection.send("select_groups", { groups: [...pickedIndices] });
    };
    const button = h("button", { type: "button" }, createSwatch(color), h("span.label", {}, label));
    const createCell = (background, i) => {
      const title = `${columns[i].label} in ${label}: median ${formatValue(medians[i])}`;
      return h("td.cell", { title, style: { background } });
    };
    const fractionCell = h("td.fraction", {}, formatPercent(fraction));
    return h("tr", { onclick }, h("th", {}, button), fractionCell, colors.map(createCell));
  }

  function createHeader({ name, label }) {
    const onclick = () => connection.send("set_style", { by: "column", column: name });
    const properties = { type: "button", onclick, title: `Colour by ${label}` };
    return h("th", {}, h("button", properties, label));
  }

  let groupsKey;
  connection.subscribe(["heatmap", "selection"], (heatmap, selection) => {
    const key = JSON.stringify(heatmap?.groups.map(({ name, clusters }) => [name, clusters]));
    const isValid = key === groupsKey && selection;
    groupsKey = key;
    if (heatmap && heatmap !== table.content) {
      const { columns, groups } = (table.content = heatmap);
      const header = h("tr", {}, h("td", { colSpan: 2 }), columns.map(createHeader));
      const rows = groups.map((group, i) => createRow(columns, group, i));
      table.replaceChildren(h("thead", {}, header), h("tbody", {}, rows));
      ramp.style.background = formatGradient(heatmap.ramp);
    }
    setPicked(isValid ? pickedIndices : new Set());
  });
  const key = h("div.pane-bar.hint", {}, "Median, within each column's range: low", ramp, "high");
  return [key, h("div.scroll", {}, table), h("div.pane-footer", {}, hint, form)];
}
