name: floodnet
classes:
  - {name: background, colour: "#000000", scored: false}
  - {name: building flooded, colour: "#FF0000", kind: building, flooded: true}
  - {name: building non-flooded, colour: "#B47878", kind: building}
  - {name: road flooded, colour: "#A09614", kind: road, flooded: true}
  - {name: road non-flooded, colour: "#8C8C8C", kind: road}
  - {name: water, colour: "#3DE6FA", kind: water}
  - {name: tree, colour: "#0052FF"}
  - {name: vehicle, colour: "#FF00F5", counted: true, words: [car, automobile]}
  - {name: pool, colour: "#FFEB00", counted: true, words: [swimming pool]}
  - {name: grass, colour: "#04FA07", words: [lawn, grassland]}
