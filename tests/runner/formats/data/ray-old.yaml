cluster_name: sweep
min_workers: 1
initial_workers: 3
max_workers: 6
provider: {type: aws, region: us-west-2}
docker:
  image: rayproject/ray:2.9.0
  container_name: ray
  run_options: ["--ulimit nofile=4096:4096"]
head_node:
  InstanceType: m7i.large
worker_nodes:
  InstanceType: c7i.xlarge
  InstanceMarketOptions:
    MarketType: spot
    SpotOptions: {MaxPrice: "0.25"}
  TagSpecifications:
    - ResourceType: instance
      Tags: [{Key: team, Value: vision}]
file_mounts:
  ~/data: ./data
initialization_commands:
  - sudo usermod -aG docker $USER
