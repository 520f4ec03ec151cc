// One WebSocket to /v1/responses, kept open, with each request in a lane of its own.

import { Failure, refusal } from "./failure.js";
import { write } from "./json.js";

const ENDINGS = ["response.completed", "response.incomplete", "response.failed"];
const RETRY_MS = { first: 500, longest: 5000 };
const FETCH_MS = 10000;
// Seconds without a message, after which the page asks for one, says that none came, and suspects the socket itself.
const QUIET = { probe: 2, silent: 6, suspect: 20 };

export class Connection {
  state = "connecting"; // then "open", "silent", "lost" or "locked"
  model = "";
  key = "";
  #socket;
  #onChange;
  #lanes = new Map(); // of the requests in flight, by stream_id
  #retryMs = RETRY_MS.first;
  #quiet = 0; // counted in ticks and not read from a clock, so that a tab that slept does not blame the server

  constructor(onChange) {
    this.#onChange = onChange;
    setInterval(() => this.#tick(), 1000);
  }

  async open(key = this.key) {
    this.key = key;
    // A browser hides why a WebSocket was refused, so a plain request finds out whether the key is good.
    try {
      const headers = key ? { Authorization: `Bearer ${utf8(key)}` } : {};
      const reply = await fetch("v1/models", { headers, signal: AbortSignal.timeout(FETCH_MS) });
      if (reply.status === 401) return this.#become("locked");
      this.model = (await reply.json()).data[0].id;
    } catch {
      return this.#retry();
    }

    const url = new URL("v1/responses", location.href.replace(/^http/, "ws"));
    this.#socket = new WebSocket(url, key ? ["asyncspec", `bearer.${base64url(key)}`] : []);
    this.#quiet = 0;
    this.#socket.onopen = () => {
      this.#retryMs = RETRY_MS.first;
      this.#hear();
    };
    this.#socket.onmessage = ({ data }) => {
      this.#hear();
      this.#receive(JSON.parse(data));
    };
    this.#socket.onclose = ({ code }) => this.#drop(code);
  }

  /** Resolves to the finished response. Once `signal` aborts, it is cancelled without waiting for the server. */
  async create(body, signal, onEvent) {
    if (this.#socket?.readyState !== WebSocket.OPEN) throw new Failure("The connection dropped.");
    const id = randomName();
    const guided = Boolean(body.structured_outputs || body.tools);
    this.#send({ ...body, type: "response.create", stream_id: id });
    try {
      return await new Promise((resolve, reject) => {
        this.#lanes.set(id, { resolve, reject, onEvent, guided });
        signal.addEventListener("abort", () => {
          if (this.#lanes.has(id)) this.#cancel(id);
          resolve({ status: "cancelled" });
        });
      });
    } finally {
      this.#lanes.delete(id);
    }
  }

  #cancel(id) {
    this.#send({ type: "response.cancel", stream_id: id });
  }

  #send(message) {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(write(message));
  }

  #receive(event) {
    // An error without a lane is about a message that the server could not read as far as its stream_id.
    const lanes = event.stream_id ? [this.#lanes.get(event.stream_id)] : [...this.#lanes.values()];
    for (const lane of lanes.filter(Boolean)) {
      if (event.type === "error") lane.reject(refusal(event, lane.guided));
      else lane.onEvent(event);
      if (ENDINGS.includes(event.type)) lane.resolve(event.response);
    }
  }

  #hear() {
    this.#quiet = 0;
    if (this.state !== "open") this.#become("open");
  }

  #tick() {
    if (!this.#socket) return;
    this.#quiet += 1;
    // A script cannot ping. But cancelling a lane that does not exist is refused at once, however busy the model is.
    if (this.#quiet === QUIET.probe) this.#cancel("probe");
    if (this.#quiet === QUIET.silent) this.#become("silent");
    if (this.#quiet >= QUIET.suspect && this.#quiet % 5 === 0) this.#dropIfDead();
  }

  /** A server that comes back goes on with its replies. The socket is given up only if it stays silent even then. */
  async #dropIfDead() {
    const reply = await fetch("health", { signal: AbortSignal.timeout(FETCH_MS) }).catch(() => undefined);
    if (reply?.ok) setTimeout(() => this.#socket && this.#quiet >= QUIET.suspect && this.#drop(), 2000);
  }

  #drop(code) {
    Object.assign(this.#socket, { onopen: null, onmessage: null, onclose: null }).close();
    this.#socket = undefined;
    const message = code === 1009 ? "The request is too large for this server." : "The connection dropped.";
    for (const lane of this.#lanes.values()) lane.reject(new Failure(message));
    this.#retry();
  }

  #retry() {
    this.#become("lost");
    setTimeout(() => this.open(), this.#retryMs);
    this.#retryMs = Math.min(this.#retryMs * 2, RETRY_MS.longest);
  }

  #become(state) {
    this.state = state;
    this.#onChange();
  }
}

// crypto.randomUUID exists only on HTTPS and localhost.
export const randomName = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

const utf8 = (text) => String.fromCharCode(...new TextEncoder().encode(text));
const base64url = (text) => btoa(utf8(text)).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
