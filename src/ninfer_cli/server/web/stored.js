// Reads and writes the one record that the page keeps in "localStorage" or "sessionStorage".

const NAME = "ninfer";
const VERSION = 1;

// A browser may forbid storage, and then nothing is found.
export function load(storage) {
  try {
    const { version, ...values } = JSON.parse(window[storage].getItem(NAME));
    return version === VERSION ? values : {};
  } catch {
    return {};
  }
}

// Leaves the other values as they are now, which another tab may have set. Throws if the browser refuses.
export function store(storage, changes) {
  window[storage].setItem(NAME, JSON.stringify({ version: VERSION, ...load(storage), ...changes }));
}

export function whyNotStored(error) {
  return error.name === "QuotaExceededError" ? "The browser's storage is full." : `The browser says: ${error.message}`;
}
