// Polls the server's health and limits, and displays its model name or status in the header.
import { $, setText } from "./dom.js";
import { FormError } from "./errors.js";

const POLL_INTERVAL_MS = 1000;
const STATUS_LABELS = { loading: "loading the model", draining: "stopping", failed: "the model has failed" };

export let limits = null; // the response body of /v1/limits, once fetched
let pollTimerId;
let keyRequired = false; // whether the last request to /v1/limits returned 401

export const needsKey = () => keyRequired || $("#key").value.trim() !== "";

export function getAuthHeaders() {
  const key = $("#key").value.trim();
  if (/[^ -~]/.test(key)) throw new FormError("An API key has only ASCII characters.", $("#key"));
  return key ? { Authorization: `Bearer ${key}` } : {};
}

/** Polls /health until the server is ready. Dispatches a "server" event after each poll. */
export async function pollServer() {
  let health = null;
  try {
    health = await (await fetch("health")).json();
    setText("#model", health.status === "ok" ? await fetchLimits() : (STATUS_LABELS[health.status] ?? "not ready"));
  } catch (error) {
    setText("#model", error instanceof FormError ? "wrong API key" : "not connected");
  }
  showProgress(health);
  clearTimeout(pollTimerId);
  if (health?.status !== "ok") pollTimerId = setTimeout(pollServer, POLL_INTERVAL_MS);
  document.dispatchEvent(new Event("server"));
}

/** Fetches /v1/limits, and returns the model name or a status to display in its place. */
async function fetchLimits() {
  const headers = getAuthHeaders();
  const response = await fetch("v1/limits", { headers });
  keyRequired = response.status === 401;
  if (keyRequired) return headers.Authorization ? "wrong API key" : "needs an API key";
  if (!response.ok) return "not ready";
  limits = await response.json();
  return limits.model;
}

/** While the model loads, /health returns the current step in `message` and its completed fraction in `progress`. */
function showProgress(health) {
  $("#loading").hidden = !health?.message;
  if (!health?.message) return;
  const { message, progress } = health;
  $("#loading span").textContent = progress ? `${message}: ${Math.floor(100 * progress)}%` : message;
  if (progress) $("#loading progress").value = progress;
  else $("#loading progress").removeAttribute("value");
}
