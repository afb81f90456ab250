// The transform between data and screen coordinates. Data y points up; scales are pixels per unit.

import { clamp } from "./dom.js";

const MIN_SCALE = 1e-3;
const MAX_SCALE = 1e6;

export class Camera {
  x = 0;
  y = 0;
  xScale = 10;
  yScale = 10;
  width = 0;
  height = 0;

  constructor(onChange) {
    this.onChange = onChange;
  }

  get viewport() {
    const { x, y, xScale, yScale, width, height } = this;
    const pixelRatio = clamp(devicePixelRatio, 1, 2);
    return { x, y, x_scale: xScale, y_scale: yScale, width, height, pixel_ratio: pixelRatio };
  }

  update(values) {
    Object.assign(this, values);
    this.xScale = clamp(this.xScale, MIN_SCALE, MAX_SCALE);
    this.yScale = clamp(this.yScale, MIN_SCALE, MAX_SCALE);
    this.onChange();
  }

  toScreen([x, y]) {
    return [
      this.width / 2 + (x - this.x) * this.xScale,
      this.height / 2 - (y - this.y) * this.yScale,
    ];
  }

  toData([x, y]) {
    return [
      this.x + (x - this.width / 2) / this.xScale,
      this.y - (y - this.height / 2) / this.yScale,
    ];
  }

  pan(dx, dy) {
    this.update({ x: this.x - dx / this.xScale, y: this.y + dy / this.yScale });
  }

  /** Zoom around the screen position `point`. */
  zoom(factor, point = [this.width / 2, this.height / 2]) {
    const anchor = this.toData(point);
    const scales = [this.xScale, this.yScale];
    factor = clamp(factor, MIN_SCALE / Math.min(...scales), MAX_SCALE / Math.max(...scales));
    [this.xScale, this.yScale] = scales.map((scale) => scale * factor);
    const [x, y] = this.toScreen(anchor);
    this.pan(point[0] - x, point[1] - y);
  }
}
