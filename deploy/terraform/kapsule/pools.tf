# Which pools there are. Neither this nor values.tf names a resource, so both are tested without a cloud.

locals {
  region = replace(var.zone, "/-[0-9]$/", "")

  # In euros, as of July 2026.
  node_types = merge({
    L4-1-24G      = { gpus = 1, gpu_memory = "24GB", cpus = 8, memory = "48Gi", hourly = 0.7875, billed_by = "1m" }
    L40S-1-48G    = { gpus = 1, gpu_memory = "48GB", cpus = 8, memory = "96Gi", hourly = 1.47, billed_by = "1m" }
    H100-1-80G    = { gpus = 1, gpu_memory = "80GB", cpus = 24, memory = "240Gi", hourly = 2.8665, billed_by = "1m" }
    POP2-32C-128G = { gpus = 0, gpu_memory = null, cpus = 32, memory = "128Gi", hourly = 1.18, billed_by = "1h" }
  }, var.node_types)

  stoker_switches = { ci-rl = var.ci_rl, ci-training = var.ci_training, ci-compile-cpu = var.ci_compile_cpu }

  # A stray pod would keep a node, and its bill. NVIDIA's operator tolerates its own taint, and no other.
  stoker_pools = {
    for name, pool in local.stoker_switches : name => merge(pool, local.node_types[pool.node_type], {
      taint = local.node_types[pool.node_type].gpus > 0 ? "nvidia.com/gpu" : "stoker/jobs"
      # Kapsule makes it a label, by which NVIDIA's device plugin picks its part of the chart's config.
      tags = [for count in [try(pool.gpu_slices, 1)] : "noprefix=nvidia.com/device-plugin.config=slices-${count}" if count > 1]
    }) if pool.enabled
  }

  pools_from_zero = merge(
    local.stoker_pools,
    { for name, pool in { dev = var.dev } : name => merge(pool, { taint = "dev", tags = [] }) if pool.enabled },
  )

  always_on_pools = merge(
    { services = var.services },
    { for name, pool in { gitlab = var.gitlab } : name => pool if pool.enabled },
  )
}
