locals {
  # The key that nodes pull with lies in the jobs' namespace, so it can do nothing else.
  permissions = {
    pull = ["ContainerRegistryReadOnly"]
    dispatcher = [
      "ContainerRegistryFullAccess",
      "KubernetesFullAccess",
      "ObjectStorageBucketsRead",
      "ObjectStorageObjectsDelete",
      "ObjectStorageObjectsRead",
      "ObjectStorageObjectsWrite",
    ]
  }
}

resource "scaleway_iam_application" "this" {
  for_each = local.permissions
  name     = "${local.unique_name}-${each.key}"
}

resource "scaleway_iam_policy" "this" {
  for_each       = local.permissions
  name           = "${local.unique_name}-${each.key}"
  application_id = scaleway_iam_application.this[each.key].id
  rule {
    project_ids          = [scaleway_k8s_cluster.this.project_id]
    permission_set_names = each.value
  }
}

resource "scaleway_iam_api_key" "this" {
  for_each           = local.permissions
  application_id     = scaleway_iam_application.this[each.key].id
  default_project_id = scaleway_k8s_cluster.this.project_id
  expires_at         = var.keys_expire_at
}
