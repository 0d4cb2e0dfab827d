resource "scaleway_k8s_cluster" "this" {
  name               = var.name
  version            = var.kubernetes_version
  cni                = "cilium"
  private_network_id = scaleway_vpc_private_network.this.id
  # Volumes outlive the cluster.
  delete_additional_resources = false

  # Kapsule takes a minor version only with this, and an exact one only without.
  auto_upgrade {
    enable                        = length(split(".", var.kubernetes_version)) == 2
    maintenance_window_day        = "sunday"
    maintenance_window_start_hour = 3
  }

  # These are the documented defaults, but without this block the provider sends 0 for both.
  autoscaler_config {
    max_graceful_termination_sec    = 600
    expendable_pods_priority_cutoff = -10
  }
}

resource "scaleway_k8s_pool" "always_on" {
  for_each           = local.always_on_pools
  cluster_id         = scaleway_k8s_cluster.this.id
  name               = each.key
  node_type          = each.value.node_type
  size               = 1
  min_size           = 1
  max_size           = each.value.max_size
  autoscaling        = each.value.max_size > 1
  autohealing        = true
  public_ip_disabled = var.private_nodes

  depends_on = [scaleway_vpc_gateway_network.this]
}

resource "scaleway_k8s_pool" "from_zero" {
  for_each           = local.pools_from_zero
  cluster_id         = scaleway_k8s_cluster.this.id
  name               = each.key
  node_type          = each.value.node_type
  size               = 0
  min_size           = 0
  max_size           = each.value.max_size
  public_ip_disabled = var.private_nodes
  tags               = each.value.tags
  # Stoker sizes its own pools, and replaces their broken nodes.
  autoscaling = !contains(keys(local.stoker_pools), each.key)
  autohealing = !contains(keys(local.stoker_pools), each.key)
  # Room for both training images, and what jobs install.
  root_volume_size_in_gb = 100
  # So that a job's image does not queue behind the GPU driver's, nor the driver's behind it.
  kubelet_args = { serializeImagePulls = "false" }

  taints {
    key    = each.value.taint
    value  = "true"
    effect = "NoSchedule"
  }

  # An apply would otherwise set the size back to zero, under running jobs.
  lifecycle {
    ignore_changes = [size]
  }

  # A pool may be empty only while another has a node.
  depends_on = [scaleway_k8s_pool.always_on]
}
