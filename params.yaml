# Each dataset that `overflight import` takes in gets a section here. Edit it, then run `dvc repro`.
format: 1
profile: demo  # decides the settings that a newly imported set starts with
seed: 0
datasets:
  flood:
    about: |  # for the model's card
      Generated scenes. They say nothing about real imagery.

      ```sh
      overflight init . --profile demo
      overflight demo
      dvc repro
      ```
    prepare:
      max_side: null # the working resolution; null keeps each image's size
      tile: 512
      ground_resolution: null # metres a pixel in the imported images
    resample:
      rare_share: 0.6
      scales: [0.75, 0.875, 1, 1.125, 1.25]
      colour_jitter: 0.2
    members:
      unet: {family: unet, encoder: test_resnet, pretrained: false, width: 32, crop: 64, steps: 100, epochs: 2, learning_rate: 0.01}
    predict:
      views: [identity, hflip, vflip, rot180]
      scales: [1]
    select:
      connectivity_weight: 0.5
      confidence: 0.9
    fuse: # `auto` is chosen on val; any other value stands
      voting: auto
      weights: auto
      thresholds: auto
    repair:
      road: {closing: auto, median: auto, bridge: auto, min_area: auto, skeleton: auto}
      water: {closing: auto, median: auto, bridge: auto, min_area: auto, skeleton: auto}
    student: {family: unet, encoder: test_resnet, pretrained: false, width: 32, crop: 64, steps: 100, epochs: 2, learning_rate: 0.01}
    classifiers:
      small: {encoder: test_resnet, pretrained: false, side: 96, steps: 60, learning_rate: 0.003}
    features: {encoder: test_resnet, pretrained: false, side: 96}
    answerers:
      san: {family: san, width: 64}
    limits: {megabytes: 6, gflops: 1} # a classifier or answerer beyond these stays out of the bundle
    promote: {flooded_margin: 0.02}
  land:
    about: |  # for the model's card
      Generated scenes. They say nothing about real imagery.

      ```sh
      overflight init . --profile demo
      overflight demo
      dvc repro
      ```
    prepare:
      max_side: null # the working resolution; null keeps each image's size
      tile: 512
      ground_resolution: null # metres a pixel in the imported images
    resample:
      rare_share: 0.6
      scales: [0.75, 0.875, 1, 1.125, 1.25]
      colour_jitter: 0.2
    members:
      unet: {family: unet, encoder: test_resnet, pretrained: false, width: 32, crop: 64, steps: 100, epochs: 2, learning_rate: 0.01}
      enet: {family: enet, crop: 64, steps: 100, epochs: 2, learning_rate: 0.01}
      road: {class: road, family: unet, encoder: test_resnet, pretrained: false, width: 32, crop: 64, steps: 100, epochs: 2, learning_rate: 0.01}
    predict:
      views: [identity, hflip, vflip, rot180]
      scales: [1]
    select:
      connectivity_weight: 0.5
      confidence: 0.9
    fuse: # `auto` is chosen on val; any other value stands
      voting: auto
      weights: auto
      thresholds: auto
    repair:
      road: {closing: auto, median: auto, bridge: auto, min_area: auto, skeleton: auto}
      water: {closing: auto, median: auto, bridge: auto, min_area: auto, skeleton: auto}
    student: {family: unet, encoder: test_resnet, pretrained: false, width: 32, crop: 64, steps: 100, epochs: 2, learning_rate: 0.01}
    classifiers: {}
    features: {encoder: test_resnet, pretrained: false, side: 96}
    answerers: {}
    limits: {megabytes: 6, gflops: 1} # a classifier or answerer beyond these stays out of the bundle
    promote: {flooded_margin: 0.02}
