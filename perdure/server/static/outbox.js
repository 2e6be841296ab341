// The messages that this tab has sent and the transcript does not show yet. They outlast a reload.

import { storageName } from "./api.js";

export class Outbox {
  #name;

  constructor(sessionId) {
    this.#name = storageName(`outbox:${sessionId}`);
    this.messages = JSON.parse(sessionStorage.getItem(this.#name)) ?? [];
  }

  /** `since` is how many messages the transcript held when this one was sent. */
  add(message, since) {
    this.#keep([...this.messages, { ...message, since }]);
  }

  /** A message that steers joins another turn and loses its id, so only its text can tell. */
  settle({ turns, said }) {
    const arrived = ({ id, steer, text, since }) => turns.has(id) || (steer && said.includes(text, since));
    if (this.messages.some(arrived)) this.#keep(this.messages.filter((message) => !arrived(message)));
  }

  clear() {
    this.#keep([]);
  }

  #keep(messages) {
    this.messages = messages;
    sessionStorage.removeItem(this.#name);
    try {
      if (messages.length) sessionStorage.setItem(this.#name, JSON.stringify(messages));
    } catch {
      // Too long for the storage. The server has it all the same.
    }
  }
}
