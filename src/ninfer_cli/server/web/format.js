export function number(value, decimals = 0) {
  return value.toLocaleString("en", { minimumFractionDigits: decimals, maximumFractionDigits: decimals });
}

export function tokens(count) {
  return `${number(count)} ${count === 1 ? "token" : "tokens"}`;
}

export function percent(share) {
  return `${number(100 * share, share > 0 && share < 0.1 ? 1 : 0)}%`;
}

export function duration(milliseconds) {
  if (milliseconds < 1000) return `${number(milliseconds)} ms`;
  if (milliseconds < 100_000) return `${number(milliseconds / 1000, 1)} s`;
  const minutes = Math.round(milliseconds / 60_000);
  return minutes < 60 ? `${minutes} min` : `${number(Math.floor(minutes / 60))} h ${minutes % 60} min`;
}

export function sentence(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}
