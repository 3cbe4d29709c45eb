// The page: keeps the panes' views in step, and works the controls.

import { Pane } from "./pane.js";

const MOST_ENLARGEMENT = 8;
const find = (selector) => document.querySelector(selector);
const main = find("main");
const panes = [...main.querySelectorAll("section")].map((section, index) => new Pane(section, index));

// Slides of a group are aligned, and share one view.
const groups = [...new Set(panes.map((pane) => pane.slide.group))].map((number) => {
  const members = panes.filter((pane) => pane.slide.group === number);
  const extent = members.map((pane) => pane.bounds).reduce((a, b) => a.union(b));
  return { members, extent, mpp: members[0].mpp, view: null };
});
const groupOf = (pane) => groups[pane.slide.group];
const shownPanes = () => panes.filter((pane) => !pane.section.hidden);

// The others follow the pane that was last touched, and never the reverse, so no move echoes.
let leader = null;

// Other groups make the same move on the screen, which keeps a line-up that was made by hand.
function moveTo(moved, view, except = null) {
  const before = moved.view;
  for (const group of find("#linked").checked ? groups : [moved]) {
    const ratio = before.zoom / group.view.zoom;
    group.view = {
      x: group.view.x + (view.x - before.x) * ratio,
      y: group.view.y + (view.y - before.y) * ratio,
      zoom: view.zoom / ratio,
    };
    for (const pane of group.members) if (pane !== except) pane.view = group.view;
  }
}

function jumpTo(group, view) {
  leader = null;
  moveTo(group, view);
}

function zoomBy(factor) {
  if (!shownPanes().includes(leader)) leader = shownPanes()[0];
  leader.viewer.viewport.zoomBy(factor).applyConstraints();
}

// On the first virtual slide, which may be a small region. With unaligned slides, whose matching place is
// unknown, on the whole of each, at one magnification.
function startViews() {
  const virtual = groups.length === 1 && panes.find((pane) => pane.slide.role === "virtual");
  for (const group of groups) group.view = shownPanes()[0].fitting(virtual ? virtual.bounds : group.extent);
  const measured = groups.filter((group) => group.mpp);
  const perMicron = Math.min(...measured.map((group) => group.view.zoom / group.mpp));
  for (const group of measured) group.view.zoom = perMicron * group.mpp;
}

function resize() {
  leader = null;
  for (const pane of panes) pane.measure();
  if (!groups[0].view) startViews();
  for (const { members, extent, view } of groups) {
    const finest = Math.min(...members.map((pane) => pane.slide.scale));
    for (const pane of members) {
      const whole = pane.fitting(extent).zoom;
      pane.limitZoom(Math.min(whole / 4, view.zoom), Math.max(MOST_ENLARGEMENT / finest, whole, view.zoom));
      pane.view = view;
    }
  }
}

function arrange() {
  const curtain = find("[name=mode]:checked").value === "curtain";
  const [left, right] = ["#left", "#right"].map((id) => panes[find(id).value]);
  main.classList.toggle("curtain", curtain);
  main.style.setProperty("--columns", panes.length > 3 ? Math.ceil(panes.length / 2) : panes.length);
  find("#curtain").hidden = find("#curtain-controls").hidden = !curtain;
  for (const pane of panes) {
    pane.section.hidden = curtain && pane !== left && pane !== right;
    pane.section.classList.toggle("left", pane === left);
    pane.section.classList.toggle("right", pane === right);
  }
  resize();
}

// Choosing the slide that is on the other side swaps the two.
function setUpChoices() {
  const choices = [find("#left"), find("#right")];
  let chosen = [0, Math.min(1, panes.length - 1)];
  const show = () => choices.forEach((choice, side) => (choice.value = chosen[side]));
  show();
  for (const choice of choices) {
    choice.addEventListener("change", () => {
      const [left, right] = choices.map(({ value }) => Number(value));
      chosen = left === right ? chosen.reverse() : [left, right];
      show();
      arrange();
    });
  }
}

function setUpCurtain() {
  const [slider, handle] = [find("#slider"), find("#curtain")];
  const draw = () => main.style.setProperty("--curtain", `${slider.value}%`);
  slider.addEventListener("input", draw);
  handle.addEventListener("pointerdown", (event) => handle.setPointerCapture(event.pointerId));
  handle.addEventListener("pointermove", (event) => {
    if (!handle.hasPointerCapture(event.pointerId)) return;
    const { left, width } = main.getBoundingClientRect();
    slider.value = (100 * (event.clientX - left)) / width;
    draw();
  });
  draw();
}

function showOverlay() {
  for (const pane of panes) {
    pane.showsMap = find("#overlay").checked;
    pane.annotate();
  }
}

function showFailure() {
  find("#failure").hidden = false;
}

async function showDamage() {
  const damaged = await (await fetch("damaged.json")).json();
  for (const pane of panes) pane.part(".damage").hidden = !damaged[pane.index];
}

await Promise.all(panes.map((pane) => pane.open(Number(main.dataset.tile), groupOf(pane).extent)));
setUpChoices();
setUpCurtain();
arrange();
showOverlay();

const sizes = new ResizeObserver(resize);
for (const pane of panes) {
  sizes.observe(pane.part(".image"));
  for (const type of ["pointerdown", "wheel", "keydown"]) {
    pane.part(".image").addEventListener(type, () => (leader = pane), { capture: true, passive: true });
  }
  pane.viewer.addHandler("viewport-change", () => leader === pane && moveTo(groupOf(pane), pane.view, pane));
  pane.viewer.addHandler("tile-load-failed", showFailure);
  pane.image.addHandler("fully-loaded-change", (event) => event.fullyLoaded && showDamage().catch(showFailure));
  pane.part(".fit").addEventListener("click", () => jumpTo(groupOf(pane), pane.fitting(pane.bounds)));
}
for (const mode of document.querySelectorAll("[name=mode]")) mode.addEventListener("change", arrange);
find("#overlay").addEventListener("change", showOverlay);
find("#zoom-in").addEventListener("click", () => zoomBy(2));
find("#zoom-out").addEventListener("click", () => zoomBy(0.5));
