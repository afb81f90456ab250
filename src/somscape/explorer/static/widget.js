// The connector for notebooks. anywidget loads one module, so the others come as text.

/** Return a function that imports a module of `sources`, and the object URLs that it creates. */
function createLoader(sources) {
  const urls = new Map();
  const getUrl = (name) => {
    if (!urls.has(name)) {
      const source = sources[name].replace(
        /from "\.\/([\w.]+)"/g,
        (_, other) => `from "${getUrl(other)}"`,
      );
      urls.set(name, URL.createObjectURL(new Blob([source], { type: "text/javascript" })));
    }
    return urls.get(name);
  };
  return [(name) => import(getUrl(name)), urls];
}

async function render({ model, el }) {
  const sources = model.get("_sources");
  const [importModule, urls] = createLoader(sources);
  const [{ Connection }, { mountViewer }] = await Promise.all(
    ["connection.js", "viewer.js"].map(importModule),
  );
  urls.forEach((url) => URL.revokeObjectURL(url));

  // Every view of a widget receives all its messages, so each has a client id.
  const client = crypto.getRandomValues(new Uint32Array(2)).join("-");
  const connection = new Connection((message) => model.send({ client, message }));
  const onMessage = (content, buffers) => {
    if (content.client === client) connection.receive(content.message, buffers?.[0]);
  };
  model.on("msg:custom", onMessage);

  const host = el.appendChild(document.createElement("div"));
  host.className = "somscape embedded";
  const updateHeight = () => (host.style.height = `${model.get("height")}px`);
  model.on("change:height", updateHeight);
  updateHeight();
  host.dataset.lmSuppressShortcuts = "true"; // Otherwise JupyterLab handles the keys.
  const viewer = mountViewer(host, connection, sources["viewer.css"]);
  connection.open();

  return () => {
    model.off("msg:custom", onMessage);
    model.off("change:height", updateHeight);
    viewer.destroy();
    model.send({ client, message: null });
  };
}

export default { render };
