// Form controls. Most take a binding, which reads and writes one value that Python holds.

import { createIcon, formatValue, h } from "./dom.js";

const MAX_NAME_LENGTH = 200;

/** Create the id that makes all requests of one drag a single undo step. */
export const createGestureId = () => Math.floor(Math.random() * 2 ** 48);

/** Bind `key` of a part of the state to the request `set_<part>`. */
export function bindSetting(connection, part, key) {
  return {
    subscribe: (listener) => connection.subscribe(part, (values) => listener(values[key])),
    setValue: (value) => connection.send(`set_${part}`, { [key]: value }),
    slideValue: (value) => connection.sendCoalesced(`set_${part}`, { [key]: value }),
  };
}

/** The same for a slider whose changes can be undone. `getValues` adds to each request. */
export function bindEdit(connection, part, key, getValues = () => ({})) {
  let gesture = createGestureId();
  return {
    ...bindSetting(connection, part, key),
    slideValue: (value) =>
      connection.sendCoalesced(`set_${part}`, { ...getValues(), [key]: value, gesture }),
    endGesture: () => (gesture = createGestureId()),
  };
}

export function createButton(label, onclick, { icon, variant = "plain", title = "" } = {}) {
  const properties = { type: "button", onclick, title, "aria-label": label };
  return h(`button.${variant}`, properties, icon && createIcon(icon), h("span", {}, label));
}

export function createIconButton(icon, label, onclick, key) {
  const properties = { type: "button", onclick, title: key ? `${label} (${key})` : label };
  return h("button.tool", { ...properties, "aria-label": label }, createIcon(icon));
}

export const createSection = (title, ...children) =>
  h("section", {}, title && h("h2", {}, title), ...children);

export const createHint = (text = "") => h("p.hint", {}, text);

export const createField = (label, control) => h("label.field", {}, h("span", {}, label), control);

/** Create a slider, logarithmic if `log`. The result's `input` is the range element. */
export function createSlider(label, binding, options) {
  const { min, max, step = 1, log, title = "", format = formatValue } = options;
  const [toTrack, fromTrack] = log
    ? [Math.log10, (x) => Number((10 ** x).toPrecision(2))]
    : [Number, Number];
  const range = { min: toTrack(min), max: toTrack(max), step: log ? 0.02 : step };
  const input = h("input", { type: "range", ...range, "aria-label": label });
  const output = h("output");
  let isPressed = false;
  input.oninput = () => {
    const value = Math.max(fromTrack(input.value), min);
    output.value = format(value);
    binding.slideValue(value);
  };
  for (const type of ["pointerdown", "pointerup", "pointercancel"]) {
    input.addEventListener(type, () => (isPressed = type === "pointerdown"));
  }
  input.onchange = () => binding.endGesture?.();
  binding.subscribe((value) => {
    if (isPressed) return;
    input.value = toTrack(value);
    output.value = format(value);
  });
  const element = h("div.slider", { title }, h("span", {}, label), output, input);
  return Object.assign(element, { input });
}

export const createSelect = (binding, parse = String) =>
  h("select", { onchange: ({ target }) => binding.setValue(parse(target.value)) });

/** Fill `select` with [value, label] pairs, unless it has them, and choose `value`. */
export function setOptions(select, options, value) {
  const key = JSON.stringify(options);
  if (select.optionsKey !== key) {
    select.optionsKey = key;
    select.replaceChildren(...options.map(([value, label]) => h("option", { value }, label)));
  }
  select.value = value;
}

export const toOptions = (columns) => columns.map(({ name, label }) => [name, label]);

/** Create radio buttons from [value, label] pairs. Each has its value in `dataset.value`. */
export function createRadioGroup(label, binding, options) {
  const buttons = options.map(([value, text]) => {
    const onclick = () => binding.setValue(value);
    return h("button", { type: "button", role: "radio", "data-value": value, onclick }, text);
  });
  binding.subscribe((value) => {
    for (const button of buttons) button.ariaChecked = button.dataset.value === value;
  });
  return h("div.segmented", { role: "radiogroup", "aria-label": label }, buttons);
}

export function createToggle(label, binding) {
  const input = h("input", { type: "checkbox", onchange: () => binding.setValue(input.checked) });
  binding.subscribe((value) => (input.checked = value));
  return h("label.toggle", {}, h("span", {}, label), input);
}

export const createNameInput = (label, properties = {}) =>
  h("input", { type: "text", maxLength: MAX_NAME_LENGTH, "aria-label": label, ...properties });

/**
 * Create an input for a name in a list. `beginRename` is called on focus and returns the function
 * that commits, so that the name goes to the item that was shown when typing began.
 */
export function createRenameInput(label, beginRename) {
  let commit;
  const input = createNameInput(label, {
    onfocus: () => (commit = beginRename()),
    onchange: () => commit(input.value),
    onblur: () => (input.value = input.defaultValue),
  });
  return input;
}

/** Set the value that Escape restores, and show it unless the user is typing. */
export function setInputValue(input, value) {
  input.defaultValue = value;
  if (!input.matches(":focus")) input.value = value;
}
