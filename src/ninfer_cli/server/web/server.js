// What the last poll found. `capacity` is that of /stats for the chosen model, or has only `vision` until that loads.

export const server = { takesRequests: false, capacity: {} };
