// The entry point of situation.html. Decisions stay in the browser's storage until `overflight map --review` applies them.
const fileData = JSON.parse(getElement("#data").textContent);
const STORAGE_KEY = `overflight review ${fileData.storageKey}`;
const fileFeatures = new Map(fileData.features.map((feature) => [feature.key, feature]));
// By feature key: {review, before: the file's review, feature: GeoJSON, previous: the decision that it replaced, isSaved}.
let decisions = {}, hasStorage = true;

// A browser may refuse storage to a local file. The decisions then last until the page is closed.
function accessStorage(action) {
  try {
    action(localStorage);
  } catch {
    hasStorage = false;
  }
}

// Read the stored decisions, which another tab may have changed, apply `modifyDecisions`, store them and render.
function updateDecisions(modifyDecisions) {
  if (hasStorage) accessStorage((storage) => (decisions = JSON.parse(storage.getItem(STORAGE_KEY)) ?? {}));
  for (const [key, decision] of Object.entries(decisions)) {
    const feature = fileFeatures.get(key);
    // A later run has applied or overruled the decision.
    if (feature ? decision.before !== (feature.review ?? "") : decision.isSaved) delete decisions[key];
    // Release 0.2.0 stored only a building's ring.
    else decision.feature ??= { type: "Feature", properties: { id: key, review: decision.review }, geometry: { type: "Polygon", coordinates: [decision.ring] } };
  }
  if (modifyDecisions) {
    modifyDecisions();
    accessStorage((storage) => storage.setItem(STORAGE_KEY, JSON.stringify(decisions)));
  }
  const entries = Object.entries(decisions), hasRoadDecision = entries.some(([, { feature }]) => feature.geometry.type === "LineString");
  renderSituation(applyReviews(fileData, Object.fromEntries(entries.map(([key, { review }]) => [key, review]))));
  getElement("#unsaved").hidden = !entries.length;
  getElement("#unsaved-text").textContent =
    `${formatCount(entries.length, "decision")} kept ${hasStorage ? "in this browser" : "until this page is closed"}. ` +
    `Save the review, and pass the file to overflight map --review.${hasRoadDecision ? " Access follows your road decisions only after that." : ""}`;
  getElement("#briefing-unsaved").hidden = !hasRoadDecision;
}

Object.assign(pageHooks, {
  permanentWaterAdvice: "map again with --permanent-water",
  // The page has no room for every image chip. In the result directory, the preview replaces a missing one.
  getChipUrl: (feature) => feature.chip ?? (feature.image && pageHooks.getPhotoUrl(feature.image)),
  getPhotoUrl: (image) => `previews/${fileData.resultNames[image]}.jpg`,
  storeReview(feature, review) {
    const before = fileFeatures.get(feature.key).review ?? "";
    updateDecisions(() => {
      if (review === UNDONE && !before) delete decisions[feature.key];
      else decisions[feature.key] = { review, before, feature: createReviewFeature(feature, review), previous: decisions[feature.key] };
    });
    showStatus(`${describeDecision(getName(feature), review)}.`, { canUndo: feature.key in decisions });
  },
  undoReview() {
    let lastKey;
    const getTime = (key) => decisions[key].feature.properties.reviewed_at ?? "";
    updateDecisions(() => {
      [lastKey] = Object.keys(decisions).reverse().sort((first, second) => getTime(second).localeCompare(getTime(first)));
      if (decisions[lastKey]?.previous) decisions[lastKey] = decisions[lastKey].previous;
      else delete decisions[lastKey];
    });
    showStatus(lastKey ? "The last decision is undone." : "There is nothing to undo.", { canUndo: Object.keys(decisions).length > 0 });
    returnToFeature(lastKey);
  },
});

getElement("#print").onclick = () => print();
getElement("#save").onclick = () => {
  updateDecisions(() => Object.values(decisions).forEach((decision) => (decision.isSaved = true)));
  const collection = { type: "FeatureCollection", features: Object.values(decisions).map(({ feature }) => feature) };
  createElement("a", { href: URL.createObjectURL(new Blob([JSON.stringify(collection)], { type: "application/geo+json" })), download: "review.geojson" }).click();
};
addEventListener("storage", ({ key }) => key === STORAGE_KEY && updateDecisions());
updateDecisions();
