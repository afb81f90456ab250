// The panel that cuts the dendrogram and names the clusters.

import {
  bindEdit,
  createHint,
  createRenameInput,
  createSection,
  createSlider,
  setInputValue,
} from "./controls.js";
import { createSwatch, formatPercent, h, setText, updateList } from "./dom.js";
import { getSelectionMode } from "./mode.js";

/** Return the ids of the landmarks in `clusterNumbers`, which stay valid when numbers change. */
export function getLandmarkIds(connection, clusterNumbers) {
  const { ids, clusters } = connection.state.landmarks;
  return ids.filter((_, i) => clusterNumbers.includes(clusters[i]));
}

function createEntry(label, text, onSelect, beginRename) {
  const properties = { type: "button", title: "Select its rows", "aria-label": `Select ${label}` };
  const button = h("button", { ...properties, onclick: onSelect }, createSwatch(), text);
  const input = createRenameInput(`Name of ${label}`, beginRename);
  return h("div.cluster", {}, button, input, h("span.fraction"));
}

function updateEntry(entry, { color, name, suggestion, fraction }) {
  const [button, input, fractionText] = entry.children;
  button.firstChild.style.background = color;
  input.placeholder = input.title = suggestion || "Name…";
  setInputValue(input, name);
  setText(fractionText, formatPercent(fraction));
}

export function createClustersPanel(connection) {
  // The maximum is updated first, since a range input clamps its value.
  connection.subscribe("cut", ({ maximum }) => (slider.input.max = maximum));
  const binding = bindEdit(connection, "cut", "n_clusters");
  const slider = createSlider("Number of clusters", binding, { min: 1, max: 2 });
  const [clusterList, populationList] = [h("div"), h("div")];
  const createRenamer = (target) => (name) => connection.send("set_name", { ...target, name });

  function createClusterEntry(cluster) {
    const getIds = () => getLandmarkIds(connection, [cluster]);
    const onSelect = (event) =>
      connection.send("select_landmarks", { ids: getIds(), mode: getSelectionMode(event) });
    const beginRename = () => createRenamer({ ids: getIds() });
    return createEntry(`cluster ${cluster}`, String(cluster), onSelect, beginRename);
  }

  function createPopulationEntry(index) {
    const getPopulation = () => connection.state.row_populations[index];
    const onSelect = (event) => {
      const values = { groups: [getPopulation().group], mode: getSelectionMode(event) };
      connection.send("select_groups", values);
    };
    const beginRename = () => createRenamer({ populations: [getPopulation().name] });
    return createEntry(`population ${index}`, "", onSelect, beginRename);
  }

  const populationSection = createSection(
    "Named row by row",
    createHint("From lassos or a classifier. Erase a name to remove it."),
    populationList,
  );
  connection.subscribe("clusters", (clusters) =>
    updateList(clusterList, clusters, createClusterEntry, updateEntry),
  );
  connection.subscribe("row_populations", (populations) => {
    populationSection.hidden = !populations.length;
    updateList(populationList, populations, createPopulationEntry, updateEntry);
  });
  return [
    createSection("Clusters", slider, createHint("Named clusters keep their rows.")),
    createSection("Names", createHint("Clusters with one name are one population."), clusterList),
    populationSection,
  ];
}
