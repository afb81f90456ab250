// The client side of the protocol: requests and replies, the replicated state, and frames.

export class Connection extends EventTarget {
  /** The state that Python holds, by part. */
  state = {};
  isOpen = false;
  /** By view name: the callback that receives each frame and its bitmap. */
  frameHandlers = {};

  #post;
  #lastRequestId = 0;
  #pendingRequests = new Map();
  #queuedUpdates = new Map();
  #subscriptions = [];
  #frameQueue = Promise.resolve();

  constructor(post) {
    super();
    this.#post = post;
  }

  open() {
    this.isOpen = true;
    this.#emit("connection");
    this.send("join");
  }

  close() {
    this.isOpen = false;
    this.#queuedUpdates.clear();
    for (const { reject } of this.#pendingRequests.values()) {
      reject(new Error("The connection was lost."));
    }
    this.#pendingRequests.clear();
    this.#emit("connection");
  }

  get hasPendingRequests() {
    return this.#pendingRequests.size > 0;
  }

  /** Send a request with the state version on screen. Return its result, or throw its error. */
  request(type, values = {}) {
    if (!this.isOpen) return Promise.reject(new Error("The explorer is not connected."));
    const id = ++this.#lastRequestId;
    const reply = Promise.withResolvers();
    this.#pendingRequests.set(id, reply);
    this.#post({ id, type, version: this.state.version, ...values });
    this.#emit("activity");
    return reply.promise;
  }

  /** Like `request`, but an error is shown to the user and the result is `undefined`. */
  async send(type, values) {
    try {
      const result = await this.request(type, values);
      if (result?.notice) this.notify(result.notice);
      return result;
    } catch (error) {
      if (this.isOpen) this.notify(error.message, true);
      // The control that sent a refused value goes back to the value in use.
      this.#subscriptions.forEach((subscription) => this.#deliver(subscription));
    }
  }

  /** Send one request per `key` at a time, merging those that arrive meanwhile. */
  async sendCoalesced(type, values, key = type) {
    const isInFlight = this.#queuedUpdates.has(key);
    this.#queuedUpdates.set(key, { ...this.#queuedUpdates.get(key), ...values });
    if (isInFlight) return;
    for (let update; (update = this.#queuedUpdates.get(key));) {
      this.#queuedUpdates.set(key, null);
      await this.send(type, update);
    }
    this.#queuedUpdates.delete(key);
  }

  /** Drop the update that `sendCoalesced` has not sent yet. */
  dropQueued(key) {
    if (this.#queuedUpdates.get(key)) this.#queuedUpdates.set(key, null);
  }

  notify(text, isError = false) {
    this.#emit("notice", { text, isError });
  }

  /** Call `listener` with the named parts of the state, now and whenever one changes. */
  subscribe(names, listener) {
    const subscription = { names: [names].flat(), listener };
    this.#subscriptions.push(subscription);
    this.#deliver(subscription);
  }

  on(event, listener) {
    this.addEventListener(event, ({ detail }) => listener(detail));
  }

  receive(message, image) {
    if (message.type === "frame") {
      // Images decode concurrently, and must still be shown in order.
      const bitmap = createImageBitmap(new Blob([image]), { colorSpaceConversion: "none" });
      this.#frameQueue = this.#frameQueue
        .then(() => this.#showFrame(message, bitmap))
        .catch(reportError);
    } else if (message.type === "state") {
      Object.assign(this.state, message.parts);
      for (const subscription of this.#subscriptions) {
        if (subscription.names.some((name) => name in message.parts)) this.#deliver(subscription);
      }
    } else {
      const reply = this.#pendingRequests.get(message.id);
      this.#pendingRequests.delete(message.id);
      if (!message.error) reply?.resolve(message.result);
      else if (reply) reply.reject(new Error(message.error));
      else this.notify(message.error, true);
    }
    this.#emit("activity");
  }

  async #showFrame(frame, bitmap) {
    try {
      this.frameHandlers[frame.view](frame, await bitmap);
    } finally {
      if (this.isOpen) this.#post({ type: "acknowledge_frame" });
    }
  }

  #deliver({ names, listener }) {
    if (names.every((name) => name in this.state)) {
      listener(...names.map((name) => this.state[name]));
    }
  }

  #emit(event, detail) {
    this.dispatchEvent(new CustomEvent(event, { detail }));
  }
}
