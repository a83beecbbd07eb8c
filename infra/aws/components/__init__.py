"""The Pulumi components of an AWS cluster, which `cluster.AwsCluster` puts together."""
