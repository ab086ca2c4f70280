# `overflight ui` deploys this and starts the workers, with OVERFLIGHT_WORKSPACE set to this directory.
# The queue `mapping` has a worker of its own, so that mapping never waits for training.
name: overflight

pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ $OVERFLIGHT_WORKSPACE }}"

deployments:
  - name: overflight
    description: Runs the stale stages of dvc.yaml.
    entrypoint: overflight_flows.pipeline.pipeline
    work_pool:
      name: overflight
    schedules: []  # such as [{cron: "0 2 * * *"}]

  - name: overflight-map
    description: Maps a directory of photos and mosaics.
    entrypoint: overflight_flows.mapping.map_folder
    work_pool:
      name: overflight
      work_queue_name: mapping
    parameters: {}  # a schedule needs folder and out here
    schedules: []

  - name: overflight-inbox
    description: Maps each new flight in inbox/flights, and announces new labels in inbox/labels.
    entrypoint: overflight_flows.inbox.process_inbox
    work_pool:
      name: overflight
      work_queue_name: mapping
    parameters:
      model: default  # or models:/NAME@champion
    schedules:
      - interval: 60

  - name: overflight-labels
    description: Imports the new labels in inbox/labels, trains, and promotes a better model.
    entrypoint: overflight_flows.labels.train_on_labels
    work_pool:
      name: overflight
    triggers:
      - expect: [overflight.labels.arrived]
        match:
          overflight.work-pool: overflight
        parameters:
          inbox: "{{ event.payload.inbox }}"
          quiet_seconds: "{{ event.payload.quiet_seconds }}"
