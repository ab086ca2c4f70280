// The entry point of an incident's page: polling, edits, flights, routes, questions and exports.
const POLL_INTERVAL_MS = 1000, EDIT_PAGE_SIZE = 50;
const ROUTE_COLOURS = { dry: "#21E06B", unverified: "#FFD21F" };
const routeLayers = L.layerGroup().addTo(map);
// The reviews that `serverData` does not include yet, by feature key, and this tab's stored edits, oldest first.
const pendingReviews = new Map(), undoStack = [];
let incidentStatus = {}, serverData, flightIndex, displayedRouteUrl, editListLength = EDIT_PAGE_SIZE;
let editChain = Promise.resolve(), unconfirmedEditCount = 0, isLoading = false, loadedVersion;

const showError = ({ message }) => showStatus(message, { isError: true });

// Send a request and refresh the page. Resolve to the response, or to undefined once its error is shown.
async function sendAction(method, url, body) {
  const result = await sendRequest(method, url, body).catch(showError);
  await refreshStatus();
  return result;
}

async function refreshStatus() {
  const status = await sendRequest("GET", "status").catch(showError);
  if (!status) return;
  if (getElement("#status-text").textContent === CONNECTION_ERROR) showStatus("");
  if (JSON.stringify(status) !== JSON.stringify(incidentStatus)) {
    const previousStatus = incidentStatus;
    incidentStatus = status;
    document.title = getElement("#title").textContent = status.name;
    renderRun();
    if (JSON.stringify({ ...status, progress: !status.progress }) !== JSON.stringify({ ...previousStatus, progress: !previousStatus.progress })) renderInputs();
    renderEmptyMap();
    if (status.error && !previousStatus.error) selectTab("sources");
  }
  loadSituation();
}

function renderEmptyMap() {
  const { hasSituation, hasGallery, progress } = incidentStatus, isBusy = hasSituation || progress;
  document.body.classList.toggle("empty", !situation);
  getElement("#empty-map").hidden = Boolean(situation);
  getElement("#empty-map .choose").hidden = Boolean(isBusy);
  getElement("#empty-title").textContent = progress ? "Mapping your imagery" : hasSituation ? "Loading the map" : hasGallery ? "No image could be put on the map" : "Drop a flight here";
  getElement("#empty-text").textContent = progress
    ? "You can add your layers meanwhile. Mapping goes on if you close this tab."
    : hasSituation ? "" : hasGallery ? "The map needs photos with GPS or a georeferenced mosaic. The gallery, under Data, has the result for each photo." : "Photos, videos or a mosaic. They stay on this computer.";
}

// Fetch the situation if its revision or the selected flight has changed. At most one request is in progress.
async function loadSituation() {
  const version = `${incidentStatus.revision} ${flightIndex}`;
  if (isLoading || !incidentStatus.hasSituation || version === loadedVersion) return;
  isLoading = true;
  loadedVersion = version;
  const includedReviews = [...pendingReviews].filter(([, { isStored }]) => isStored);
  getElement("#totals").ariaBusy = "true";
  try {
    const previousEditKeys = serverData?.edits.map(({ id }) => id).join();
    serverData = await sendRequest("GET", buildUrl("situation", { flight: flightIndex }));
    // An answer is out of date after an edit.
    if (serverData.edits.map(({ id }) => id).join() !== previousEditKeys && getElement("#answer-text strong")) getElement("#answer").hidden = true;
    for (const [key, entry] of includedReviews) if (!serverData.isStale && pendingReviews.get(key) === entry) pendingReviews.delete(key);
    renderIncident();
  } catch (error) {
    showError(error);
  }
  isLoading = false;
  getElement("#totals").ariaBusy = "false";
  loadSituation();
}

function renderIncident() {
  const isFirstRender = !situation;
  document.body.classList.remove("empty");
  if (isFirstRender) selectTab("listing");
  renderSituation(applyReviews(serverData, Object.fromEntries([...pendingReviews].map(([key, { review }]) => [key, review]))));
  renderEmptyMap();
  renderInputs();
  renderDrawings();
  renderEdits();
  renderTimeline();
}

function renderTimeline() {
  const { allFlights: flights } = situation, index = flightIndex ?? flights.length - 1;
  const label = `Flight ${index + 1} of ${flights.length}${flights[index]?.to ? `: ${formatTime(flights[index].to)}` : ""}${flightIndex === undefined ? "" : " (view only)"}`;
  getElement("#timeline").hidden = flights.length < 2;
  getElement("#timeline").classList.toggle("past", flightIndex !== undefined);
  Object.assign(getElement("#flight"), { max: flights.length - 1, value: index, ariaValueText: label });
  getElement("#flight-label").textContent = label;
}

function renderEdits() {
  const featuresByKey = new Map(situation.features.map((feature) => [feature.key, feature])), hadFocus = getElement("#edit-list").contains(document.activeElement);
  const createItem = (edit) => {
    const { review, reviewed_at: time } = edit.properties, feature = featuresByKey.get(edit.featureKey);
    const label = findTool(review)?.label ?? describeDecision(feature ? getName(feature) : edit.geometry.type === "LineString" ? "A road" : "A building", review);
    const showEdit = () => map.fitBounds(createGeoJsonLayer(edit).getBounds().pad(1), { maxZoom: 19.5, animate: false });
    const buttons = [["Show", showEdit], ["Undo", () => removeEdit(edit.id)]].map(([text, onclick]) => createElement("button", { className: "link", ariaLabel: `${text}: ${label}`, onclick }, text));
    return createEntry(label, Date.parse(time) > 0 && new Date(time).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" }), createElement("span", {}, ...buttons));
  };
  setChildren("#edit-list", situation.edits.slice(-editListLength).reverse().map(createItem));
  getElement("#more-edits").hidden = situation.edits.length <= editListLength;
  if (hadFocus) getElement("[data-tab=edits]").focus();
}

// Run `sendEdit` after all earlier edits, so that they are stored in order.
function enqueueEdit(sendEdit) {
  unconfirmedEditCount++;
  editChain = editChain.then(sendEdit).catch(showError).finally(() => {
    unconfirmedEditCount--;
    refreshStatus();
  });
}

// Store the GeoJSON `edit`, and confirm it with `description`. A review of the feature `featureKey` is shown at once.
function storeEdit(edit, description, featureKey) {
  const entry = { review: edit.properties.review };
  if (featureKey) {
    pendingReviews.set(featureKey, entry);
    renderIncident();
  }
  enqueueEdit(async () => {
    try {
      const { keys: [key] } = await sendRequest("POST", "reviews", { features: [edit] });
      entry.isStored = true;
      loadedVersion = undefined;
      undoStack.push({ key, featureKey });
      showStatus(`${description}, and stored.${incidentStatus.progress ? " The map follows when mapping has finished." : ""}`, { canUndo: true });
    } catch (error) {
      pendingReviews.delete(featureKey);
      renderIncident();
      throw new Error(`Not stored: ${error.message}`);
    }
  });
}

// Delete the stored edit `key`, by default this tab's last one.
function removeEdit(key) {
  enqueueEdit(async () => {
    const index = key ? undoStack.findIndex((entry) => entry.key === key) : undoStack.length - 1;
    const [entry = { key }] = index < 0 ? [] : undoStack.splice(index, 1);
    if (!entry.key) return showStatus("This tab has nothing to undo. Earlier changes are under Edits.");
    await sendRequest("DELETE", `reviews/${entry.key}`);
    pendingReviews.delete(entry.featureKey);
    renderIncident();
    showStatus("The change is undone.", { canUndo: undoStack.length > 0 });
    if (!key && entry.featureKey) returnToFeature(entry.featureKey);
  });
}

async function showRoute(feature) {
  const hasRoute = feature && isBuilding(feature) && situation.hasFloodStates && feature.review !== NO_BUILDING;
  const url = hasRoute ? buildUrl("route", { to: feature.id, flight: flightIndex, revision: situation.revision }) : "";
  if (url === displayedRouteUrl) return;
  displayedRouteUrl = url;
  routeLayers.clearLayers();
  setChildren("#route", []);
  if (!url) return;
  const route = await sendRequest("GET", url).catch(({ message }) => ({ text: message }));
  if (url !== displayedRouteUrl) return;
  const [heading, ...detailLines] = route.text.split("\n");
  setChildren("#route", [route.line && createSwatch(ROUTE_COLOURS[route.status], "road"), heading, ...detailLines.map((line) => createElement("small", {}, capitaliseText(line.replace(/^- /, ""))))]);
  for (const position of route.blocking ?? []) createMarker(position, "flooded blockage", "The way is blocked here", "×").addTo(routeLayers);
  if (!route.line) return;
  createGeoJsonLayer(route.line, { color: "#111", weight: 7, opacity: 0.8 }).addTo(routeLayers);
  createGeoJsonLayer(route.line, { color: ROUTE_COLOURS[route.status], weight: 4, dashArray: route.status === "dry" ? null : "7 8" }).addTo(routeLayers);
}

Object.assign(pageHooks, {
  permanentWaterAdvice: "draw it as water, or add a layer of permanent water",
  getChipUrl: ({ key, image }, size) => image && buildUrl("chip", { key, image, size, flight: flightIndex }),
  getPhotoUrl: (image, feature) => (feature?.image === image && situation.mosaicImages.includes(image) ? pageHooks.getChipUrl(feature, 1400) : buildUrl("photo", { image })),
  isDrawing: () => Boolean(activeTool),
  onSelect: showRoute,
  storeReview: (feature, review) => storeEdit(createReviewFeature(feature, review), describeDecision(getName(feature), review), feature.key),
  undoReview: () => removeEdit(),
});

getElement("#flight").oninput = ({ target }) => {
  flightIndex = target.value === target.max ? undefined : target.valueAsNumber;
  reviewQueue = undefined;
  getElement("#answer").hidden = true;
  selectTool();
  loadSituation();
};
getElement("#more-edits").onclick = () => {
  editListLength += 4 * EDIT_PAGE_SIZE;
  renderEdits();
};
getElement("#question-form").onsubmit = async (event) => {
  event.preventDefault();
  const question = getElement("#question").value, showAnswer = (...children) => setChildren("#answer-text", [createElement("span", { className: "note" }, `${question} `), ...children]);
  getElement("#answer").hidden = false;
  showAnswer("…");
  await editChain;
  const { answer, note } = await sendRequest("POST", buildUrl("question", { flight: flightIndex }), question).catch(({ message }) => ({ note: message }));
  showAnswer(answer && createElement("strong", {}, answer), note && ` ${note}`);
};
getElement("#close-answer").onclick = () => (getElement("#answer").hidden = true);
getElement("#open-export").onclick = () => {
  // The files are always those of the latest flight, so the printed briefing is too.
  flightIndex = undefined;
  loadSituation();
  getElement("#export-status").textContent = "";
  getElement("#export").showModal();
};
for (const button of getElements("[data-export]")) {
  button.onclick = async () => {
    const name = button.dataset.export, status = getElement("#export-status");
    status.textContent = `Writing ${name}…`;
    await editChain;
    try {
      await sendRequest("POST", `exports/${name}`);
      createElement("a", { href: `exports/${name}`, download: name }).click();
      status.textContent = `${name} is in your downloads.`;
    } catch (error) {
      status.textContent = error.message;
    }
  };
}
getElement("#print").onclick = async () => {
  await editChain;
  await refreshStatus();
  while (isLoading) await new Promise((resolve) => setTimeout(resolve, 50));
  print();
};
addEventListener("beforeunload", (event) => (upload || unconfirmedEditCount) && event.preventDefault());

async function pollStatus() {
  await refreshStatus();
  setTimeout(pollStatus, POLL_INTERVAL_MS);
}
document.body.classList.add("empty");
selectTab("sources");
pollStatus();
