// The plot of one column against another. Both axes run from 0 to 1 over the transformed values.

import { h } from "./dom.js";
import { FONT, resetCanvas } from "./drawing.js";
import { RowView } from "./row_view.js";

const PADDING = 0.04;
/** Match the insets of `.view.plot` in the style sheet. */
const Y_AXIS_WIDTH_PX = 60;
const TOP_MARGIN_PX = 8;

export class PlotView extends RowView {
  axisCanvas = h("canvas.axes");
  /** Called with the overlay's context. `GateGestures` sets it. */
  drawGates = null;

  constructor(connection) {
    super(connection, "plot", "Plot");
    let axesKey;
    connection.subscribe(["data", "plot", "style"], (data, plot) => {
      const key = JSON.stringify([data.id, plot?.titles]);
      if (key !== axesKey) this.fitContent();
      axesKey = key;
      this.requestRedraw();
    });
  }

  fitCamera() {
    const [xScale, yScale] = [this.camera.width, this.camera.height].map(
      (size) => size / (1 + 2 * PADDING),
    );
    this.camera.update({ x: 0.5, y: 0.5, xScale, yScale });
  }

  showFrame(frame, bitmap) {
    if (JSON.stringify(frame.ticks) !== JSON.stringify(this.frame?.ticks)) this.requestRedraw();
    super.showFrame(frame, bitmap);
  }

  drawOverlay(context) {
    const { plot } = this.connection.state;
    if (!plot || !this.frame) return;
    this.drawGates(context);
    this.#drawAxes(plot);
  }

  #drawAxes(plot) {
    const { camera, axisCanvas, theme } = this;
    const size = { width: axisCanvas.clientWidth, height: axisCanvas.clientHeight };
    const context = resetCanvas(axisCanvas, { ...camera.viewport, ...size });
    context.translate(Y_AXIS_WIDTH_PX, TOP_MARGIN_PX);
    Object.assign(context, { fillStyle: theme.muted, font: `11px ${FONT}` });
    Object.assign(context, { textAlign: "center", textBaseline: "middle" });
    context.fillRect(-1, 0, 1, camera.height + 1);
    context.fillRect(0, camera.height, camera.width, 1);
    const [xTicks, yTicks] = this.frame.ticks;
    for (const { position, label } of xTicks) {
      const x = Math.round(camera.toScreen([position, 0])[0]);
      if (x < 0 || x > camera.width) continue;
      context.fillRect(x, camera.height, 1, label ? 6 : 3);
      context.fillText(label, x, camera.height + 15);
    }
    context.textAlign = "right";
    for (const { position, label } of yTicks) {
      const y = Math.round(camera.toScreen([0, position])[1]);
      if (y < 0 || y > camera.height) continue;
      context.fillRect(0, y, label ? -6 : -3, 1);
      context.fillText(label, -8, y, Y_AXIS_WIDTH_PX - 26);
    }
    Object.assign(context, { fillStyle: theme.foreground, font: `600 12px ${FONT}` });
    context.textAlign = "center";
    context.fillText(plot.titles[0], camera.width / 2, camera.height + 31, camera.width);
    context.rotate(-Math.PI / 2);
    context.fillText(plot.titles[1], -camera.height / 2, 11 - Y_AXIS_WIDTH_PX, camera.height);
  }
}
