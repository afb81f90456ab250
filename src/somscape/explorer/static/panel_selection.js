// The panel that names the selected rows and ranks the columns that separate them from the rest.

import { createButton, createHint, createNameInput, createSection } from "./controls.js";
import { createHistogram, formatCount, formatPercent, formatValue, h } from "./dom.js";

export function createSelectionPanel(connection, actions) {
  const placeholder = createSection(
    "Selection",
    createHint("Lasso rows, or click an entry of the legend, to see which columns set them apart."),
    createButton("Lasso rows", () => actions.setTool("lasso"), { icon: "lasso" }),
  );
  const headline = h("p.headline");
  const nameInput = createNameInput("Name of the population", {
    required: true,
    placeholder: "Name this population",
  });
  async function onsubmit(event) {
    event.preventDefault();
    if (await connection.send("name_selection", { name: nameInput.value })) nameInput.value = "";
  }
  const summary = createSection(
    "Selection",
    headline,
    h("form.row", { onsubmit }, nameInput, h("button.primary", {}, "Name")),
    h(
      "div.row",
      {},
      createButton("Export rows", () => actions.showExport("selection"), { icon: "save" }),
      createButton("Clear", () => connection.send("clear_selection"), { icon: "close" }),
    ),
    createButton("Map this population", () => connection.send("map_selection"), {
      icon: "enter",
      title: "Fit a new map to the selected rows",
    }),
  );
  const contrasts = h("div.contrasts");
  const contrastSection = createSection(
    "What sets it apart",
    createHint("Selected rows in blue, the others in grey. At ±1 a column parts them fully."),
    contrasts,
  );

  function createContrast({ name, label, delta, medians, inside, outside }) {
    const onclick = () => connection.send("set_style", { by: "column", column: name });
    const deltaText = `${delta < 0 ? "−" : "+"}${Math.abs(delta).toFixed(2)}`;
    return h(
      "button.contrast",
      { type: "button", onclick, title: `Colour by ${label}` },
      h("span.name", {}, label),
      createHistogram({ inside, outside }),
      h(delta < 0 ? "span.lower" : "span.higher", {}, deltaText),
      h("span.hint", {}, medians.map(formatValue).join(" vs ")),
    );
  }

  connection.subscribe("selection", (selection) => {
    placeholder.hidden = Boolean(selection);
    summary.hidden = !selection;
    contrastSection.hidden = !selection?.columns.length;
    if (!selection) return;
    const fraction = h("span.hint", {}, `${formatPercent(selection.fraction)} of all`);
    headline.replaceChildren(formatCount(selection.row_count, "row"), fraction);
    contrasts.replaceChildren(...selection.columns.map(createContrast));
  });
  return [placeholder, summary, contrastSection];
}
