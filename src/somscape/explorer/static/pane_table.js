// The pane with the selected rows, and the text search.

import { createIconButton } from "./controls.js";
import { createSwatch, formatInteger, formatValue, h } from "./dom.js";

const LONG_TEXT_LENGTH = 40;

function createCell(value) {
  if (typeof value !== "string") return h("td.number", {}, formatValue(value));
  return h(value.length > LONG_TEXT_LENGTH ? "td.long" : "td", {}, value);
}

export function createTablePane(connection, { map }) {
  const searchInput = h("input", {
    type: "search",
    maxLength: 200,
    placeholder: "Search the text columns",
    "aria-label": "Search",
  });
  function onsubmit(event) {
    event.preventDefault();
    connection.send("select_text", { query: searchInput.value });
  }
  const searchButton = h("button.plain", {}, "Search");
  const searchForm = h("form.pane-bar", { onsubmit }, searchInput, searchButton);
  const table = h("table.row-table", { "aria-label": "Rows" });
  const scroller = h("div.scroll", {}, table);
  const rangeText = h("span.hint.spacer");
  const createPageButton = (icon, label, step) =>
    createIconButton(icon, label, () => {
      connection.send("set_pane", { page: connection.state.table.page + step });
    });
  const previousButton = createPageButton("back", "Previous page", -1);
  const nextButton = createPageButton("next", "Next page", 1);

  function createRow({ title, color, position, cells }) {
    const listeners = {
      onpointerenter: () => map.setHoveredPosition(position),
      onpointerleave: () => map.setHoveredPosition(null),
    };
    const group = h("td", { title }, createSwatch(color));
    return h("tr", listeners, group, [...cells, title].map(createCell));
  }

  connection.subscribe("data", (data) => (searchForm.hidden = !data.has_text));
  connection.subscribe("table", (content) => {
    if (!content) return;
    const { columns, rows, offset, row_count: rowCount } = content;
    const headers = ["", ...columns, "Cluster"].map((label, i) =>
      h(typeof rows[0].cells[i - 1] === "number" ? "th.number" : "th", {}, label),
    );
    table.replaceChildren(
      h("thead", {}, h("tr", {}, headers)),
      h("tbody", {}, rows.map(createRow)),
    );
    scroller.scrollTop = 0;
    const [start, end, total] = [offset + 1, offset + rows.length, rowCount].map(formatInteger);
    const noun = connection.state.selection ? "selected rows" : "rows";
    rangeText.textContent = `${start}–${end} of ${total} ${noun}`;
    previousButton.disabled = offset === 0;
    nextButton.disabled = offset + rows.length >= rowCount;
  });
  return [searchForm, scroller, h("div.pane-footer", {}, rangeText, previousButton, nextButton)];
}
