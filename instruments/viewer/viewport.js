// Pans and zooms a scene inside an SVG element.

const ZOOM = { min: 0.03, readable: 0.9, fitted: 1.2, max: 3 };
const MARGIN = { x: 12, top: 4, bottom: 44 }; // The legend lies along the bottom.
const DRAG_THRESHOLD = 4;

export class Viewport {
  x = 0;
  y = 0;
  zoom = 1;
  dragged = false; // Whether the last press became a drag.

  constructor(frame, scene) {
    this.frame = frame;
    this.scene = scene;
    frame.addEventListener("wheel", (event) => this.#onWheel(event), { passive: false });
    frame.addEventListener("pointerdown", (event) => this.#onPress(event));
  }

  get room() {
    const { width, height } = this.frame.getBoundingClientRect();
    return { width: width - 2 * MARGIN.x, height: height - MARGIN.top - MARGIN.bottom };
  }

  fit({ width, height }) {
    const zoom = Math.min(this.room.width / width, this.room.height / height, ZOOM.fitted);
    this.#centre({ x: 0, y: 0, width, height }, Math.max(zoom, ZOOM.min));
  }

  focus(box) {
    this.#centre(box, Math.max(this.zoom, ZOOM.readable));
  }

  /** Keeps a box where it is on the screen, when a new layout has moved it in the scene. */
  follow(before, after) {
    this.#move(this.x + (before.x - after.x) * this.zoom, this.y + (before.y - after.y) * this.zoom, this.zoom);
  }

  #centre({ x, y, width, height }, zoom) {
    const [midX, midY] = [MARGIN.x + this.room.width / 2, MARGIN.top + this.room.height / 2];
    this.#move(midX - (x + width / 2) * zoom, midY - (y + height / 2) * zoom, zoom);
  }

  #move(x, y, zoom) {
    Object.assign(this, { x, y, zoom });
    this.scene.setAttribute("transform", `translate(${x} ${y}) scale(${zoom})`);
  }

  #onWheel(event) {
    event.preventDefault();
    const { left, top } = this.frame.getBoundingClientRect();
    const [x, y] = [event.clientX - left, event.clientY - top];
    const rate = event.ctrlKey ? 0.01 : 0.002; // A pinch arrives as small steps with ctrlKey set.
    const zoom = Math.min(Math.max(this.zoom * Math.exp(-event.deltaY * rate), ZOOM.min), ZOOM.max);
    this.#move(x - ((x - this.x) * zoom) / this.zoom, y - ((y - this.y) * zoom) / this.zoom, zoom);
  }

  #onPress(press) {
    if (press.button !== 0) return;
    const { x, y } = this;
    this.dragged = false;
    const drag = new AbortController();
    const onMove = (event) => {
      const [dx, dy] = [event.clientX - press.clientX, event.clientY - press.clientY];
      // Capturing the pointer takes the click away from the box under it, so only a real drag may.
      this.dragged ||= Math.hypot(dx, dy) > DRAG_THRESHOLD;
      if (this.dragged) this.frame.setPointerCapture(press.pointerId);
      if (this.frame.hasPointerCapture(press.pointerId)) this.#move(x + dx, y + dy, this.zoom);
    };
    addEventListener("pointermove", onMove, { signal: drag.signal });
    for (const end of ["pointerup", "pointercancel"])
      addEventListener(end, () => drag.abort(), { signal: drag.signal });
  }
}
