// The interactive map and its legend.
const SELECTION_COLOUR = "#00E5FF", OLDER_COLOUR = "#8B6BB8", MAX_AGE_LABELS = 6, NOT_INTERACTIVE = { interactive: false };
const WATER_LABELS = { flood: "Flood water", unsure: "Water: flood or permanent", permanent: "Permanent water" };
const map = L.map("map", { renderer: L.canvas({ tolerance: 4 }), attributionControl: false, zoomSnap: 0.1, maxZoom: 23, zoomAnimation: false, center: [0, 0], zoom: 2 });
const [basemapLayers, overlayLayers, selectionLayers] = [1, 2, 3].map(() => L.featureGroup().addTo(map));
const layersByKey = new Map();
let displayedBasemapKey, highlightedFeature;
L.control.scale({ imperial: false, maxWidth: 140 }).addTo(map);

const toLatLngBounds = ([west, south, east, north]) => L.latLngBounds([south, alignLongitude(west)], [north, alignLongitude(west) + east - west]);
const showWholeSite = () => map.fitBounds(toLatLngBounds(situation.bounds), { animate: false, padding: [10, 10] });
const createShape = (feature, style) => (isRoad(feature) ? L.polyline : L.polygon)(decodeRings(feature.rings), style);

// Return the Leaflet path options of `feature`. The briefing uses them too.
function getFeatureStyle(feature) {
  const styleName = getStyleName(feature), colour = getColour(feature);
  if (feature.kind === "water") return { color: colour, weight: 1, fillColor: colour, fillOpacity: 0.45 };
  if (isRoad(feature)) return { color: colour, weight: { flooded: 6, unsure: 4 }[styleName] ?? 3, dashArray: styleName === "not seen" ? "2 6" : null, lineCap: "butt" };
  if (styleName === NO_BUILDING) return { color: "#222", weight: 1, dashArray: "2 3", fillOpacity: 0 };
  return { color: "#111", weight: 1, fillColor: colour, fillOpacity: styleName === "dry" ? 0.6 : 0.9 };
}

// Return [shape, style] pairs in drawing order, with the most urgent last. A shape with a `key` can be selected.
function listStyledShapes() {
  const pairShapes = (shapes, getStyle) => shapes.map((shape) => [shape, getStyle(shape)]);
  const selectKind = (kind) => sortByUrgency(situation.features.filter((feature) => feature.kind === kind)).reverse();
  const floodedRoads = selectKind("road").filter(({ state }) => state === "flooded").map(({ kind, rings }) => ({ kind, rings }));
  return [
    ...pairShapes(situation.water, ({ category }) => ({ color: situation.waterColours[category], weight: 1, fillColor: situation.waterColours[category], fillOpacity: 0.45 })),
    ...pairShapes(situation.survey, (part) => ({ color: "#222", weight: 1.5, dashArray: "6 4", ...(isFromEarlierFlight(part) ? { fillColor: OLDER_COLOUR, fillOpacity: 0.3 } : { fill: false }) })),
    ...pairShapes(selectKind("water"), getFeatureStyle),
    ...pairShapes(floodedRoads, () => ({ color: "white", weight: 9, lineCap: "butt" })),
    ...pairShapes([...selectKind("road"), ...selectKind("building")], getFeatureStyle),
  ];
}

function createMarker(position, className, title, ...children) {
  const icon = L.divIcon({ className: `marker ${className}`, html: createElement("span", {}, ...children), iconSize: [22, 22] });
  return L.marker(getLatLng(position), { icon, title });
}

function renderBasemaps() {
  const key = JSON.stringify(situation.basemaps.map(({ bounds, url }) => [bounds, url.length, url.slice(-80)]));
  if (key === displayedBasemapKey) return;
  const isFirstRender = !displayedBasemapKey || !map.getBounds().intersects(toLatLngBounds(situation.bounds));
  displayedBasemapKey = key;
  basemapLayers.clearLayers();
  map.invalidateSize();
  if (isFirstRender) showWholeSite();
  for (const { url, bounds } of situation.basemaps) {
    const siteBounds = toLatLngBounds(bounds);
    L.imageOverlay(url, siteBounds, { pane: "tilePane", alt: "Orthophoto" }).addTo(basemapLayers);
    // At a small scale, a site is too small to see.
    if (situation.basemaps.length > 1) L.circleMarker(siteBounds.getCenter(), { radius: 3, color: "#222" }).on("click", () => map.fitBounds(siteBounds)).addTo(basemapLayers);
  }
  renderBriefingBasemaps();
}

function renderMap() {
  setChildren("#legend", createLegendItems());
  renderBasemaps();
  overlayLayers.clearLayers();
  layersByKey.clear();
  for (const [shape, style] of listStyledShapes()) {
    const layer = createShape(shape, shape.key ? style : { ...style, ...NOT_INTERACTIVE }).addTo(overlayLayers);
    if (shape.key) layersByKey.set(shape.key, layer.on("click", () => pageHooks.isDrawing?.() || openFeature(shape, { moveMap: false })));
  }
  // Label the largest part of each earlier flight with its date.
  const olderParts = situation.survey.filter(isFromEarlierFlight).sort((first, second) => second.area_m2 - first.area_m2);
  const dates = olderParts.map(({ seen_at }) => formatTime(seen_at, {}));
  for (const date of [...new Set(dates)].slice(0, MAX_AGE_LABELS)) {
    const icon = L.divIcon({ className: "age-label", html: createElement("span", {}, `Seen ${date}`), iconSize: [0, 0] });
    L.marker(getLatLng(olderParts[dates.indexOf(date)]), { ...NOT_INTERACTIVE, icon, keyboard: false }).addTo(overlayLayers);
  }
  for (const safePlace of situation.safePlaces) createMarker(safePlace, "safe-place", `Safe place: ${safePlace.name}`, "+").addTo(overlayLayers);
  for (const pin of situation.totals.pins ?? []) {
    const verdict = pin.flooded ? "flooded" : pin.unsure ? "unsure" : "";
    const arrow = createElement("span", {}, pin.heading == null ? "●" : "▲");
    arrow.style.rotate = `${pin.heading ?? 0}deg`;
    const openPin = () => pageHooks.isDrawing?.() || openPhoto(pin.image, joinTexts(pin.image, verdict));
    createMarker(pin, `pin ${verdict}`, joinTexts(`Photo ${pin.image}`, verdict), arrow).on("click keypress", openPin).addTo(overlayLayers);
  }
}

// Outline `feature` and uncover the imagery beneath it, or remove the outline if it is undefined.
// With a `moveMap` of true the map zooms to it, with false it only pans it into view, and without one it stays.
function highlightFeature(feature, moveMap) {
  selectionLayers.clearLayers();
  const previousFeature = highlightedFeature && findFeature(highlightedFeature.key);
  if (previousFeature) layersByKey.get(previousFeature.key).setStyle(getFeatureStyle(previousFeature));
  highlightedFeature = feature;
  if (!feature) return;
  layersByKey.get(feature.key).setStyle({ fillOpacity: 0.1 });
  const layer = createShape(feature, { ...NOT_INTERACTIVE, color: SELECTION_COLOUR, fill: false, ...(isRoad(feature) ? { weight: 14, opacity: 0.55 } : { weight: 4 }) }).addTo(selectionLayers);
  if (moveMap) map.fitBounds(layer.getBounds().pad(1.2), { maxZoom: 19.5, animate: false });
  else if (moveMap === false) map.panInside(getLatLng(feature), { padding: [40, 40], animate: false });
}

function createLegendItems() {
  const { colours, waterColours } = situation;
  const hasWater = (category) => situation.water.some((body) => body.category === category) || (category === "unsure" && situation.features.some(({ kind }) => kind === "water"));
  const entries = situation.hasFloodStates
    ? [
        ...Object.entries({ flooded: "Home flooded", "cut off": "Dry, but cut off", unsure: "Unsure", dry: "Dry", "not seen": "Not seen" }).map(([name, label]) => [label, colours[name]]),
        ...Object.entries({ flooded: "Road under water", unsure: "Road unsure", dry: "Road dry", "not seen": "Road not seen" }).map(([name, label]) => [label, colours[name], "road"]),
        ...Object.entries(WATER_LABELS).filter(([category]) => hasWater(category)).map(([category, label]) => [label, waterColours[category]]),
      ]
    : [["Building", colours.dry], ["Road", colours.dry, "road"], ["Water", waterColours.unsure]];
  if (situation.survey.some(isFromEarlierFlight)) entries.push(["Seen only on an earlier flight", OLDER_COLOUR]);
  if (situation.safePlaces.length) entries.push(["Safe place", colours["safe place"], "round"]);
  if (situation.totals.pins?.length) entries.push(["Photo that is not on the map", "white", "round"]);
  return [...entries, ["Surveyed area", "", "edge"]].map(([label, colour, shape]) => createElement("li", {}, createSwatch(colour, shape), label));
}

new ResizeObserver(() => getElement("#map").clientWidth && map.invalidateSize({ animate: false })).observe(getElement("#map"));
getElement("#fit").onclick = () => situation && showWholeSite();
getElement("#show-overlay").oninput = ({ target }) => (target.checked ? overlayLayers.addTo(map) : overlayLayers.remove());
