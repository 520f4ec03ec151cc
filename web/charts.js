// The server's last minute, from /metrics.

import { $, fromTemplate } from "./dom.js";

const PERIOD_MS = 1000;
const POINTS = 61;
// `least` is the minimum height of the y axis, so that an idle server's noise looks small.
const SERIES = [
  { title: "Running requests", least: 4, digits: 0, read: (now) => now.num_requests_running },
  { title: "Tokens a second", least: 50, digits: 0, read: throughput },
  { title: "Draft length", least: 2, digits: 1, read: (now) => now.spec_decode_draft_length },
];

export async function watchServer(container) {
  const charts = SERIES.map((series) => ({ ...series, figure: fromTemplate("chart"), values: [] }));
  for (const { figure, title } of charts) {
    $("span", figure).textContent = title;
    container.append(figure);
  }

  let before;
  for (;;) {
    const now = document.hidden ? undefined : await readMetrics().catch(() => undefined);
    for (const chart of charts) {
      chart.values = [...chart.values, now ? chart.read(now, before ?? now) : NaN].slice(-POINTS);
      draw(chart);
    }
    before = now;
    await new Promise((resolve) => setTimeout(resolve, PERIOD_MS));
  }
}

async function readMetrics() {
  const text = await (await fetch("metrics")).text();
  const samples = [...text.matchAll(/^asyncspec:(\w+)\{.*\} (\S+)$/gm)].map(([, name, value]) => [name, Number(value)]);
  return { ...Object.fromEntries(samples), ms: performance.now() };
}

function throughput(now, before) {
  return Math.max(0, 1000 * (now.generation_tokens_total - before.generation_tokens_total)) / (now.ms - before.ms || 1);
}

function draw({ figure, title, values, least, digits }) {
  const peak = Math.max(0, ...values.filter(Number.isFinite));
  const x = (index) => (100 * (POINTS - values.length + index)) / (POINTS - 1);
  const y = (value) => 100 - (100 * value) / Math.max(peak, least);
  const line = values.map((value, index) => `${x(index)},${y(value || 0)}`).join(" ");
  $("polyline", figure).setAttribute("points", line);
  $("polygon", figure).setAttribute("points", `${x(0)},100 ${line} 100,100`);

  const latest = values.at(-1);
  $("b", figure).textContent = Number.isFinite(latest) ? latest.toFixed(digits) : "–";
  $("small", figure).textContent = `peak ${peak.toFixed(digits)}`;
  $("svg", figure).ariaLabel = `${title} over the last minute`;
}
