"use strict";
// Plotly takes every touch on a chart as a drag, so nothing could scroll from there. It is given mouse events
// instead: the browser's own for a tap, and these for a sideways swipe. An upright swipe is left to scroll.

const SWIPE_PIXELS = 8;

function shareTouches(chart) {
  const asMouse = (target, type, { clientX, clientY }) =>
    target.dispatchEvent(new MouseEvent(type, { clientX, clientY, bubbles: true, cancelable: true, buttons: 1 }));
  for (const type of ["touchstart", "touchmove", "touchend"]) {
    chart.addEventListener(type, (touch) => touch.stopPropagation(), { capture: true, passive: true });
  }
  let [down, isDragging] = [null, false];
  chart.onpointerdown = (pointer) => {
    if (pointer.pointerType === "touch" && pointer.isPrimary) down = pointer;
  };
  chart.onpointermove = (pointer) => {
    if (pointer.pointerId !== down?.pointerId) return;
    const [across, along] = [pointer.clientX - down.clientX, pointer.clientY - down.clientY].map(Math.abs);
    if (!isDragging && across > Math.max(along, SWIPE_PIXELS)) {
      isDragging = true;
      asMouse(down.target, "mousedown", down);
    }
    if (isDragging) asMouse(document.body, "mousemove", pointer);
  };
  chart.onpointerup = chart.onpointercancel = (pointer) => {
    if (isDragging) asMouse(document.body, "mouseup", pointer);
    [down, isDragging] = [null, false];
  };
}
