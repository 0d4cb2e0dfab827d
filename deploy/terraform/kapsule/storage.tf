locals {
  # Buckets and registries share their names with every other customer's.
  unique_name = "${var.name}-${substr(scaleway_k8s_cluster.this.project_id, 0, 8)}"
}

resource "scaleway_object_bucket" "this" {
  name = local.unique_name

  # What a dispatcher that is killed leaves behind.
  lifecycle_rule {
    enabled                                = true
    abort_incomplete_multipart_upload_days = 2
  }
}

resource "scaleway_registry_namespace" "this" {
  name      = local.unique_name
  is_public = false
}
