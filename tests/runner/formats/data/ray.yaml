# A CPU head with two GPU workers: three machines.
cluster_name: vision
max_workers: 2
idle_timeout_minutes: 10
provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2b, us-west-2a
  cache_stopped_nodes: false
head_node_type: driver
available_node_types:
  driver:
    node_config:
      InstanceType: m7i.large
  trainers:
    min_workers: 2
    max_workers: 2
    node_config:
      InstanceType: g6.xlarge
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300}
setup_commands:
  - mkdir -p work && cd work
  - echo shared > steps
head_setup_commands:
  - echo head >> steps
worker_setup_commands:
  - echo worker >> steps
