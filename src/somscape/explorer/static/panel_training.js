// The panel that trains the landmarks, computes their layout, and sets the projection parameters.

import {
  bindEdit,
  bindSetting,
  createButton,
  createHint,
  createRadioGroup,
  createSection,
  createSlider,
  createToggle,
} from "./controls.js";
import { createIcon, h } from "./dom.js";

export function createTrainingPanel(connection, actions) {
  const bindTraining = (key) => bindSetting(connection, "training", key);
  const bindProjection = (key) => bindEdit(connection, "projection", key);

  function createRunButton(key, noun) {
    const onclick = () => bindTraining(key).setValue(!connection.state.training[key]);
    const element = h("button.primary", { type: "button", onclick });
    bindTraining(key).subscribe((isRunning) => {
      const label = `${isRunning ? "Pause" : "Run"} ${noun}`;
      if (element.textContent === label) return; // Replacing the children would drop a click.
      element.replaceChildren(createIcon(isRunning ? "pause" : "play"), label);
    });
    return element;
  }

  const sigma = createSlider("Sigma", bindTraining("sigma"), {
    min: 0.1,
    max: 20,
    log: true,
    title: "How far across the map a row pulls landmarks",
  });
  const gravity = createSlider("Gravity", bindTraining("gravity"), {
    min: 0,
    max: 0.2,
    step: 0.002,
    title: "How strongly a row pulls the landmarks that it is not nearest to",
  });
  const graphNeighbors = createSlider("Graph neighbours (k)", bindTraining("graph_neighbors"), {
    min: 1,
    max: 20,
  });
  connection.subscribe(["training", "style"], ({ method, layout }, { edges }) => {
    sigma.hidden = method !== "som";
    gravity.hidden = method !== "kmeans";
    graphNeighbors.hidden = layout !== "graph" && !edges;
  });

  const layout = {
    ...bindTraining("layout"),
    setValue(layout) {
      connection.send("set_training", { layout });
      connection.send("set_style", { edges: layout === "graph" });
    },
  };

  const referenceHint = createHint(
    "Reference rows give this map its detail. Changing these places rows by landmarks alone.",
  );
  bindProjection("has_references").subscribe((value) => (referenceHint.hidden = !value));

  const countInput = h("input", {
    type: "number",
    min: 1,
    max: 4096,
    value: 256,
    required: true,
    "aria-label": "Number of landmarks",
  });
  const fitAfter = async (reply) => (await reply) && actions.fitViews();
  const onsubmit = (event) => {
    event.preventDefault();
    fitAfter(connection.send("scatter_landmarks", { n_landmarks: countInput.valueAsNumber }));
  };

  return [
    createSection(
      "Training",
      createRadioGroup("Method", bindTraining("method"), [
        ["kmeans", "k-means"],
        ["som", "SOM"],
      ]),
      createSlider("Alpha", bindTraining("alpha"), {
        min: 1e-4,
        max: 0.5,
        log: true,
        title: "The learning rate",
      }),
      sigma,
      gravity,
      createRunButton("running", "training"),
    ),
    createSection(
      "Layout",
      createRadioGroup("Layout", layout, [
        ["tsne", "t-SNE"],
        ["graph", "Spring graph"],
      ]),
      createToggle("Show the landmarks", bindSetting(connection, "style", "landmarks")),
      createToggle("Show the graph's edges", bindSetting(connection, "style", "edges")),
      graphNeighbors,
      createRunButton("layout_running", "layout"),
    ),
    createSection(
      "Placing rows",
      referenceHint,
      createSlider("Neighbours", bindProjection("n_neighbors"), {
        min: 3,
        max: 32,
        title: "How many landmarks place each row",
      }),
      createSlider("Boost", bindProjection("boost"), {
        min: 0.1,
        max: 8,
        step: 0.1,
        title: "How much more the nearest landmarks count",
      }),
      createSlider("Adjust", bindProjection("adjust"), {
        min: 0,
        max: 4,
        step: 0.05,
        title: "How much less landmarks count that lie far apart on the map",
      }),
    ),
    createSection(
      "Start again",
      createButton("Reset to the map as opened", () => fitAfter(connection.send("reset_edits")), {
        icon: "undo",
      }),
      h("form.row", { onsubmit }, countInput, h("button.plain", {}, "Scatter landmarks")),
      createHint("Scattering puts random rows on a grid, for training to start from."),
    ),
  ];
}
