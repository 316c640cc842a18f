// Persists a tab's forms across reloads. A form is JSON-serializable, except for its `files`.
// Text is stored in sessionStorage, which is per-tab and synchronous. Files are too large for it, so they are stored in
// IndexedDB under random ids. IndexedDB outlives the tab, so each page load deletes other tabs' files older than a day.
const STORAGE_KEY = `jev-gguf ${location.pathname}`; // a proxy may serve several models from one origin
const OPEN_KEY = `${STORAGE_KEY} open`; // set between pageshow and pagehide
const FILE_TTL_MS = 24 * 3600 * 1000;

const idsByFile = new Map(); // stored file -> its id, which starts with a timestamp
let database;

const waitForRequest = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

/** Runs one IndexedDB request. Returns undefined if storage is blocked; `loadForms` then reports the files as lost. */
async function runFileTransaction(createRequest) {
  try {
    database ??= waitForRequest(
      Object.assign(indexedDB.open(STORAGE_KEY), {
        onupgradeneeded: ({ target }) => target.result.createObjectStore("files"),
      }),
    );
    return await waitForRequest(createRequest((await database).transaction("files", "readwrite").objectStore("files")));
  } catch {
    return undefined;
  }
}

/** Saves `forms`, and returns whether the sessionStorage write succeeded. Files are written asynchronously. */
export function saveForms(forms) {
  const files = new Set(forms.flatMap((form) => form.files));
  for (const [file, id] of idsByFile) {
    if (files.has(file)) continue;
    idsByFile.delete(file);
    runFileTransaction((store) => store.delete(id));
  }
  for (const file of files) {
    if (idsByFile.has(file)) continue;
    const id = `${Date.now()} ${Math.random()}`;
    idsByFile.set(file, id);
    runFileTransaction((store) => store.put(file, id));
  }
  const serializableForms = forms.map((form) => ({
    ...form,
    files: form.files.map((file) => [file.name, idsByFile.get(file)]),
  }));
  try {
    sessionStorage.removeItem(STORAGE_KEY); // so that a failed write does not leave stale text
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify(serializableForms));
    return true;
  } catch {
    return false;
  }
}

/** Detects a duplicated tab, which starts with a copy of the original's sessionStorage, where OPEN_KEY is set. */
function isDuplicatedTab() {
  const setOpenFlag = () => sessionStorage.setItem(OPEN_KEY, "yes");
  const wasOpen = sessionStorage.getItem(OPEN_KEY) !== null;
  setOpenFlag();
  addEventListener("pageshow", setOpenFlag);
  addEventListener("pagehide", () => sessionStorage.removeItem(OPEN_KEY));
  return wasOpen;
}

/** Returns the saved `forms`, and the names of files that could not be loaded in `lostFileNames`. */
export async function loadForms() {
  const lostFileNames = [];
  let forms = [];
  let ownsFiles = false;
  try {
    forms = JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? [];
    ownsFiles = !isDuplicatedTab();
  } catch {
    // Storage is blocked. The first `saveForms` call reports that.
  }
  const usedIds = new Set(forms.flatMap((form) => form.files.map(([, id]) => id)));
  for (const form of forms) {
    for (const [name, id] of form.files.splice(0)) {
      const file = await runFileTransaction((store) => store.get(id));
      if (file) {
        if (ownsFiles) idsByFile.set(file, id); // otherwise `saveForms` stores a copy
        form.files.push(file);
      } else {
        lostFileNames.push(name);
      }
    }
  }
  deleteExpiredFiles(usedIds);
  return { forms, lostFileNames };
}

async function deleteExpiredFiles(usedIds) {
  const expiredIds = await runFileTransaction((store) =>
    store.getAllKeys(IDBKeyRange.upperBound(`${Date.now() - FILE_TTL_MS}`)),
  );
  for (const id of expiredIds ?? []) if (!usedIds.has(id)) runFileTransaction((store) => store.delete(id));
}
