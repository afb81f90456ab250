// The panel that sets how rows are colored and drawn.

import {
  bindSetting,
  createField,
  createHint,
  createRadioGroup,
  createSection,
  createSelect,
  createSlider,
  createToggle,
  setOptions,
  toOptions,
} from "./controls.js";
import { formatGradient, h } from "./dom.js";

const COLOR_MODES = {
  cluster: ["Cluster", "Click an entry of the legend to select its rows."],
  sample: ["Sample", "Where samples overlap, their colours mix."],
  column: ["Column", ""],
  density: ["Density", "How many rows lie near each point."],
  novelty: ["Novelty", "Distance from the landmarks: 1% of rows like the training rows exceed 1."],
  difference: [
    "Difference",
    "Where the first has a greater or smaller share of its rows than the second.",
  ],
  comparison: ["Comparison", "The effect that somscape compare found in each population."],
  quality: ["Quality", "What somscape qc flags. Rows that the atlas excludes are in the plot only."],
  batch: ["Batch", "Batches that agree mix their colours. Clusters always follow the correction."],
};
const ALL_OTHERS = -1;

function toColorBands(colors) {
  const getStop = (i) => `${(100 * i) / colors.length}%`;
  return colors.map((color, i) => `${color} ${getStop(i)} ${getStop(i + 1)}`);
}

export function createColorPanel(connection) {
  const bindStyle = (key) => bindSetting(connection, "style", key);
  const [column, grouping, measure] = ["column", "grouping", "measure"].map((key) =>
    createSelect(bindStyle(key)),
  );
  const [first, second] = ["first", "second"].map((key) => createSelect(bindStyle(key), Number));
  const categorical = createToggle("As categories", {
    ...bindStyle("categorical"),
    subscribe: (listener) => connection.subscribe("legend", ({ ramp }) => listener(!ramp.length)),
  });
  const optionsByMode = {
    column: [createField("Column", column), categorical],
    difference: [
      createField("Groups", grouping),
      createField("First", first),
      createField("Second", second),
    ],
    batch: [createToggle("Corrected", bindStyle("corrected"))],
    comparison: [
      createField("Measure", measure),
      createToggle("Significant only", bindStyle("significant_only")),
    ],
  };
  const optionGroups = Object.entries(optionsByMode).map(([mode, controls]) =>
    h("div.stack", { "data-mode": mode }, controls),
  );
  const modeOptions = Object.entries(COLOR_MODES).map(([mode, [label]]) => [mode, label]);
  const modes = createRadioGroup("Colour by", bindStyle("by"), modeOptions);
  modes.classList.add("thirds");
  const hint = createHint();
  const palettes = h("div.palettes", { role: "radiogroup", "aria-label": "Palette" });

  connection.subscribe(["data", "style", "levels"], (data, style, levels) => {
    for (const mode of modes.children) mode.hidden = !data.color_modes.includes(mode.dataset.value);
    for (const group of optionGroups) group.hidden = group.dataset.mode !== style.by;
    hint.textContent = COLOR_MODES[style.by][1];
    setOptions(column, toOptions(data.columns), style.column);
    categorical.hidden = !data.columns.find(({ name }) => name === style.column)?.numeric;
    setOptions(grouping, toOptions(data.groupings), style.grouping);
    setOptions(first, [...levels.entries()], style.first);
    setOptions(second, [...levels.entries(), [ALL_OTHERS, "All others"]], style.second);
  });
  connection.subscribe(["measures", "style"], (measures, style) => {
    const options = measures.map((name) => [name, name]);
    setOptions(measure, options, style.measure);
  });

  connection.subscribe("palettes", ({ palette_type: type, selected, previews }) => {
    const createOption = ([name, colors]) => {
      const onclick = () => connection.send("set_style", { [type]: name });
      const aria = { role: "radio", "aria-checked": name === selected, "aria-label": name };
      const background = formatGradient(type === "qualitative" ? toColorBands(colors) : colors);
      return h("button", { type: "button", title: name, onclick, style: { background }, ...aria });
    };
    palettes.replaceChildren(...Object.entries(previews).map(createOption));
  });

  return [
    createSection("Colour by", modes, optionGroups, hint),
    createSection("Palette", palettes),
    createSection(
      "Rows",
      createSlider("Opacity", bindStyle("opacity"), {
        min: 0.02,
        max: 1,
        step: 0.01,
        format: (fraction) => `${Math.round(100 * fraction)}%`,
      }),
      createSlider("Dot size", bindStyle("dot_size"), {
        min: 0.5,
        max: 4,
        step: 0.25,
        format: (factor) => `×${factor}`,
      }),
      createToggle("Cluster labels", bindStyle("labels")),
    ),
  ];
}
