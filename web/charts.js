// The server's last minute, from /metrics.

import { $, fromTemplate } from "./dom.js";
import { fixed } from "./figures.js";

const PERIOD_MS = 1000;
const SPAN_MS = 60000;
const PATIENCE_MS = 3000;
// `least` is the minimum height of the y axis, so that an idle server's noise looks small.
const SERIES = [
  { title: "Running", least: 4, digits: 0, read: (now) => now.num_requests_running },
  { title: "Tokens/s", least: 50, digits: 0, read: throughput },
  { title: "Draft length", least: 2, digits: 1, read: (now) => now.spec_decode_draft_length },
];

export async function watchServer(container) {
  const charts = SERIES.map((series) => ({ ...series, figure: fromTemplate("chart"), points: [] }));
  for (const { figure, title } of charts) {
    $("span", figure).textContent = title;
    container.append(figure);
  }

  let before = {};
  for (;;) {
    const metrics = document.hidden ? {} : await readMetrics().catch(() => ({}));
    const now = { ...metrics, ms: performance.now() };
    for (const chart of charts) {
      chart.points.push({ ms: now.ms, value: chart.read(now, before) });
      chart.points = chart.points.filter(({ ms }) => now.ms - ms <= SPAN_MS);
      draw(chart);
    }
    before = now;
    await new Promise((resolve) => setTimeout(resolve, PERIOD_MS));
  }
}

async function readMetrics() {
  const text = await (await fetch("metrics", { signal: AbortSignal.timeout(PATIENCE_MS) })).text();
  const samples = [...text.matchAll(/^asyncspec:(\w+)\{.*\} (\S+)$/gm)].map(([, name, value]) => [name, Number(value)]);
  return Object.fromEntries(samples);
}

function throughput(now, before) {
  return Math.max(0, 1000 * (now.generation_tokens_total - before.generation_tokens_total)) / (now.ms - before.ms);
}

function draw({ figure, title, points, least, digits }) {
  const latest = points.at(-1);
  const runs = [[]]; // a reading that is missing leaves a gap, since it is not a zero
  for (const point of points) {
    if (Number.isFinite(point.value)) runs.at(-1).push(point);
    else runs.push([]);
  }
  const peak = Math.max(...runs.flat().map(({ value }) => value));
  const x = ({ ms }) => 100 - (100 * (latest.ms - ms)) / SPAN_MS;
  const y = ({ value }) => 100 - (100 * value) / Math.max(peak, least);
  const line = (run) => run.map((point) => `${x(point)},${y(point)}`).join(" ");
  const path = (shape) => runs.map((run) => (run.length ? shape(run) : "")).join("");
  $(".line", figure).setAttribute("d", path((run) => `M${line(run)}`));
  $(".area", figure).setAttribute("d", path((run) => `M${x(run[0])},100 ${line(run)} V100`));

  $("b", figure).textContent = fixed(latest.value, digits);
  $("small", figure).textContent = `peak ${fixed(peak, digits)}`;
  $("svg", figure).ariaLabel = `${title} over the last minute`;
}
