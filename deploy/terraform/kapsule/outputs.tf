locals {
  made = {
    cluster_id = scaleway_k8s_cluster.this.id
    registry   = scaleway_registry_namespace.this.endpoint
    bucket     = scaleway_object_bucket.this.name
    access_key = scaleway_iam_api_key.this["dispatcher"].access_key
    secret_key = scaleway_iam_api_key.this["dispatcher"].secret_key
    pull_key   = scaleway_iam_api_key.this["pull"].secret_key
  }
}

output "helm_values" {
  description = "The chart's values, as YAML. They have API keys in them."
  value       = yamlencode(local.helm_values)
  sensitive   = true
}

output "kubeconfig" {
  description = "An admin's kubeconfig."
  value       = scaleway_k8s_cluster.this.kubeconfig[0].config_file
  sensitive   = true
}

output "registry" {
  description = "Where to push the images."
  value       = scaleway_registry_namespace.this.endpoint
}
