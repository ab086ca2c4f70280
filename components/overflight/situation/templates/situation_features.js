// The situation that is displayed, and the description, order and search of its features.
// A feature has a unique `key` and a `kind`: "building", "road" or "water". `build_page_data` lists its other fields.
const NO_BUILDING = "not a building", UNDONE = "undone", REOPENED = "reopened";
const ACCESS_LABELS = { open: "has a dry way out", "cut off": "cut off", unknown: "way out unknown" };
const MAX_ATTENTION_RANK = 9;
let situation;

const isBuilding = (feature) => feature.kind === "building";
const isRoad = (feature) => feature.kind === "road";
const getState = (feature) => (feature.review === NO_BUILDING ? NO_BUILDING : feature.state);
const isCutOff = (feature) => feature.access === "cut off" && feature.review !== NO_BUILDING;
const isReviewed = (feature) => Boolean(feature.review) && feature.review !== REOPENED;
const needsReview = (feature) => feature.kind !== "water" && (getState(feature) === "unsure" || feature.review === REOPENED);
const getName = (feature) => feature.name ?? { building: `Building ${feature.id}`, road: `Road ${feature.id}`, water: "Water" }[feature.kind];
const getStyleName = (feature) => (getState(feature) === "dry" && isCutOff(feature) ? "cut off" : getState(feature) ?? "dry");
const getColour = (feature) => (feature.kind === "water" ? situation.waterColours.unsure : situation.colours[getStyleName(feature)] ?? "transparent");

// Return `longitude` within 180 degrees of the site, so that a survey across the antimeridian is drawn in one piece.
const alignLongitude = (longitude) => longitude + 360 * Math.round((situation.bounds[0] - longitude) / 360);
const getLatLng = ({ latitude, longitude }) => [latitude, alignLongitude(longitude)];

// Convert delta-encoded microdegrees to rings of [latitude, longitude].
function decodeRings(encodedRings) {
  return encodedRings.map((deltas) => {
    const points = [];
    for (let index = 0, x = 0, y = 0; index < deltas.length; index += 2) points.push([(y += deltas[index + 1]) / 1e6, alignLongitude((x += deltas[index]) / 1e6)]);
    return points;
  });
}

// Format an ISO time as it is written, since a camera's clock has no time zone.
function formatTime(isoTime, options = { hour: "2-digit", minute: "2-digit" }) {
  return new Date(`${isoTime.slice(0, 19)}Z`).toLocaleString("en-GB", { day: "numeric", month: "short", year: "numeric", timeZone: "UTC", ...options });
}

function formatAge(isoTime) {
  const hours = (Date.now() - new Date(isoTime)) / 36e5;
  if (hours < 1) return "less than an hour ago";
  return `${hours < 48 ? formatCount(Math.floor(hours), "hour") : hours < 17520 ? formatCount(Math.floor(hours / 24), "day") : formatCount(Math.floor(hours / 8766), "year")} ago`;
}

const formatTimeAndAge = (isoTime) => `${formatTime(isoTime)} (${formatAge(isoTime)})`;
const getFlights = () => situation.totals.flights ?? [];
const isFromEarlierFlight = ({ seen_at }) => getFlights().length > 1 && seen_at && new Date(seen_at) < new Date(getFlights().at(-1).from ?? 0);

function describeDepth({ depth_m: depth, depth_low_m: low, depth_high_m: high }) {
  if (depth === undefined) return "";
  return `${depth.toFixed(1)} m deep${low === undefined || high === undefined ? "" : ` (${low.toFixed(1)} to ${high.toFixed(1)})`}`;
}

function describeFeature(feature) {
  const state = getState(feature), length = formatLength(Math.max(feature.length_m ?? 0, 1));
  if (feature.kind === "water") return `${formatArea(feature.area_m2)}, flood or permanent`;
  if (!state) return isBuilding(feature) ? "building" : `${length} of road`;
  if (state === NO_BUILDING) return "not a building, by review";
  const stateText = isBuilding(feature) ? state : `${length} ${feature.review === "closed" ? "closed" : state === "flooded" ? "under water" : state}`;
  return joinTexts(
    isReviewed(feature) ? `${stateText}, by review` : stateText,
    ACCESS_LABELS[feature.access],
    state === "flooded" && feature.homes_cut_off && `cuts off ${formatCount(feature.homes_cut_off, "home")}`,
    state !== "dry" && feature.homes_unknown && `${formatCount(feature.homes_unknown, "home depends", "homes depend")} on it`,
    state === "flooded" && describeDepth(feature),
    feature.people && formatCount(feature.people, "person", "people"),
    feature.address_count > 1 && formatCount(feature.address_count, "address", "addresses"),
    feature.change,
    feature.review === REOPENED && "review reopened",
    isFromEarlierFlight(feature) && `last seen ${formatTime(feature.seen_at, {})}`,
  );
}

function describeNextStep(feature) {
  if (feature.kind === "water") return `Check whether it is a lake or a river, then ${pageHooks.permanentWaterAdvice}.`;
  if (feature.review === REOPENED) return "Newer imagery disagrees with the review. Check the photo, and decide again.";
  if (needsReview(feature)) return "Check the photo, and mark it flooded or dry.";
  if (getState(feature) === "not seen") return "Fly over it, or check it on the ground.";
  return getState(feature) === "dry" && feature.access === "unknown" ? "Review the unsure roads near it, or check its way out on the ground." : "";
}

// Return the sort key of `feature`. A road that cuts off homes is first, since opening it helps many.
function getUrgencyRank(feature) {
  const state = getState(feature);
  if (feature.kind === "water") return 9;
  if (isRoad(feature)) return state === "flooded" ? (feature.homes_cut_off ? 0 : 4) : needsReview(feature) || (state === "not seen" && feature.homes_unknown) ? 6 : 11;
  if (state === "flooded") return isCutOff(feature) ? 1 : 2;
  if (isCutOff(feature)) return 3;
  return needsReview(feature) ? 5 : state === "not seen" ? 7 : state === "dry" && feature.access === "unknown" ? 8 : 10;
}

const sortByUrgency = (features) => features.toSorted((first, second) => getUrgencyRank(first) - getUrgencyRank(second));
const needsAttention = (feature) => getUrgencyRank(feature) <= MAX_ATTENTION_RANK;
const splitWords = (text) => normaliseText(text).match(/[\p{L}\p{N}]+/gu) ?? [];

// Return how closely `feature` matches `queryWords`, from 0 for its exact name to 4 for a substring, or -1.
function getMatchRank(feature, queryWords) {
  const nameWords = splitWords(getName(feature)), name = ` ${nameWords.join(" ")} `, query = ` ${queryWords.join(" ")} `;
  const allWords = [...nameWords, ...splitWords([feature.id, feature.other_addresses, ...Object.values(feature.attributes ?? {})].join(" "))];
  return [
    name === query,
    name.includes(query) || ` ${splitWords(feature.other_addresses ?? "").join(" ")} `.includes(query),
    queryWords.every((word) => allWords.includes(word)),
    queryWords.every((word) => allWords.some((candidate) => candidate.startsWith(word))),
    queryWords.every((word) => allWords.some((candidate) => candidate.includes(word))),
  ].indexOf(true);
}

function searchFeatures(queryWords) {
  const matches = sortByUrgency(situation.features).map((feature) => ({ feature, rank: getMatchRank(feature, queryWords) }));
  return matches.filter(({ rank }) => rank >= 0).sort((first, second) => first.rank - second.rank).map(({ feature }) => feature);
}

function addToTotals(totals, feature, sign) {
  if (feature.review === NO_BUILDING) return;
  const stateKey = feature.state.replace(" ", "_");
  if (isRoad(feature)) return void (totals.road_m[stateKey] = Math.max(0, totals.road_m[stateKey] + sign * (feature.length_m ?? 0)));
  totals.access[feature.access.replace(" ", "_")] += sign;
  for (const key of [stateKey, ...(isCutOff(feature) ? ["cut_off"] : [])]) {
    totals.buildings[key] += sign;
    if (totals.people?.[key] !== undefined) totals.people[key] += sign * (feature.people ?? 0);
  }
}

// Return a copy of `data` with `reviewsByKey` applied to its features and totals. Routes are not recomputed.
function applyReviews(data, reviewsByKey) {
  const totals = structuredClone(data.totals);
  const features = data.features.map((feature) => {
    const review = reviewsByKey[feature.key];
    if (!review) return feature;
    const state = { [UNDONE]: "unsure", [NO_BUILDING]: feature.state }[review] ?? review;
    const reviewed = { ...feature, state, review: review === UNDONE ? undefined : review, change: state === feature.state && feature.change };
    if (isBuilding(feature) && feature.access !== "cut off") reviewed.access = feature.isRouteOpen && state === "dry" ? "open" : "unknown";
    addToTotals(totals, feature, -1);
    addToTotals(totals, reviewed, 1);
    return reviewed;
  });
  return { ...data, totals, features };
}

// Return the decision `review` on `feature` as a GeoJSON feature of a review file.
function createReviewFeature(feature, review) {
  const [points] = decodeRings(feature.rings).map((ring) => ring.map(([latitude, longitude]) => [longitude, latitude]));
  return {
    type: "Feature",
    properties: { id: feature.id, review, reviewed_at: new Date().toISOString(), seen_at: feature.seen_at },
    geometry: isRoad(feature) ? { type: "LineString", coordinates: points } : { type: "Polygon", coordinates: [points] },
  };
}
