// One WebSocket to /v1/responses, kept open, with each request in a lane of its own.

const ENDINGS = ["response.completed", "response.incomplete", "response.failed"];
const RETRY_MS = { first: 500, longest: 5000 };

/** The server refused a request, or the connection dropped under it. */
export class Failure extends Error {
  constructor({ message, param }, status) {
    super(message);
    Object.assign(this, { param, status });
  }
}

export class Connection {
  state = "connecting"; // then "open", "lost" or "locked"
  model = "";
  key = "";
  #socket;
  #onChange;
  #lanes = new Map(); // of the requests in flight, by stream_id
  #retryMs = RETRY_MS.first;

  constructor(onChange) {
    this.#onChange = onChange;
  }

  async open(key = this.key) {
    this.key = key;
    // A browser hides why a WebSocket was refused, so a plain request finds out whether the key is good.
    try {
      const headers = key ? { Authorization: `Bearer ${utf8(key)}` } : {};
      const reply = await fetch("v1/models", { headers });
      if (reply.status === 401) return this.#become("locked");
      this.model = (await reply.json()).data[0].id;
    } catch {
      return this.#retry();
    }

    const url = new URL("v1/responses", location.href.replace(/^http/, "ws"));
    this.#socket = new WebSocket(url, key ? ["asyncspec", `bearer.${base64url(key)}`] : []);
    this.#socket.onopen = () => {
      this.#retryMs = RETRY_MS.first;
      this.#become("open");
    };
    this.#socket.onmessage = ({ data }) => this.#receive(JSON.parse(data));
    this.#socket.onclose = ({ code }) => {
      const message = code === 1009 ? "The request is too large for this server." : "The connection dropped.";
      for (const lane of this.#lanes.values()) lane.reject(new Failure({ message }));
      this.#retry();
    };
  }

  /** Resolves to the finished response. */
  async create(body, onEvent = () => {}) {
    if (this.state !== "open") throw new Failure({ message: "The connection dropped." });
    const id = randomName();
    this.#send({ ...body, type: "response.create", stream_id: id });
    try {
      return await new Promise((resolve, reject) => this.#lanes.set(id, { resolve, reject, onEvent }));
    } finally {
      this.#lanes.delete(id);
    }
  }

  cancelAll() {
    for (const id of this.#lanes.keys()) this.#send({ type: "response.cancel", stream_id: id });
  }

  #send(message) {
    this.#socket.send(JSON.stringify(message));
  }

  #receive(event) {
    // An error without a lane is about a message that the server could not read as far as its stream_id.
    const lanes = event.stream_id ? [this.#lanes.get(event.stream_id)] : [...this.#lanes.values()];
    for (const lane of lanes.filter(Boolean)) {
      if (event.type === "error") lane.reject(new Failure(event.error, event.status));
      else lane.onEvent(event);
      if (ENDINGS.includes(event.type)) lane.resolve(event.response);
    }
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
