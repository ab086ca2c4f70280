name: water
classes:
  - {name: ground, colour: "#000000"}
  - {name: water, colour: "#FFFFFF", kind: water, words: [flood, flood water]}
