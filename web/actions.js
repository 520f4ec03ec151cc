// The three ways to run a request. Each resolves to its verdict, or throws a Failure.

import { compare, sameness } from "./compare.js";
import { randomName } from "./connection.js";
import { Failure } from "./failure.js";
import { seconds } from "./figures.js";
import { outcome } from "./outcome.js";

const CROWD = 12; // within the server's default of 16 lanes on a socket

/** One after the other, so they share no step. Each has its own salt, so neither reuses earlier pages or text. */
export async function race(body, attempt) {
  const [off, on] = attempt.results.showRace();
  for (const [lane, speculation, detail] of [
    [off, "off", "First, one token a step."],
    [on, "auto", "Now the same request and seed, with speculation."],
  ]) {
    attempt.results.say({ headline: "Racing…", detail });
    await play(lane, { ...body, speculation, cache_salt: randomName() }, attempt);
    if (attempt.signal.aborted) return { headline: "Stopped", detail: "A race needs both runs to finish." };
  }
  const { headline, detail } = compare(off, on);
  return { headline: [...headline, " ", sameness([off, on])], detail: `${detail} Both had seed ${body.seed}.` };
}

export async function run(body, attempt) {
  const [lane] = attempt.results.showLanes("Speculation on");
  attempt.results.say({ headline: "Running…", detail: "Each mark in the reply begins a step of the model." });
  const { headline } = await play(lane, body, attempt);
  return { headline, detail: `The seed was ${body.seed}.` };
}

export async function load(body, attempt) {
  const lanes = attempt.results.showLanes(...Array.from({ length: CROWD }, (_, index) => `#${index + 1}`));
  attempt.results.say({
    headline: `${CROWD} requests at once…`,
    detail: "Watch the draft length: as the steps fill up, only the surest guesses pay.",
  });
  const started = performance.now();
  const plays = lanes.map((lane) => play(lane, { ...body, cache_salt: randomName() }, attempt));
  const ends = await Promise.allSettled(plays);
  if (attempt.signal.aborted) return { headline: "Stopped", detail: "The requests were cancelled." };

  const failures = ends.filter(({ reason }) => reason).map(({ reason }) => reason);
  if (failures.length === CROWD) throw failures[0];
  const served = lanes.filter((_, index) => !ends[index].reason);
  const count = failures.length ? `${served.length} of ${CROWD}` : CROWD;
  const tokens = served.reduce((sum, lane) => sum + lane.tokens, 0);
  return {
    headline: [`${count} requests in ${seconds(performance.now() - started)} `, sameness(served)],
    detail: `They wrote ${tokens} tokens, each with seed ${body.seed} and a cache of its own.`,
    warnings: failures.map(({ message }) => message),
  };
}

/** Resolves to the reply's outcome. */
async function play(lane, body, { connection, results, signal }) {
  lane.start();
  try {
    const response = await connection.create({ ...body, trace: true }, signal, (event) => {
      lane.receive(event);
      results.showClocks();
    });
    if (response.status === "failed") throw new Failure(response.error.message);
    const ending = outcome(response, body.max_output_tokens);
    lane.finish(ending);
    return ending;
  } catch (error) {
    lane.finish({ tone: "bad", label: "✕ Failed" });
    throw error;
  }
}
