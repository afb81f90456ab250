// The panel that sets how each column enters the map.

import {
  bindEdit,
  createField,
  createHint,
  createSection,
  createSlider,
  createToggle,
  setOptions,
} from "./controls.js";
import { createHistogram, createTickLabels, formatValue, h } from "./dom.js";

const TRANSFORMS = {
  none: ["None"],
  asinh: ["asinh", "Cofactor"],
  log: ["log", "Floor"],
  logicle: ["Logicle", "Top, T", "Width, W", "Decades, M", "Extra, A"],
};

export function createColumnsPanel(connection) {
  const list = h("select", {
    size: 9,
    "aria-label": "Columns",
    onchange: () => connection.sendCoalesced("inspect_column", { name: list.value }),
  });
  const getTarget = () => ({ name: connection.state.column.name });
  const setColumn = (values) => connection.send("set_column", { ...getTarget(), ...values });

  const title = h("h3.headline.small");
  const [histogram, ticks, exclusionReason] = [h("div"), h("div.ticks"), createHint()];
  const transform = h("select", { onchange: () => setColumn({ transform: transform.value }) });
  const parameters = h("div.stack");
  const used = createToggle("Shapes the map", {
    ...bindEdit(connection, "column", "used"),
    setValue: (used) => setColumn({ used }),
  });
  const weight = createSlider("Scale", bindEdit(connection, "column", "weight", getTarget), {
    min: 0.05,
    max: 20,
    log: true,
    format: (factor) => `×${formatValue(factor)}`,
    title: "How much this column counts, against the others",
  });
  const getInputs = () => [...parameters.querySelectorAll("input")];

  // The inputs are reused while the transform stays, so that Tab moves from one to the next.
  function updateParameters(column) {
    const key = JSON.stringify([column.name, column.transform]);
    if (parameters.key !== key) {
      const onchange = () => {
        const values = getInputs().map((input) => input.valueAsNumber);
        if (!values.every(Number.isFinite)) updateParameters(connection.state.column);
        else setColumn({ name: column.name, transform: column.transform, parameters: values });
      };
      const createInput = (label) =>
        createField(label, h("input", { type: "number", step: "any", onchange }));
      parameters.key = key;
      parameters.replaceChildren(...TRANSFORMS[column.transform].slice(1).map(createInput));
    }
    parameters.hidden = !column.parameters.length;
    getInputs().forEach((input, i) => {
      input.value = input.defaultValue = Number(column.parameters[i].toPrecision(6));
    });
  }

  connection.subscribe(["data", "column"], (data, column) => {
    const columnOptions = data.columns
      .filter(({ numeric }) => numeric)
      .map(({ name, label, used }) => [name, `${used ? "●" : "○"} ${label}`]);
    setOptions(list, columnOptions, column.name);
    const transformOptions = Object.entries(TRANSFORMS).map(([name, [label]]) => [name, label]);
    setOptions(transform, transformOptions, column.transform);
    updateParameters(column);
    title.textContent = column.label;
    histogram.replaceChildren(createHistogram({ inside: column.histogram }));
    ticks.replaceChildren(...createTickLabels(column.ticks));
    const reason = column.exclusion_reason;
    exclusionReason.textContent = reason ? `Left out: ${reason}.` : "";
    weight.hidden = !column.used;
  });

  return [
    createSection("Columns", list, createHint("● shapes the map; ○ is carried along.")),
    createSection(
      "",
      title,
      h("div", {}, histogram, ticks),
      createField("Transform", transform),
      parameters,
      used,
      exclusionReason,
      weight,
    ),
  ];
}
