"""Drives the fake Kapsule API with Scaleway's own SDK, which must accept every reply."""

import sys

from scaleway import Client, ScalewayException
from scaleway.k8s.v1 import K8SV1API, NodeStatus, PoolStatus

url, cluster, key = sys.argv[1:]
api = K8SV1API(
    Client(api_url=url, access_key="SCW" + "0" * 17, secret_key=key, default_region="fr-par")
)

pools = {pool.name: pool for pool in api.list_pools_all(cluster_id=cluster, name="ci-")}
assert list(pools) == ["ci-rl-old", "ci-rl", "ci-training"], pools
pool = api.update_pool(pool_id=pools["ci-rl"].id, size=2)
assert (pool.size, pool.status, pool.autoscaling) == (2, PoolStatus.SCALING, False), pool

nodes = api.list_nodes_all(cluster_id=cluster, pool_id=pool.id)
assert [node.status for node in nodes] == [NodeStatus.CREATION_ERROR] * 2, nodes
assert api.get_node(node_id=nodes[0].id).created_at.tzinfo is not None
assert api.delete_node(node_id=nodes[0].id, skip_drain=False).status == NodeStatus.DELETING
assert api.get_pool(pool_id=pool.id).size == 1

for call, expected in [
    (lambda: api.update_pool(pool_id=pools["ci-training"].id, size=1), "quotas_exceeded"),
    (lambda: api.get_node(node_id=cluster), "not_found"),
]:
    try:
        call()
    except ScalewayException as error:
        assert error.response.json()["type"] == expected, error
    else:
        sys.exit(f"expected {expected}")
print("accepted")
