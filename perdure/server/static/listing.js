// The two paged lists that several views share. Each fires "change" when it has been read again.

import { get } from "./api.js";

const PAGE_SIZE = 30;

/** Reads take turns, so an old answer never replaces a newer one, and a burst of calls costs two. */
export function oneAtATime(read) {
  let reading = Promise.resolve();
  let waiting = null;
  return () =>
    (waiting ??= reading.then(() => {
      waiting = null;
      return (reading = read());
    }));
}

class Listing extends EventTarget {
  items = [];
  loaded = false;
  hasMore = false;
  error = null;
  refresh = oneAtATime(() => this.#read());
  #path;
  #pages = 1;

  constructor(path) {
    super();
    this.#path = path;
  }

  showMore() {
    this.#pages += 1;
    return this.refresh();
  }

  watch(listener, signal) {
    this.addEventListener("change", listener, { signal });
    listener();
  }

  async #read() {
    try {
      const items = [];
      let after = null;
      for (let page = 0; page === 0 || (after && page < this.#pages); page++) {
        const answer = await get(this.#path, { query: { limit: PAGE_SIZE, after } });
        items.push(...answer.items);
        after = answer.next;
      }
      Object.assign(this, { items, hasMore: Boolean(after), loaded: true, error: null });
    } catch (error) {
      this.error = error;
    }
    this.dispatchEvent(new Event("change"));
  }
}

export const sessions = new Listing("sessions");
export const approvals = new Listing("approvals");

export const refreshAll = () => Promise.all([sessions.refresh(), approvals.refresh()]);
