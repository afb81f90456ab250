// The connector for a browser tab: a WebSocket to the server that sent this page.

import { Connection } from "./connection.js";
import { mountViewer } from "./viewer.js";

const RECONNECT_DELAY_MS = 1500;

let socket;
const connection = new Connection((message) => socket.send(JSON.stringify(message)));

function connect() {
  socket = new WebSocket(new URL("socket", location.href).href.replace(/^http/, "ws"));
  socket.binaryType = "arraybuffer";
  socket.onopen = () => connection.open();
  socket.onclose = () => {
    connection.close();
    setTimeout(connect, RECONNECT_DELAY_MS);
  };
  // A message is the length of a JSON header, that header, and an optional image.
  socket.onmessage = ({ data }) => {
    const length = new DataView(data).getUint32(0);
    const header = JSON.parse(new TextDecoder().decode(new Uint8Array(data, 4, length)));
    connection.receive(header, new Uint8Array(data, 4 + length));
  };
}

const host = document.body.appendChild(document.createElement("div"));
host.id = "somscape";
Object.assign(host.style, { position: "fixed", inset: 0 });
const viewer = mountViewer(host, connection, await (await fetch("viewer.css")).text());
// The body has the focus at first, and again whenever a focused button is hidden.
addEventListener("keydown", (event) => event.target === document.body && viewer.onKeyDown(event));
connection.subscribe("data", (data) => (document.title = `${data.title} · somscape`));
connect();
