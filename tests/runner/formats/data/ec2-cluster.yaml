cluster_template_name: bench
cluster_id: 7
region: us-west-2
az: us-west-2b
instance_type: c7i.xlarge
node_count: 4
ebs_gbs: 150
volume_type: io1
iops: 5000
key_pair_name: laptop
use_placement_group: Yes
additional_tags:
  - {Key: team, Value: vision}
cluster_create_timeout_secs: 600
