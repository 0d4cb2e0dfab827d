"""ParallelCluster's own schema must accept a cluster's config, and refuse it with a mistake."""

import os
import sys

import yaml
from pcluster.schemas.cluster_schema import ClusterSchema

# The schema asks AWS nothing. If it did, it would find a closed port.
os.environ |= {
    "AWS_DEFAULT_REGION": "eu-central-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_ACCESS_KEY_ID": "none",
    "AWS_SECRET_ACCESS_KEY": "none",
    "AWS_EC2_METADATA_DISABLED": "true",
}
text = sys.stdin.read()
mistakes = ClusterSchema(cluster_name="stoker").validate(yaml.safe_load(text))
assert not mistakes, mistakes
assert ClusterSchema(cluster_name="stoker").validate(
    yaml.safe_load(text.replace("MaxCount", "Max"))
)
print("accepted")
