# `overflight sync` writes the stages that run `overflight stage`, and their plots. It keeps any others.
stages:
  plan:
    cmd: overflight stage plan
    deps:
    - params.yaml
    - data/flood/dataset.json
    - data/land/dataset.json
    outs:
    - work/plan: {cache: false, persist: true}
  prepare-flood:
    cmd: overflight stage prepare flood
    deps:
    - work/plan/flood/ready
    - data/flood
    - work/plan/prepare.version
    params:
    - datasets.flood.prepare
    outs:
    - work/sets/flood/prepared
  resample-flood:
    cmd: overflight stage resample flood
    deps:
    - work/sets/flood/prepared/train
    - work/plan/resample.version
    params:
    - seed
    - datasets.flood.resample
    outs:
    - work/sets/flood/anchors.npy
    - work/sets/flood/crops.jpg
  train-flood:
    foreach: ${datasets.flood.members}
    do:
      cmd: overflight stage train flood ${key}
      deps:
      - work/sets/flood/prepared/train
      - work/sets/flood/prepared/val
      - work/sets/flood/anchors.npy
      - work/plan/flood/inputs/${key}
      - work/plan/train.version
      params:
      - seed
      - datasets.flood.resample
      - datasets.flood.members.${key}
      outs:
      - work/sets/flood/members/${key}
  predict-flood:
    foreach: ${datasets.flood.members}
    do:
      cmd: overflight stage predict flood ${key}
      deps:
      - work/sets/flood/prepared/val
      - work/sets/flood/members/${key}
      - work/plan/predict.version
      params:
      - datasets.flood.predict
      outs:
      - work/sets/flood/val_predictions/${key}
  fuse-flood:
    cmd: overflight stage fuse flood
    deps:
    - work/sets/flood/prepared/val
    - work/sets/flood/val_predictions
    - work/plan/fuse.version
    params:
    - seed
    - datasets.flood.predict
    - datasets.flood.select
    - datasets.flood.fuse
    outs:
    - work/sets/flood/fusion.json
    - work/sets/flood/vote.json
  repair-flood:
    cmd: overflight stage repair flood
    deps:
    - work/sets/flood/prepared/val
    - work/sets/flood/val_predictions
    - work/sets/flood/vote.json
    - work/plan/repair.version
    params:
    - seed
    - datasets.flood.select
    - datasets.flood.repair
    outs:
    - work/sets/flood/repair.json
  distil-flood:
    cmd: overflight stage distil flood
    deps:
    - work/sets/flood/prepared/train
    - work/sets/flood/prepared/val
    - work/sets/flood/prepared/unlabelled/train
    - work/sets/flood/val_predictions
    - work/sets/flood/vote.json
    - work/sets/flood/members
    - work/plan/flood/inputs/student
    - work/plan/distil.version
    params:
    - seed
    - datasets.flood.resample
    - datasets.flood.predict
    - datasets.flood.student
    outs:
    - work/sets/flood/student
  tune-flood:
    cmd: overflight stage tune flood
    deps:
    - work/sets/flood/prepared/val
    - work/sets/flood/student
    - work/plan/tune.version
    params:
    - seed
    - datasets.flood.select
    - datasets.flood.repair
    outs:
    - work/sets/flood/student.json
    - reports/flood.val.json
  classify-flood:
    foreach: ${datasets.flood.classifiers}
    do:
      cmd: overflight stage classify flood ${key}
      deps:
      - work/sets/flood/prepared/train
      - work/sets/flood/prepared/val
      - work/sets/flood/prepared/unlabelled/train
      - work/sets/flood/prepared/unlabelled/val
      - work/plan/classify.version
      params:
      - seed
      - datasets.flood.classifiers.${key}
      outs:
      - work/sets/flood/classifiers/${key}
  features-flood:
    cmd: overflight stage features flood
    deps:
    - work/sets/flood/prepared/train
    - work/sets/flood/prepared/val
    - work/sets/flood/prepared/unlabelled/train
    - work/sets/flood/prepared/unlabelled/val
    - work/plan/features.version
    params:
    - seed
    - datasets.flood.features
    outs:
    - work/sets/flood/features
  questions-flood:
    foreach: ${datasets.flood.answerers}
    do:
      cmd: overflight stage questions flood ${key}
      deps:
      - work/sets/flood/prepared/train
      - work/sets/flood/prepared/val
      - work/sets/flood/prepared/unlabelled/train
      - work/sets/flood/prepared/unlabelled/val
      - work/sets/flood/features
      - work/plan/questions.version
      params:
      - seed
      - datasets.flood.answerers.${key}
      outs:
      - work/sets/flood/answerers/${key}
  calibrate-flood:
    cmd: overflight stage calibrate flood
    deps:
    - work/sets/flood/prepared/train
    - work/sets/flood/prepared/val
    - work/sets/flood/prepared/unlabelled/train
    - work/sets/flood/prepared/unlabelled/val
    - work/sets/flood/student
    - work/sets/flood/student.json
    - work/sets/flood/classifiers
    - work/sets/flood/features
    - work/sets/flood/answerers
    - work/plan/calibrate.version
    params:
    - datasets.flood.limits
    outs:
    - work/sets/flood/calibration
  evaluate-flood:
    cmd: overflight stage evaluate flood
    deps:
    - data/flood
    - work/sets/flood/prepared
    - work/sets/flood/val_predictions
    - work/sets/flood/fusion.json
    - work/sets/flood/repair.json
    - work/sets/flood/members
    - work/sets/flood/student
    - work/sets/flood/student.json
    - work/sets/flood/classifiers
    - work/sets/flood/features
    - work/sets/flood/answerers
    - work/sets/flood/calibration
    - work/plan/evaluate.version
    params:
    - datasets.flood.predict
    - datasets.flood.about
    outs:
    - models/flood
    - reports/flood/.unregistered.html
    - reports/flood/metrics.json
    - reports/flood/scores.json
    - reports/flood/headline.json
    - reports/flood/test-resamples.json
    - reports/flood/iou.json
    - reports/flood/curves.json
    - reports/flood/overlays
  register-flood:
    cmd: overflight stage register flood
    deps:
    - models/flood
    - work/sets/flood/val_predictions
    - work/sets/flood/student
    - work/sets/flood/classifiers
    - work/sets/flood/features
    - work/sets/flood/answerers
    - reports/flood/scores.json
    - reports/flood/.unregistered.html
    - work/plan/flood/settings.json
    - work/plan/flood/registration
    - work/plan/register.version
    outs:
    - models/flood.origin.json: {cache: false, persist: true}
    - reports/flood/report.html: {cache: false, persist: true}
  prepare-land:
    cmd: overflight stage prepare land
    deps:
    - work/plan/land/ready
    - data/land
    - work/plan/prepare.version
    params:
    - datasets.land.prepare
    outs:
    - work/sets/land/prepared
  resample-land:
    cmd: overflight stage resample land
    deps:
    - work/sets/land/prepared/train
    - work/plan/resample.version
    params:
    - seed
    - datasets.land.resample
    outs:
    - work/sets/land/anchors.npy
    - work/sets/land/crops.jpg
  train-land:
    foreach: ${datasets.land.members}
    do:
      cmd: overflight stage train land ${key}
      deps:
      - work/sets/land/prepared/train
      - work/sets/land/prepared/val
      - work/sets/land/anchors.npy
      - work/plan/land/inputs/${key}
      - work/plan/train.version
      params:
      - seed
      - datasets.land.resample
      - datasets.land.members.${key}
      outs:
      - work/sets/land/members/${key}
  predict-land:
    foreach: ${datasets.land.members}
    do:
      cmd: overflight stage predict land ${key}
      deps:
      - work/sets/land/prepared/val
      - work/sets/land/members/${key}
      - work/plan/predict.version
      params:
      - datasets.land.predict
      outs:
      - work/sets/land/val_predictions/${key}
  fuse-land:
    cmd: overflight stage fuse land
    deps:
    - work/sets/land/prepared/val
    - work/sets/land/val_predictions
    - work/plan/fuse.version
    params:
    - seed
    - datasets.land.predict
    - datasets.land.select
    - datasets.land.fuse
    outs:
    - work/sets/land/fusion.json
    - work/sets/land/vote.json
  repair-land:
    cmd: overflight stage repair land
    deps:
    - work/sets/land/prepared/val
    - work/sets/land/val_predictions
    - work/sets/land/vote.json
    - work/plan/repair.version
    params:
    - seed
    - datasets.land.select
    - datasets.land.repair
    outs:
    - work/sets/land/repair.json
  distil-land:
    cmd: overflight stage distil land
    deps:
    - work/sets/land/prepared/train
    - work/sets/land/prepared/val
    - work/sets/land/prepared/unlabelled/train
    - work/sets/land/val_predictions
    - work/sets/land/vote.json
    - work/sets/land/members
    - work/plan/land/inputs/student
    - work/plan/distil.version
    params:
    - seed
    - datasets.land.resample
    - datasets.land.predict
    - datasets.land.student
    outs:
    - work/sets/land/student
  tune-land:
    cmd: overflight stage tune land
    deps:
    - work/sets/land/prepared/val
    - work/sets/land/student
    - work/plan/tune.version
    params:
    - seed
    - datasets.land.select
    - datasets.land.repair
    outs:
    - work/sets/land/student.json
    - reports/land.val.json
  calibrate-land:
    cmd: overflight stage calibrate land
    deps:
    - work/sets/land/prepared/train
    - work/sets/land/prepared/val
    - work/sets/land/prepared/unlabelled/train
    - work/sets/land/prepared/unlabelled/val
    - work/sets/land/student
    - work/sets/land/student.json
    - work/plan/calibrate.version
    params:
    - datasets.land.limits
    outs:
    - work/sets/land/calibration
  evaluate-land:
    cmd: overflight stage evaluate land
    deps:
    - data/land
    - work/sets/land/prepared
    - work/sets/land/val_predictions
    - work/sets/land/fusion.json
    - work/sets/land/repair.json
    - work/sets/land/members
    - work/sets/land/student
    - work/sets/land/student.json
    - work/sets/land/calibration
    - work/plan/evaluate.version
    params:
    - datasets.land.predict
    - datasets.land.about
    outs:
    - models/land
    - reports/land/.unregistered.html
    - reports/land/metrics.json
    - reports/land/scores.json
    - reports/land/headline.json
    - reports/land/test-resamples.json
    - reports/land/iou.json
    - reports/land/curves.json
    - reports/land/overlays
  register-land:
    cmd: overflight stage register land
    deps:
    - models/land
    - work/sets/land/val_predictions
    - work/sets/land/student
    - reports/land/scores.json
    - reports/land/.unregistered.html
    - work/plan/land/settings.json
    - work/plan/land/registration
    - work/plan/register.version
    outs:
    - models/land.origin.json: {cache: false, persist: true}
    - reports/land/report.html: {cache: false, persist: true}
metrics:
- reports/flood/headline.json
- reports/flood.val.json
- reports/land/headline.json
- reports/land.val.json
plots:
- reports/flood/iou.json:
    template: bar_horizontal
    x: iou
    y: class
    title: 'flood: test IoU'
- reports/flood/curves.json:
    template: .dvc/curves.json
    x: step
    y: val_miou
    title: 'flood: members on val'
- reports/land/iou.json:
    template: bar_horizontal
    x: iou
    y: class
    title: 'land: test IoU'
- reports/land/curves.json:
    template: .dvc/curves.json
    x: step
    y: val_miou
    title: 'land: members on val'
