// What the buttons do.

import { watchServer } from "./charts.js";
import { Connection, Failure, randomName } from "./connection.js";
import { $, span } from "./dom.js";
import { RequestForm } from "./form.js";
import { Lane } from "./lane.js";
import { curl, python } from "./snippets.js";

const CROWD = 12; // within the server's default of 16 lanes on a socket
const ACTIONS = { race, run, load };

const form = new RequestForm($("#request"));
const connection = new Connection(showConnection);
let busy = false;
let lanes = [];

/** One after the other, so they share no step. Each has its own salt, so neither reuses earlier pages or text. */
async function race(body) {
  const [off, on] = showRace();
  const seeded = { seed: crypto.getRandomValues(new Uint32Array(1))[0], ...body };
  for (const [lane, speculation] of [
    [off, "off"],
    [on, "auto"],
  ]) {
    say("Racing…", lane === off ? "First, one token a step." : "Now the same request and seed, with speculation.");
    const { status } = await play(lane, { ...seeded, speculation, cache_salt: randomName() });
    if (status === "cancelled") return say("Stopped", "A race needs both runs to finish.");
  }

  const decoding = on.rate / off.rate;
  const whole = off.totalMs / on.totalMs;
  const [ratio, basis] = Number.isFinite(decoding)
    ? [decoding, `In tokens a second; ${times(whole)} with the prompt's time counted.`]
    : [whole, "With the prompt's time counted, since the reply came in one piece."];
  const same = on.text === off.text ? span("badge good", "✓ Identical text") : span("badge bad", "✕ The texts differ");
  say(
    [span("ratio", times(ratio)), " as fast with speculation ", same],
    `${basis} Both runs had seed ${seeded.seed} and a cold cache.`,
  );
}

async function run(body) {
  const [lane] = showLanes("Speculation on");
  say("Running…", "Each mark in the reply begins a step of the model.");
  const { status, seed } = await play(lane, body);
  say(status === "cancelled" ? "Stopped" : "Done", `Seed ${seed} gives this reply again.`);
}

async function load(body) {
  say(`${CROWD} requests at once…`, "Watch the draft length: as the steps fill up, only the surest guesses pay.");
  const [lane] = showLanes(`One of ${CROWD}`);
  const own = () => ({ ...body, cache_salt: randomName() });
  const started = performance.now();
  const others = Array.from({ length: CROWD - 1 }, () => connection.create(own()));
  const responses = await Promise.all([play(lane, own()), ...others]);
  if (responses.some(({ status }) => status === "cancelled")) return say("Stopped", "The requests were cancelled.");

  const tokens = responses.reduce((sum, { usage }) => sum + (usage?.output_tokens ?? 0), 0);
  const seconds = (performance.now() - started) / 1000;
  say(`${CROWD} requests in ${seconds.toFixed(1)} s`, `They wrote ${tokens} tokens, and shared nothing but the steps.`);
}

async function play(lane, body) {
  lane.start();
  try {
    const response = await connection.create({ ...body, trace: true }, ({ trace }) => {
      if (!trace) return;
      lane.add(trace);
      const longest = Math.max(...lanes.map((each) => each.totalMs));
      for (const each of lanes) each.showClock(longest);
    });
    if (response.status === "failed") throw new Failure(response.error);
    lane.finish(response, Boolean(body.structured_outputs || body.tools));
    return response;
  } catch (error) {
    lane.fail();
    throw error;
  }
}

async function attempt(action) {
  form.clearErrors();
  try {
    await action({ model: connection.model, ...form.read() });
  } catch (error) {
    if (!(error instanceof Failure)) throw error;
    say("That did not work", error.message);
    form.blame(error);
  }
}

async function copy(write, body) {
  const snippet = Object.assign($("#snippet"), { value: write(body, Boolean(connection.key)), hidden: false });
  try {
    await navigator.clipboard.writeText(snippet.value);
    $("#copied").textContent = "Copied.";
  } catch {
    snippet.select(); // the clipboard is closed to pages on plain HTTP, localhost aside
    $("#copied").textContent = "Press Ctrl+C or ⌘C to copy.";
  }
}

const times = (ratio) => `${ratio.toFixed(1)}×`;

function say(headline, detail) {
  $("#verdict h2").replaceChildren(...[headline].flat());
  $("#verdict p").textContent = detail;
}

function showLanes(...titles) {
  lanes = titles.map((title) => new Lane(title));
  $("#lanes").replaceChildren(...lanes.map((lane) => lane.element));
  return lanes;
}

function showRace() {
  const [off, on] = showLanes("Speculation off", "Speculation on");
  off.explain("Each step of the model writes one token.");
  on.explain("Each step also checks a run of guesses, and keeps those that the model would have written.");
  return [off, on];
}

function showButtons() {
  for (const id of Object.keys(ACTIONS)) $(`#${id}`).disabled = busy || connection.state !== "open";
  $("#stop").disabled = !busy;
}

function showConnection() {
  const { state, model, key } = connection;
  const texts = {
    open: `Connected to ${model}`,
    lost: "Connection lost. Reconnecting…",
    locked: key ? "The server refused that key." : "This server needs an API key.",
  };
  Object.assign($("#connection"), { className: state === "open" ? "good" : "bad", textContent: texts[state] });
  $("#key-form").hidden = state !== "locked";
  if (state === "locked") $("#key-form input").select();
  showButtons();
}

$("#request").onsubmit = async (event) => {
  event.preventDefault();
  const button = event.submitter;
  busy = true;
  showButtons();
  $("#stop").focus({ preventScroll: true }); // a disabled button would lose the keyboard's place
  if (button.id !== "load") $("#verdict").scrollIntoView({ block: "nearest" });
  try {
    await attempt(ACTIONS[button.id]);
  } finally {
    const waiting = document.activeElement === $("#stop");
    connection.cancelAll(); // if one request of a crowd failed, stop the others
    busy = false;
    showButtons();
    if (waiting) button.focus({ preventScroll: true });
  }
};
$("#request").onkeydown = ({ key, ctrlKey, metaKey }) => {
  if (key === "Enter" && (ctrlKey || metaKey)) $("#race").click();
};
$("#stop").onclick = () => connection.cancelAll();
$("#curl").onclick = () => attempt((body) => copy(curl, body));
$("#python").onclick = () => attempt((body) => copy(python, body));
$("#key-form").onsubmit = (event) => {
  event.preventDefault();
  event.target.hidden = true;
  connection.open(event.target.elements.key.value.trim());
};

showRace();
say(
  "Press Race",
  "One request runs twice, with speculation off and then on. The text should be the same, and the wait shorter.",
);
connection.open();
watchServer($("#charts"));
