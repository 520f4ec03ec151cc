// Joins the controls to the connection and the results.

import { load, race, run } from "./actions.js";
import { watchServer } from "./charts.js";
import { Connection } from "./connection.js";
import { $, isTyping, setEnabled } from "./dom.js";
import { Failure } from "./failure.js";
import { RequestForm } from "./form.js";
import { Results } from "./results.js";
import { curl, python } from "./snippets.js";

const ACTIONS = { race, run, load };

const results = new Results();
const connection = new Connection(showConnection);
const form = new RequestForm($("#request"), { onEdit, onReplace });
let running; // the AbortController of the attempt in progress
// For an empty Seed. Copied code gets the seed of the result on the page, or else that of the next run.
const seeds = { shown: undefined, next: randomSeed() };

async function attempt(action) {
  if (running || connection.state !== "open") return;
  hideSnippet();
  const body = readRequest(seeds.next);
  if (!body) return;
  Object.assign(seeds, { shown: body.seed, next: randomSeed() });

  const own = (running = new AbortController());
  showButtons();
  try {
    const pending = action(body, { connection, results, signal: own.signal });
    results.reveal();
    const verdict = await pending;
    if (running === own) results.say(verdict);
  } catch (error) {
    if (running === own) showFailure(error, true);
  } finally {
    if (running === own) running = undefined;
    showButtons();
  }
}

async function copy(write) {
  hideSnippet();
  const body = readRequest(seeds.shown ?? seeds.next);
  if (!body) return;
  const needsKey = Boolean(connection.key) || connection.state === "locked";
  const snippet = Object.assign($("#snippet"), { value: write(body, needsKey), hidden: false });
  try {
    await navigator.clipboard.writeText(snippet.value);
    $("#copied").textContent = "Copied.";
  } catch {
    snippet.select(); // the clipboard is closed to pages on plain HTTP, localhost aside
    $("#copied").textContent = "Press Ctrl+C or ⌘C to copy.";
  }
}

/** Undefined if the form cannot be read, which the page then says. */
function readRequest(spareSeed) {
  try {
    return { model: connection.model, ...form.read(spareSeed) };
  } catch (error) {
    showFailure(error, false);
  }
}

/** `own` is whether the failure ends the attempt in progress. If not, that attempt keeps its place. */
function showFailure(error, own) {
  if (!(error instanceof Failure)) throw error;
  if (own || !running) {
    results.fail(error, own);
    seeds.shown = undefined;
  }
  hideSnippet();
  form.blame(error);
}

function onEdit() {
  hideSnippet();
  results.markStale();
}

function onReplace() {
  running?.abort();
  running = seeds.shown = undefined;
  hideSnippet();
  results.clear();
}

function randomSeed() {
  return crypto.getRandomValues(new Uint32Array(1))[0];
}

function hideSnippet() {
  $("#snippet").hidden = true;
  $("#copied").textContent = "";
}

function showButtons() {
  for (const id of Object.keys(ACTIONS)) setEnabled($(`#${id}`), !running && connection.state === "open");
  setEnabled($("#stop"), Boolean(running));
}

function showConnection() {
  const { state, model, key } = connection;
  const texts = {
    open: `Connected to ${model}`,
    silent: "The server is not answering. Waiting…",
    lost: "Connection lost. Reconnecting…",
    locked: key ? "The server refused that key." : "This server needs an API key.",
  };
  Object.assign($("#connection"), { className: state === "open" ? "good" : "bad", textContent: texts[state] });
  $("#key-form").hidden = state !== "locked";
  if (state === "locked" && !(isTyping() && $("#request").contains(document.activeElement))) {
    $("#key-form input").select();
  }
  results.showSilence(state === "silent");
  showButtons();
}

$("#request").onsubmit = (event) => {
  event.preventDefault();
  attempt(ACTIONS[event.submitter.id]);
};
$("#request").onkeydown = (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  attempt(race);
};
$("#stop").onclick = () => running?.abort();
$("#curl").onclick = () => copy(curl);
$("#python").onclick = () => copy(python);
$("#key-form").onsubmit = (event) => {
  event.preventDefault();
  event.target.hidden = true;
  connection.open(event.target.elements.key.value.trim());
};

results.clear();
connection.open();
watchServer($("#charts"));
