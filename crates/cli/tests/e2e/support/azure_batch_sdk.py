"""Azure's own SDK must sign the dispatcher's requests as it did, and accept the fake's replies."""

import json
import sys

from azure.batch import BatchClient, models
from azure.batch._patch import BatchSharedKeyAuthPolicy
from azure.core.credentials import AzureNamedKeyCredential
from azure.core.exceptions import ResourceNotFoundError
from azure.core.pipeline import PipelineContext, PipelineRequest
from azure.core.rest import HttpRequest

url, key = sys.argv[1:]
credential = AzureNamedKeyCredential("ml", key)

requests = json.load(sys.stdin)
assert {it["method"] for it in requests} == {"GET", "HEAD", "POST", "DELETE"}
assert any("skiptoken" in it["url"] for it in requests)
assert any("ocp-range" in it["headers"] for it in requests)
for sent in requests:
    theirs = HttpRequest(sent["method"], sent["url"], headers=sent["headers"])
    BatchSharedKeyAuthPolicy(credential).on_request(PipelineRequest(theirs, PipelineContext(None)))
    assert theirs.headers["Authorization"] == sent["headers"]["authorization"], sent

client = BatchClient(url, credential)
sizes = models.BatchPoolResizeOptions(target_dedicated_nodes=1, target_low_priority_nodes=1)
client.begin_resize_pool("gpus", sizes, polling_interval=0.1).result()
pool = client.get_pool("gpus")
assert (pool.allocation_state, pool.task_slots_per_node) == (models.AllocationState.STEADY, 1), pool
assert pool.virtual_machine_configuration.container_configuration.container_image_names

nodes = list(client.list_nodes("gpus"))
assert [node.is_dedicated for node in nodes] == [True, False], nodes
assert all(
    isinstance(it.state, models.BatchNodeState) and it.allocation_time.tzinfo for it in nodes
)
while (node := client.get_node("gpus", nodes[0].id)).state != "starttaskfailed":
    pass
assert node.start_task_info.failure_info.details[0].name == "BlobSource", node
log = client.download_node_file("gpus", node.id, "startup/stderr.txt")
assert b"0 of 1 GPU" in b"".join(log)

pool_info = models.BatchPoolInfo(pool_id="gpus")
client.create_job(models.BatchJobCreateOptions(id="theirs", pool_info=pool_info))
client.create_task("theirs", models.BatchTaskCreateOptions(id="one", command_line="true"))
client.terminate_task("theirs", "one")
[task] = client.list_tasks("theirs")
assert task.state == models.BatchTaskState.COMPLETED, task
assert task.execution_info.failure_info.code == "TaskEnded", task
client.delete_task("theirs", "one")

doomed = models.BatchNodeRemoveOptions(node_ids=[it.id for it in nodes])
client.begin_remove_nodes("gpus", doomed, polling_interval=0.1).result()
try:
    client.get_node("gpus", node.id)
except ResourceNotFoundError as error:
    assert error.model.code == "NodeNotFound", error
    print("accepted")
