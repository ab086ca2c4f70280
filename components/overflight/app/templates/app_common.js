// Requests to the app's server, and the file chooser. `ROOT_URL` is the start page, whose path is the token.
const ROOT_URL = `/${location.pathname.split("/")[1]}/`;
const CONNECTION_ERROR = "The app is not running. Everything that it confirmed is stored: start `overflight app` again.";

// Return the JSON response to a request with a JSON or Blob `body`. Throw the server's message if it fails.
async function sendRequest(method, url, body) {
  const options = body === undefined || body instanceof Blob ? { body } : { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  const response = await fetch(url, { method, ...options }).catch(() => Promise.reject(new Error(CONNECTION_ERROR)));
  const result = await response.json();
  if (!response.ok) throw new Error(capitaliseText(result.error));
  return result;
}

const buildUrl = (path, parameters) => `${path}?${new URLSearchParams(Object.entries(parameters).filter(([, value]) => value !== undefined))}`;
let chooserDirectory, resolveChooser;

async function showDirectory(path) {
  try {
    const listing = await sendRequest("GET", buildUrl(`${ROOT_URL}directory`, { path }));
    const createItem = ({ name, path: entryPath, isDirectory, isIncident }) => {
      const onclick = () => (isDirectory ? showDirectory(entryPath) : closeChooser(entryPath));
      return createElement("li", {}, createElement("button", { className: isDirectory ? "directory" : "file", onclick }, createElement("bdi", {}, name), isIncident && createElement("small", {}, "incident")));
    };
    const entries = listing.entries.filter(({ isDirectory }) => isDirectory || !getElement("#chooser").dataset.directoriesOnly);
    getElement("#chooser-path").value = chooserDirectory = listing.path;
    getElement("#chooser-up").onclick = () => showDirectory(listing.parent);
    setChildren("#chooser-list", entries.map(createItem));
    getElement("#chooser-note").textContent = listing.omittedCount ? `${formatInteger(listing.omittedCount)} more entries are not listed.` : "";
    (getElement("#chooser-list button") ?? getElement("#chooser-select")).focus();
  } catch (error) {
    getElement("#chooser-note").textContent = error.message;
  }
}

function closeChooser(path) {
  resolveChooser(path);
  getElement("#chooser").close();
}

// Let the user choose a file or a directory on this computer. Resolve to its path, or to undefined if cancelled.
function choosePath(title, { directoriesOnly = false } = {}) {
  getElement("#chooser-title").textContent = title;
  getElement("#chooser").dataset.directoriesOnly = directoriesOnly ? "true" : "";
  getElement("#chooser").showModal();
  showDirectory(chooserDirectory);
  return new Promise((resolve) => (resolveChooser = resolve));
}

getElement("#chooser").onclose = () => getElement("#chooser").open || resolveChooser(undefined);
getElement("#chooser .close").onclick = () => closeChooser(undefined);
getElement("#chooser-select").onclick = () => closeChooser(getElement("#chooser-path").value);
getElement("#chooser-form").onsubmit = (event) => {
  event.preventDefault();
  showDirectory(getElement("#chooser-path").value);
};
