"""Google's SDK must know each field that the dispatcher sends, and accept the fake's replies."""

import sys

from google.api_core.exceptions import NotFound, ResourceExhausted
from google.cloud import tpu_v2
from google.cloud.tpu_v2.services.tpu.transports import TpuRestTransport
from google.oauth2.service_account import Credentials

url, key = sys.argv[1:]
node = tpu_v2.Node.from_json(sys.stdin.read())
assert node.scheduling_config.spot and "startup-script" in node.metadata, node
node.metadata["startup-script"] = "true"
node.labels.clear()

scopes = ["https://www.googleapis.com/auth/cloud-platform"]
credentials = Credentials.from_service_account_file(key, scopes=scopes)
transport = TpuRestTransport(host=url, credentials=credentials)
client = tpu_v2.TpuClient(transport=transport)
first = client.list_locations({"name": "projects/ml"})
assert first.locations[0].location_id == "asia-east1-c" and first.next_page_token, first

full, free = (f"projects/ml/locations/europe-west4-{it}" for it in "ab")
error = client.create_node(parent=full, node=node, node_id="one").exception(timeout=60)
assert isinstance(error, ResourceExhausted), error
operations = [client.create_node(parent=free, node=node, node_id=it) for it in ("one", "two")]
made = [it.result(timeout=60) for it in operations]
assert made[0].state == tpu_v2.Node.State.READY and made[0].create_time.tzinfo, made
assert list(client.list_nodes(parent=free)) == made
assert not list(client.list_nodes(parent=full))

for it in [client.delete_node(name=it.name) for it in made]:
    it.result(timeout=60)
try:
    client.get_node(name=made[0].name)
except NotFound:
    print("accepted")
