"""One ComponentResource per concern. `cluster.AwsCluster` puts them together."""
