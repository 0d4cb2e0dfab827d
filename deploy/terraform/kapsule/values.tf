# The chart's values. `local.made` is in outputs.tf.

locals {
  secrets    = "/etc/stoker/secrets"
  secret_key = { file = "${local.secrets}/scw-secret-key" }

  pool_configs = {
    for name, pool in local.stoker_pools : name => {
      node        = { gpus = pool.gpus, gpu_memory = pool.gpu_memory, cpus = pool.cpus, memory = pool.memory }
      price       = { hourly = pool.hourly, increment = pool.billed_by, minimum = pool.billed_by }
      max         = pool.max_size
      gpu_sharing = length(pool.tags) > 0 ? { slices = pool.gpu_slices } : null
      pulls       = "parallel"
      tolerations = [for key in [pool.taint] : { key = key, operator = "Exists" } if pool.gpus == 0]
      provider = merge({
        type       = "scaleway"
        region     = local.region
        cluster_id = local.made.cluster_id
        secret_key = local.secret_key
      }, var.keys_expire_at == null ? {} : { key_expires_at = var.keys_expire_at })
    }
  }

  helm_values = {
    images = {
      registry = local.made.registry
      login    = { user = "nologin", password = local.made.pull_key }
    }
    nodeSelector = { "k8s.scaleway.com/pool-name" = "services" }
    gpuOperator  = { namespace = anytrue([for pool in local.stoker_pools : length(pool.tags) > 0]) ? "kube-system" : "" }
    secrets      = { scw-access-key = local.made.access_key, scw-secret-key = local.made.secret_key }
    config = {
      # A null takes the chart's own pool of that name away.
      pools = { for name in keys(local.stoker_switches) : name => try(local.pool_configs[name], null) }
      # The dispatcher pushes Python environments, which the key that nodes pull with cannot.
      registries = { (split("/", local.made.registry)[0]) = { user = "nologin", password = local.secret_key } }
      storage = {
        packages_repository = "${local.made.registry}/packages"
        s3 = {
          bucket     = local.made.bucket
          endpoint   = "https://s3.${local.region}.scw.cloud"
          region     = local.region
          access_key = { file = "${local.secrets}/scw-access-key" }
          secret_key = local.secret_key
        }
      }
    }
  }
}

check "keys" {
  assert {
    condition     = var.keys_expire_at == null ? true : timecmp(var.keys_expire_at, timeadd(plantimestamp(), "720h")) > 0
    error_message = "The API keys expire within 30 days, and then no node can be released; set a later keys_expire_at."
  }
}
