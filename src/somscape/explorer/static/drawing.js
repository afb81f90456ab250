// Canvas primitives for what is drawn over the rendered rows.

export const FONT = '-apple-system, "Segoe UI", Inter, Roboto, "Liberation Sans", sans-serif';
export const THEMES = {
  light: { foreground: "#1c2333", background: "#ffffff", accent: "#2f62e8", muted: "#626c80" },
  dark: { foreground: "#e9edf6", background: "#10131a", accent: "#7ea4ff", muted: "#97a1b6" },
};
export const PIN_COLOR = "#e8502f";

const MAX_LABEL_WIDTH_PX = 220;
const sprites = new Map();

/** Clear `canvas` at that size, and return its context in CSS pixels. */
export function resetCanvas(canvas, { width, height, pixel_ratio: pixelRatio }) {
  const size = { width: Math.round(width * pixelRatio), height: Math.round(height * pixelRatio) };
  if (canvas.width !== size.width || canvas.height !== size.height) Object.assign(canvas, size);
  const context = canvas.getContext("2d");
  context.setTransform(pixelRatio, 0, 0, pixelRatio, 0, 0);
  context.clearRect(0, 0, width, height);
  return context;
}

export function drawEdges(context, points, edges, { foreground }) {
  context.strokeStyle = `${foreground}38`;
  context.lineWidth = 0.7;
  for (const [a, b] of edges) {
    context.beginPath(); // Many short paths draw faster than one self-intersecting path.
    context.moveTo(...points[a]);
    context.lineTo(...points[b]);
    context.stroke();
  }
}

/** Return the cached bitmap of a dot, in device pixels. */
function getSprite(radius, fill, stroke, pixelRatio) {
  const key = [radius, fill, stroke, pixelRatio].join();
  if (!sprites.has(key)) {
    const size = Math.ceil((radius + 1.5) * pixelRatio) * 2;
    const context = new OffscreenCanvas(size, size).getContext("2d");
    Object.assign(context, { fillStyle: fill, strokeStyle: stroke, lineWidth: pixelRatio });
    context.arc(size / 2, size / 2, (radius + 0.5) * pixelRatio, 0, 2 * Math.PI);
    context.fill();
    context.stroke();
    sprites.set(key, context.canvas.transferToImageBitmap());
  }
  return sprites.get(key);
}

/** Copy one sprite to each point, which is faster than drawing arcs. */
export function drawDots(context, points, radius, fill, stroke) {
  const pixelRatio = context.getTransform().a;
  const sprite = getSprite(radius, fill, stroke, pixelRatio);
  const toCorner = (value) => Math.round(value * pixelRatio - sprite.width / 2);
  context.save();
  context.resetTransform();
  for (const [x, y] of points) context.drawImage(sprite, toCorner(x), toCorner(y));
  context.restore();
}

/** Draw each `{ text, point }` above its point, unless it overlaps an earlier label. */
export function drawLabels(context, labels, { foreground, background }) {
  Object.assign(context, { font: `600 12px ${FONT}`, textAlign: "center", textBaseline: "middle" });
  const boxes = [];
  for (const { text, point } of labels) {
    const [x, y] = [point[0], point[1] - 14];
    const halfWidth = Math.min(context.measureText(text).width, MAX_LABEL_WIDTH_PX) / 2 + 5;
    const overlaps = (box) =>
      Math.abs(box.x - x) < box.halfWidth + halfWidth && Math.abs(box.y - y) < 19;
    if (boxes.some(overlaps)) continue;
    boxes.push({ x, y, halfWidth });
    context.fillStyle = `${background}d0`;
    context.beginPath();
    context.roundRect(x - halfWidth, y - 9, 2 * halfWidth, 18, 5);
    context.fill();
    context.fillStyle = foreground;
    context.fillText(text, x, y + 0.5, MAX_LABEL_WIDTH_PX);
  }
}

export function drawPolygon(context, points, stroke, fill = `${stroke}20`) {
  Object.assign(context, { fillStyle: fill, strokeStyle: stroke, lineWidth: 1.5 });
  context.beginPath();
  for (const point of points) context.lineTo(...point);
  context.closePath();
  context.fill("evenodd");
  context.stroke();
}

export const getCorners = ([x0, y0], [x1, y1]) => [
  [x0, y0],
  [x1, y0],
  [x1, y1],
  [x0, y1],
];
