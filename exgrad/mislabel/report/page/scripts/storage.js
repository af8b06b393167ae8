// The browser's local storage. What it refuses is held in memory, until the page is closed.

const storage = {
  refused: new Map(),
  isBroken: false,

  /** Every key that starts with `prefix`, without it, and its value. */
  entries(prefix) {
    const found = new Map();
    try {
      for (const key of Object.keys(localStorage)) {
        if (key.startsWith(prefix)) found.set(key, localStorage.getItem(key));
      }
    } catch {
      this.isBroken = true;
    }
    for (const [key, text] of this.refused) if (key.startsWith(prefix)) found.set(key, text);
    return [...found].flatMap(([key, text]) => {
      try {
        const value = JSON.parse(text);
        return value === null ? [] : [[key.slice(prefix.length), value]];
      } catch {
        return []; // Files share their storage in some browsers, so this may be another page's.
      }
    });
  },

  /** A value of null removes the key. */
  set(key, value) {
    try {
      if (value === null) localStorage.removeItem(key);
      else localStorage.setItem(key, JSON.stringify(value));
      this.refused.delete(key);
    } catch {
      this.isBroken = true;
      this.refused.set(key, JSON.stringify(value));
    }
  },
};

// Find out now, and not after the first decision.
storage.set("exgrad/probe", true);
storage.set("exgrad/probe", null);
