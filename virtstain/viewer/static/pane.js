// One slide on the page: its OpenSeadragon viewer, scale bar and overlay.
// Positions are in the pixels of the pane's group. A view is {x, y, zoom}: its centre, and screen pixels to one.

const { Point, Rect } = OpenSeadragon;
const LONGEST_BAR = 140;
const LEAST_RULED_SQUARE = 8;
const ROTATE_AND_FLIP = ["r", "f"];

export class Pane {
  constructor(section, index) {
    this.section = section;
    this.index = index;
    this.slide = JSON.parse(section.dataset.slide);
    const { x, y, width, height, scale, mpp } = this.slide;
    this.bounds = new Rect(x, y, width * scale, height * scale);
    this.mpp = mpp && mpp / scale;
    this.showsMap = true;
    this.viewer = OpenSeadragon({
      element: this.part(".image"),
      drawer: "canvas", // WebGL is emulated, slowly, on most remote desktops
      showNavigationControl: false,
      autoResize: false,
      preserveViewport: true,
      animationTime: 0.35,
      zoomPerScroll: 1.35,
      visibilityRatio: 0.1,
      gestureSettingsMouse: { clickToZoom: false, dblClickToZoom: true },
      immediateRender: true,
      maxTilesPerFrame: 4,
      imageLoaderLimit: 3, // a browser has six connections for all panes, and a request once sent is not dropped
      maxImageCacheCount: 120,
      timeout: 600_000, // the first view of a slide without a pyramid reads all of it
    });
    this.viewer.addHandler("canvas-key", (event) => {
      event.preventDefaultAction ||= ROTATE_AND_FLIP.includes(event.originalEvent.key.toLowerCase());
    });
  }

  part(selector) {
    return this.section.querySelector(selector);
  }

  // Nothing shows until `measure`.
  // `extent` is all that the group covers. An unseen image of that size lets the user move over all of it.
  async open(tileSize, extent) {
    const { width, height, levels, map } = this.slide;
    const add = (bounds, tileSource) =>
      new Promise((success, error) => {
        const place = { x: bounds.x, y: bounds.y, width: bounds.width };
        this.viewer.addTiledImage({ ...place, tileSource, opacity: 0, success, error });
      });
    // OpenSeadragon counts levels from the smallest, and the server from the largest.
    const getTileUrl = (level, column, row) => `tiles/${this.index}/${levels - 1 - level}/${column}/${row}.jpg`;
    const pyramid = { tileSize, minLevel: 0, maxLevel: levels - 1, getTileUrl };
    this.image = (await add(this.bounds, { ...pyramid, width, height })).item;
    this.image.addHandler("fully-loaded-change", () => this.annotate());
    this.viewer.addHandler("viewport-change", () => this.annotate());
    await add(extent, { ...pyramid, width: extent.width, height: extent.height });
    if (map) {
      const picture = Object.assign(new Image(), { src: map.picture });
      await picture.decode();
      this.map = picture;
    }
  }

  get size() {
    return this.viewer.viewport.getContainerSize();
  }

  // A hidden pane keeps its last size, and loads no tiles.
  measure() {
    const { clientWidth, clientHeight } = this.part(".image");
    const shown = clientWidth > 0 && clientHeight > 0;
    this.image.setOpacity(shown ? 1 : 0);
    if (shown) this.viewer.viewport.resize(new Point(clientWidth, clientHeight), false);
    this.viewer.forceRedraw();
  }

  fitting(bounds) {
    const zoom = 0.96 * Math.min(this.size.x / bounds.width, this.size.y / bounds.height);
    const { x, y } = bounds.getCenter();
    return { x, y, zoom };
  }

  limitZoom(least, most) {
    Object.assign(this.viewer.viewport, { minZoomLevel: least / this.size.x, maxZoomLevel: most / this.size.x });
  }

  get view() {
    const { x, y } = this.viewer.viewport.getCenter(true);
    return { x, y, zoom: this.viewer.viewport.getZoom(true) * this.size.x };
  }

  set view({ x, y, zoom }) {
    this.viewer.viewport.zoomTo(zoom / this.size.x, null, true).panTo(new Point(x, y), true);
    this.viewer.forceRedraw();
    this.annotate();
  }

  annotate() {
    const inView = this.bounds.intersection(this.viewer.viewport.getBounds(true)) !== null;
    this.part(".outside").hidden = inView;
    this.part(".loading").hidden = !inView || this.image.getFullyLoaded();
    if (this.mpp) this.drawScaleBar(this.mpp / this.view.zoom);
    if (this.map) this.drawMap(this.view);
  }

  drawScaleBar(micronsPerScreenPixel) {
    const most = LONGEST_BAR * micronsPerScreenPixel;
    const power = 10 ** Math.floor(Math.log10(most));
    const microns = power * ([5, 2].find((step) => step * power <= most) ?? 1);
    const [value, unit] = microns < 1000 ? [microns, "µm"] : [microns / 1000, "mm"];
    this.part(".scale span").textContent = `${Number(value.toPrecision(1))} ${unit}`;
    this.part(".scale i").style.width = `${microns / micronsPerScreenPixel}px`;
  }

  drawMap({ x, y, zoom }) {
    const canvas = Object.assign(this.part(".map"), { width: this.size.x, height: this.size.y });
    if (!this.showsMap) return;
    const { width, height, scale, map } = this.slide;
    const context = canvas.getContext("2d");
    context.translate(canvas.width / 2 + (this.bounds.x - x) * zoom, canvas.height / 2 + (this.bounds.y - y) * zoom);
    context.scale(zoom * scale, zoom * scale);
    context.rect(0, 0, width, height); // the last squares can overhang the slide
    context.clip();
    context.imageSmoothingEnabled = false;
    context.drawImage(this.map, 0, 0, this.map.width * map.cell, this.map.height * map.cell);
    if (map.cell * scale * zoom < LEAST_RULED_SQUARE) return;
    // Gaps between the squares keep an even tint from passing for stain.
    const gap = 2 / (zoom * scale);
    for (let left = map.cell; left < width; left += map.cell) context.clearRect(left - gap / 2, 0, gap, height);
    for (let top = map.cell; top < height; top += map.cell) context.clearRect(0, top - gap / 2, width, gap);
  }
}
