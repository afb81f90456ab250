// The dialogs: open, export and help.

import { createButton, createField, createHint, createIconButton } from "./controls.js";
import { createIcon, formatCount, formatValue, h } from "./dom.js";

const EXPORT_TYPES = {
  atlas: ["Atlas", "The model with your edits, for somscape apply."],
  rows: ["All rows", "One table: the original values, position, cluster and population."],
  selection: ["Selected rows", "The same table for the selection."],
  landmarks: ["Landmarks", "Their positions, clusters and coordinates."],
  gates: ["Gates", "The gate tree as Gating-ML 2.0."],
  results: ["New results folder", "The report, tables, and rows in the format they came in."],
  update: [
    "Update these results",
    "Write this folder again with your edits, for somscape compare.",
  ],
};

const HELP_ENTRIES = [
  ["Drag, arrows", "Pan"],
  ["Wheel, + and −", "Zoom"],
  ["F", "Fit the views to the window"],
  ["V, L", "Move, lasso"],
  ["Shift or Alt + lasso", "Add rows to the selection, or remove them"],
  ["Escape", "Cancel a drag or a name; then clear the selection"],
  ["Ctrl + Z, Ctrl + Shift + Z", "Undo, redo"],
  ["E", "Start or stop editing the map, for the keys below"],
  ["Drag a landmark", "Move it, and any others picked"],
  ["R or Shift + drag, A", "Pick landmarks by rectangle, add one"],
  ["Double-click a landmark", "Pick its whole cluster"],
  ["D, P, Delete", "Duplicate, pin, remove the picked landmarks"],
  ["H", "Hide or show the landmarks"],
  ["Space", "Run or pause training and layout"],
];

function showDialog(parent, title, ...children) {
  const dialog = h("dialog.card", { "aria-label": title, onclose: () => dialog.remove() });
  const closeButton = createIconButton("close", "Close", () => dialog.close());
  dialog.append(h("header", {}, h("h2", {}, title), closeButton), ...children);
  parent.append(dialog);
  dialog.showModal();
  return dialog;
}

/** Show a form that closes when `sendRequest` succeeds. Closing it earlier cancels the request. */
function showForm(parent, connection, title, sendRequest, ...children) {
  const errorText = h("p.error", { role: "alert" });
  const submitButton = h("button.primary", {}, title);
  async function onsubmit(event) {
    event.preventDefault();
    Object.assign(submitButton, { disabled: true, textContent: "Working…" });
    errorText.textContent = "";
    try {
      connection.notify((await sendRequest()).notice);
      dialog.close();
    } catch (error) {
      if (dialog.open) errorText.textContent = error.message;
      else connection.notify(error.message);
    }
    Object.assign(submitButton, { disabled: false, textContent: title });
  }
  const cancelButton = createButton("Cancel", () => dialog.close());
  const footer = h("footer", {}, cancelButton, submitButton);
  const form = h("form.stack", { onsubmit }, children, errorText, footer);
  const dialog = showDialog(parent, title, form);
  dialog.addEventListener("close", () => submitButton.disabled && connection.send("cancel"));
}

export function showHelpDialog(parent) {
  const createEntry = ([keys, effect]) => h("div", {}, h("dt", {}, keys), h("dd", {}, effect));
  showDialog(parent, "Mouse and keys", h("dl.help", {}, HELP_ENTRIES.map(createEntry)));
}

export async function showExportDialog(parent, connection, selectedType = "atlas") {
  const exports = await connection.send("list_exports");
  if (!exports) return;
  const nameInput = h("input", { type: "text", required: true });
  const nameField = createField("Name", nameInput);
  const hint = createHint();
  function selectType(type) {
    selectedType = type;
    nameInput.value = exports.names[type];
    nameField.hidden = hint.hidden = type === "update";
    const formats = nameInput.value.endsWith(".csv") ? " End the name in .csv or .parquet." : "";
    hint.textContent = `Written in ${exports.directory}.${formats}`;
  }
  function createOption(type) {
    const [title, description] = EXPORT_TYPES[type];
    const properties = { type: "radio", name: "type", checked: type === selectedType };
    const input = h("input", { ...properties, onchange: () => selectType(type) });
    return h("label.option", {}, input, h("span", {}, h("b", {}, title), createHint(description)));
  }
  selectType(selectedType);
  const sendRequest = () =>
    connection.request("write_export", { export_type: selectedType, name: nameInput.value });
  const options = h("div", {}, Object.keys(exports.names).map(createOption));
  showForm(parent, connection, "Export", sendRequest, options, nameField, hint);
}

export async function showOpenDialog(parent, connection) {
  const [directoryText, list] = [createHint(), h("div.files")];
  const summary = createHint("Choose data files, an atlas to place rows on, or both.");
  const keepMapInput = h("input", { type: "checkbox" });
  const selectedPaths = new Set();

  function createDirectoryEntry({ name, path }) {
    const properties = { type: "button", onclick: () => showDirectory(path) };
    return h("button.file", properties, createIcon("directory"), h("span.name", {}, name));
  }

  function createFileEntry({ name, path, bytes }) {
    const onchange = ({ target }) => {
      if (target.checked) selectedPaths.add(path);
      else selectedPaths.delete(path);
      summary.textContent = `${formatCount(selectedPaths.size, "file")} chosen.`;
    };
    const input = h("input", { type: "checkbox", checked: selectedPaths.has(path), onchange });
    const size = bytes < 1e6 ? `${Math.ceil(bytes / 1e3)} kB` : `${formatValue(bytes / 1e6)} MB`;
    return h("label.file", {}, input, h("span.name", {}, name), h("span.hint", {}, size));
  }

  async function showDirectory(directory) {
    const listing = await connection.send("list_directory", { directory });
    if (!listing) return;
    directoryText.textContent = listing.directory;
    list.replaceChildren(
      ...listing.directories.map(createDirectoryEntry),
      ...listing.files.map(createFileEntry),
    );
  }

  await showDirectory(null);
  const sendRequest = () =>
    connection.request("open_files", { paths: [...selectedPaths], keep_map: keepMapInput.checked });
  const keepMap = h("label.toggle", {}, "Place the rows on the current map", keepMapInput);
  showForm(parent, connection, "Open", sendRequest, directoryText, list, summary, keepMap);
}
