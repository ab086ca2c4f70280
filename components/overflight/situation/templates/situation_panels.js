// The list, the selected feature, the review and the keyboard.
// The page or the app fills `pageHooks` with: storeReview(feature, review), undoReview(), getChipUrl(feature),
// getPhotoUrl(image) and permanentWaterAdvice, and optionally onSelect(feature) and isDrawing().
const pageHooks = {};
const LIST_PAGE_SIZE = 60;
const matchHomes = (predicate) => (feature) => isBuilding(feature) && predicate(feature);
const FLOOD_FILTERS = {
  "Needing attention": needsAttention,
  "Flooded homes": matchHomes((feature) => getState(feature) === "flooded"),
  "Homes cut off": matchHomes(isCutOff),
  "Access unknown": matchHomes((feature) => feature.access === "unknown" && feature.review !== NO_BUILDING),
  "Unsure homes": matchHomes((feature) => getState(feature) === "unsure"),
  "Homes not seen": matchHomes((feature) => getState(feature) === "not seen"),
  "Roads under water": (feature) => isRoad(feature) && feature.state === "flooded",
  "Unsure roads": (feature) => isRoad(feature) && feature.state === "unsure",
  "Unsure water": (feature) => feature.kind === "water",
  Changed: (feature) => feature.change,
  "From earlier flights": isFromEarlierFlight,
  Reviewed: (feature) => feature.review,
  Everything: () => true,
};
const getFilters = () => (situation.hasFloodStates ? FLOOD_FILTERS : { Buildings: isBuilding });
const findFeature = (key) => situation.features.find((feature) => feature.key === key);
let selectedKey, listLength = LIST_PAGE_SIZE;
// The keys of the features in the running review, in order. Letters are shortcuts only while it is defined.
let reviewQueue;

function renderSituation(data) {
  situation = data;
  if (!getElement("#filter").length) setChildren("#filter", Object.keys(getFilters()).map((name) => createElement("option", {}, name)));
  const pendingFeatures = situation.features.filter(needsReview), homeCount = pendingFeatures.filter(isBuilding).length, roadCount = pendingFeatures.length - homeCount;
  const pendingText = [homeCount && formatCount(homeCount, "home"), roadCount && formatCount(roadCount, "road")].filter(Boolean).join(" and ");
  Object.assign(getElement("#start-review"), { hidden: !pendingText || Boolean(situation.isReadOnly), textContent: `Review ${pendingText}` });
  renderSummary();
  renderMap();
  renderDetail();
  renderList();
}

function selectTab(name) {
  for (const tab of getElements("[data-tab]")) {
    tab.ariaPressed = String(tab.dataset.tab === name);
    getElement(`#${tab.dataset.tab}`).hidden = tab.dataset.tab !== name;
  }
}

function applyFilter(name) {
  getElement("#search").value = "";
  getElement("#filter").value = name;
  selectTab("listing");
  resetList();
}

function resetList() {
  listLength = LIST_PAGE_SIZE;
  if (situation) renderList();
  getElement("#list-scroll").scrollTop = 0;
}

function renderList() {
  const queryWords = splitWords(getElement("#search").value), focusedKey = document.activeElement.closest("#list button")?.value;
  // A search ignores the filter, so that a dry home is found too.
  const features = queryWords.length ? searchFeatures(queryWords) : sortByUrgency(situation.features.filter(getFilters()[getElement("#filter").value]));
  const createItem = (feature) => {
    const nextStep = describeNextStep(feature);
    const button = createElement(
      "button",
      { value: feature.key, onclick: () => openFeature(feature), ariaCurrent: String(feature.key === selectedKey) },
      createSwatch(getColour(feature), isRoad(feature) ? "road" : ""),
      createElement("strong", {}, createElement("bdi", {}, getName(feature))),
      createElement("small", {}, describeFeature(feature)),
      nextStep && createElement("small", { className: "next-step" }, nextStep),
    );
    return createElement("li", {}, button);
  };
  setChildren("#list", features.slice(0, listLength).map(createItem));
  getElements("#list button").find(({ value }) => value === focusedKey)?.focus();
  getElement("#list-empty").hidden = features.length > 0;
  Object.assign(getElement("#more"), { hidden: features.length <= listLength, textContent: `Show more (${formatInteger(features.length - listLength)} left)` });
}

function renderDetail(moveMap) {
  const feature = findFeature(selectedKey);
  getElement("#detail").hidden = !feature;
  getElement("#detail").classList.toggle("reviewing", Boolean(reviewQueue));
  highlightFeature(feature, moveMap);
  pageHooks.onSelect?.(feature);
  if (!feature) return;
  getElement("#selected-name").textContent = getName(feature);
  getElement("#review-position").textContent = reviewQueue ? `Reviewing ${reviewQueue.indexOf(selectedKey) + 1} of ${reviewQueue.length}` : "";
  setChildren("#selected-state", [createSwatch(getColour(feature)), capitaliseText(describeFeature(feature))]);
  getElement("#next-step").textContent = describeNextStep(feature);
  const chipUrl = pageHooks.getChipUrl(feature), chip = getElement("#chip");
  getElement("#enlarge").hidden = !chipUrl;
  if (chipUrl && chip.getAttribute("src") !== chipUrl) {
    // A new element, so that the previous feature's image is never shown while this one loads.
    chip.replaceWith(createElement("img", { id: "chip", src: chipUrl, alt: `${getName(feature)} in ${feature.image}`, onerror: ({ target }) => target.isConnected && (getElement("#enlarge").hidden = true) }));
  }
  const facts = [
    ["Seen", feature.seen_at && formatTimeAndAge(feature.seen_at)],
    ["Also", feature.other_addresses],
    ["Depth", feature.depth_reason],
    ["Position", formatPosition(feature)],
    ["MGRS", feature.mgrs],
    ["Id", feature.id],
    ["Photo", feature.image],
    ...Object.entries(feature.attributes ?? {}),
  ];
  setChildren("#facts", facts.filter(([, text]) => text).flatMap(([label, text]) => [createElement("dt", {}, label), createElement("dd", {}, text)]));
  getElement("#decisions").hidden = !situation.hasFloodStates || feature.kind === "water" || Boolean(situation.isReadOnly);
  for (const button of getElements("[data-review]")) {
    const { review } = button.dataset;
    button.hidden = (review === NO_BUILDING && !isBuilding(feature)) || (review === UNDONE && (!feature.review || Boolean(reviewQueue)));
    if (review !== UNDONE) button.ariaPressed = String(review === feature.review);
  }
}

function selectFeature(key, moveMap = true) {
  selectedKey = key;
  getElement("#detail").hidden = false;
  map.invalidateSize({ animate: false });
  renderDetail(moveMap);
  renderList();
  getElement("#detail").focus({ preventScroll: true });
}

// Select `feature` as a click does, which ends a running review.
function openFeature(feature, { moveMap = true } = {}) {
  reviewQueue = undefined;
  selectFeature(feature.key, moveMap);
}

function closeDetail() {
  const listButton = getElement('#list [aria-current="true"]');
  (listButton ?? getElement("#search")).focus();
  selectedKey = reviewQueue = undefined;
  renderDetail();
  renderList();
}

function startReview() {
  reviewQueue = situation.features.filter(needsReview).sort((first, second) => isRoad(first) - isRoad(second)).map(({ key }) => key);
  if (reviewQueue.length && !situation.isReadOnly) selectFeature(reviewQueue[0]);
  else reviewQueue = undefined;
}

// Select the next feature that needs a review or, with a `direction` of -1, the previous one in any state.
function stepReview(direction) {
  const index = reviewQueue.indexOf(selectedKey), pendingKeys = new Set(situation.features.filter(needsReview).map(({ key }) => key));
  const key = direction < 0 ? reviewQueue.slice(0, index).findLast(findFeature) : [...reviewQueue.slice(index + 1), ...reviewQueue.slice(0, index)].find((candidate) => pendingKeys.has(candidate));
  if (key) selectFeature(key);
}

function showStatus(text, { canUndo = false, isError = false } = {}) {
  getElement("#status-text").textContent = text;
  getElement("#undo").hidden = !canUndo;
  getElement("#status").classList.toggle("error", isError);
  getElement("#status").hidden = !text;
}

const describeDecision = (name, review) => (review === UNDONE ? `The review of ${name} is cleared` : `${name} is marked ${review}`);

function reviewSelectedFeature(review) {
  const feature = findFeature(selectedKey);
  if (!feature || getElement("#decisions").hidden || (review === NO_BUILDING && !isBuilding(feature))) return;
  pageHooks.storeReview(feature, review);
  if (reviewQueue) stepReview(1);
}

// Select the feature `key` again after its decision was undone.
function returnToFeature(key) {
  if (!reviewQueue?.includes(key)) reviewQueue = undefined;
  if (findFeature(key)) selectFeature(key);
}

const photoMap = L.map("photo-map", { crs: L.CRS.Simple, attributionControl: false, minZoom: -6, maxZoom: 3, zoomSnap: 0.1, zoomAnimation: false });
const photoLayers = L.layerGroup().addTo(photoMap);

// Show the photo `image` in a zoomable dialog, or `fallbackUrl` if the photo is unavailable.
async function openPhoto(image, title, fallbackUrl) {
  const loadImage = (src) => {
    const element = createElement("img", { src, alt: title });
    return element.decode().then(() => element);
  };
  const photo = await loadImage(pageHooks.getPhotoUrl(image, findFeature(selectedKey))).catch(() => fallbackUrl && loadImage(fallbackUrl));
  if (!photo) return showStatus(`${image} is not beside this page. Open the page in its result directory.`, { isError: true });
  const bounds = [[0, 0], [photo.naturalHeight, photo.naturalWidth]];
  getElement("#photo-name").textContent = title;
  getElement("#photo-dialog").showModal();
  photoMap.invalidateSize().fitBounds(bounds, { animate: false });
  photoLayers.clearLayers().addLayer(L.imageOverlay(photo, bounds));
}

const REVIEW_SHORTCUTS = {
  f: () => reviewSelectedFeature("flooded"),
  d: () => reviewSelectedFeature("dry"),
  x: () => reviewSelectedFeature(NO_BUILDING),
  u: () => pageHooks.undoReview(),
  n: () => stepReview(1),
  p: () => stepReview(-1),
};

addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  if (!situation || event.altKey || event.repeat || event.target.matches("input:not([type=checkbox]), select") || getElement("dialog[open]")) return;
  if (event.ctrlKey || event.metaKey) return void (key === "z" && !event.shiftKey && pageHooks.undoReview());
  if (pageHooks.isDrawing?.()) return;
  if (key === "escape") return void (selectedKey && closeDetail());
  if (!/^[\p{L}\p{N}]$/u.test(key)) return;
  if (reviewQueue && !event.shiftKey && key in REVIEW_SHORTCUTS) return void REVIEW_SHORTCUTS[key]();
  if (key === "n" && !event.shiftKey && !selectedKey && situation.features.some(needsReview)) return void startReview();
  // Any other letter or digit starts a search, so that typing an address never changes a state.
  reviewQueue = undefined;
  renderDetail();
  selectTab("listing");
  getElement("#search").value = "";
  getElement("#search").focus();
});

// The second click of a double-click would decide on the next feature, which the analyst has not seen.
const ignoreRepeatedClick = (action) => (event) => event.detail <= 1 && action();
for (const button of getElements("[data-review]")) button.onclick = ignoreRepeatedClick(() => reviewSelectedFeature(button.dataset.review));
for (const tab of getElements("[data-tab]")) tab.onclick = () => selectTab(tab.dataset.tab);
for (const button of getElements("dialog .close")) button.onclick = () => button.closest("dialog").close();
getElement("#undo").onclick = ignoreRepeatedClick(REVIEW_SHORTCUTS.u);
getElement("#next").onclick = REVIEW_SHORTCUTS.n;
getElement("#previous").onclick = REVIEW_SHORTCUTS.p;
getElement("#start-review").onclick = startReview;
getElement("#close-detail").onclick = closeDetail;
getElement("#close-status").onclick = () => showStatus("");
getElement("#search").oninput = getElement("#filter").oninput = resetList;
getElement("#search").addEventListener("keydown", ({ key, isComposing }) => key === "Enter" && !isComposing && getElement("#list button")?.click());
getElement("#more").onclick = () => {
  listLength += 4 * LIST_PAGE_SIZE;
  renderList();
};
getElement("#enlarge").onclick = () => {
  const feature = findFeature(selectedKey);
  openPhoto(feature.image, `${getName(feature)} in ${feature.image}`, pageHooks.getChipUrl(feature));
};
// After Back, the browser restores the search and the filter only once the scripts have run.
addEventListener("pageshow", () => setTimeout(resetList));
