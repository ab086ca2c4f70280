# Which features of a layer are roads, buildings or water. `layer_schemas.py` documents the keys.
# A field is given by its name in lower case, without punctuation. A value is a regular expression in lower case.

roads:
  layer_names: road|street|cent(er|re)_?line|highway|^lines$|^edges$|segment|stra(ss|ß)e
  other_layer_names: rail|trail|path|walk|cycle|bike|power|pipe|river|stream|water|hydro|boundar|contour|proposed|planned|closed|closure
  schemas:
    - name: Overture
      detect:
        - {subtype: road|rail|water, class: .*}
        - {class: .*, connectors: .*}
        - {class: .*, roadflags: .*}
      include:
        class: motorway|trunk|primary|secondary|tertiary|residential|living_street|unclassified|service|track|unknown|driveway|parking_aisle|alley
      exclude: {subtype: rail|water}
    - name: OpenStreetMap
      detect:
        - {highway: &osm_highways "(motorway|trunk|primary|secondary|tertiary)(_link)?|unclassified|residential|living_street|service|road|busway|track(_grade[1-5])?"}
        - {highway: &osm_other_highways footway|path|steps|cycleway|pedestrian|bridleway|corridor|platform|construction|proposed|raceway}
        - {othertags: .*}
      include: {highway: *osm_highways}
      exclude: {deleted: "yes", access: "no", vehicle: "no", motorvehicle: "no", motorcar: "no", smoothness: impassable, area: "yes", disused: "yes", abandoned: "yes"}
      unless: {emergency: &allowed yes|designated|destination|permissive|private, motorvehicle: *allowed, motorcar: *allowed, service: emergency_access}
    - name: OpenStreetMap (Geofabrik)
      detect: [{osmid: .*, fclass: .*}]
      include: {fclass: *osm_highways}
    - name: OpenStreetMap (BBBike)
      detect: [{osmid: .*, type: .*}]
      include: {type: *osm_highways}
    - name: TIGER
      detect: [{mtfcc: '[a-z]\d{4}'}]
      include: {mtfcc: s1(100|200|400|500|630|640|730|740|750|780)|}
    - name: NG911
      detect: [{roadclass: .*}]
      exclude: {roadclass: &ng911_paths "walkway.*|pedestrian.*|stairway|bike ?path.*|bridle ?path|(winter )?trail|proposed|s1(710|720|810|820|830)"}
    - exclude:
        highway: *osm_other_highways
        mtfcc: *ng911_paths
        mtfcccode: *ng911_paths
        railway: rail|tram|subway|light_rail|narrow_gauge
        power: line|minor_line|cable
        waterway: river|stream|canal|ditch|drain
        fclass: *osm_other_highways
        class: &paths foot ?path|footway|path|sidewalk|steps|stairs|stairway|cycleway|bike ?path|bridleway|pedestrian|rail(way|road)?|power ?line|ferry|proposed
        roadtype: *paths
        category: *paths
        kind: *paths
        # `type` also holds street suffixes, of which "Path" is one.
        type: foot ?path|footway|sidewalk|stairs|cycleway|bike ?path|rail(way|road)?|power ?line|ferry|proposed

buildings:
  layer_names: build|footprint|address|structure|home|house|geb(ä|ae)ude
  other_layer_names: parcel|boundar|zon(e|ing)|flood|district|land_?use|water|lake|shelter|part(s|$)
  schemas:
    - name: OpenStreetMap (Geofabrik)
      detect: [{osmid: .*, fclass: .*, code: .*}]
      include: {fclass: building}
    - name: OpenStreetMap
      detect:
        - {othertags: .*}
        - {building: .*, osmid: .*}
        - {building: .*, id: (node|way|relation)/\d+}
        - {building: &osm_buildings yes|house|residential|apartments|detached, highway: .*}
        - {building: *osm_buildings, natural: .*}
        - {building: *osm_buildings, leisure: .*}
        - {building: *osm_buildings, amenity: .*}
        - {building: *osm_buildings, landuse: .*}
      include: {building: .+}
      include_points: {addrhousenumber: .+}
      exclude: {building: no|entrance|demolished|proposed}
    - exclude: {isunderground: "true", building: "no"}

water:
  layer_names: water|lake|river|pond|reservoir|hydro|nhd|sea|ocean|gew(ä|ae)sser
  other_layer_names: flood|watershed|basin|district|wetland|parcel|boundar|zon(e|ing)|wbd
  schemas:
    - name: OpenStreetMap (Geofabrik)
      detect: [{osmid: .*, fclass: .*}]
      include: {fclass: water|reservoir|river|riverbank|dock}
    - name: Overture
      detect:
        - {subtype: .*, class: .*, sources: .*}
        - {subtype: .*, class: .*, isintermittent: .*}
        - {subtype: &overture_water canal|human_made|lake|ocean|pond|reservoir|river|spring|stream|wastewater|water, class: .*}
      include: {subtype: *overture_water}
      exclude: {isintermittent: "true", class: basin}
    - name: OpenStreetMap
      detect:
        - {othertags: .*}
        - {natural: water|wood|wetland|scrub|grassland|beach|sand}
        - {landuse: .+, osmid: .*}
        - {building: *osm_buildings}
        - {highway: *osm_highways}
        - {leisure: park|pitch|garden|playground}
        - {amenity: parking|school|hospital|place_of_worship}
        - {boundary: administrative}
        - {id: (node|way|relation)/\d+}
      include:
        natural: water
        water: lake|pond|river|reservoir|canal|oxbow|lagoon
        waterway: riverbank|dock|river|canal
        landuse: reservoir|salt_pond|aquaculture
        leisure: swimming_pool
      exclude: {intermittent: "yes", seasonal: yes|wet_season|spring|summer|autumn|winter, basin: detention|infiltration}
    - name: TIGER
      detect: [{mtfcc: '[a-z]\d{4}'}]
      include: {mtfcc: h(2030|2040|2041|2051|2053|2060|3010|3013|3020)}
    - name: NHD
      detect: [{ftype: .*, fcode: '\d{5}'}]
      include: {fcode: (312|336|390|436|445|460|493)\d\d}
      exclude: {fcode: "3900[156]|43614|4600[37]"}
    - name: land use
      detect:
        - {landuse: &land "(residential|industrial|commercial|urban|built.?up|forest|wood(land)?|trees|farm(land)?|crop(land|s)?|agricultur(e|al)|grass(land)?|meadow|park|retail|cemetery|orchard|vineyard)"}
        - {landcover: *land}
        - {class: *land}
        - {type: *land}
        - {category: *land}
      include:
        landuse: &water (open |inland )?water( ?bod(y|ies))?|lake|pond|river(bank)?|reservoir|canal|sea|ocean
        landcover: *water
        class: *water
        type: *water
        category: *water

safe places:
  layer_names: shelter|safe|place
