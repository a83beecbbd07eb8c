hyper_params:
  cloud_credentials_region: us-west-2
  max_idle_time_min: 7.5
  default_docker_image: nvidia/cuda:12.4.0-base-ubuntu22.04 --shm-size 8g
configurations:
  queues:
    train:
      - [cheap, 4]
      - [steady, 1]
  resource_configurations:
    steady:
      instance_type: g6.2xlarge
      is_spot: false
      availability_zone: us-west-2a
      ebs_volume_size: 500
    cheap:
      instance_type: g6.xlarge
      is_spot: true
      availability_zone: us-west-2b
      ebs_device_name: /dev/sda1
      tags: team=vision, purpose=training
    spare:
      instance_type: p5.48xlarge
