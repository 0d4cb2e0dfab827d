locals {
  batch_pool = "stoker"
  pool = {
    executor = "azure_batch"
    azure_batch = {
      url           = "https://${local.endpoint}"
      pool          = local.batch_pool
      key           = { env = "AZURE_BATCH_KEY" }
      max_dedicated = var.max_dedicated
    }
    node  = { for name, value in var.node : name => value if !contains(["size", "hourly"], name) }
    max   = var.max
    price = var.node.hourly == null ? null : { hourly = var.node.hourly }
  }
}

output "stoker_config" {
  description = "The pool, for stoker.yaml."
  value       = yamlencode({ pools = { azure = local.pool } })
}

output "bootstrap_url_expires" {
  description = "No node can start after this. Before then, apply again with a later time."
  value       = var.bootstrap_url_expires
}

check "bootstrap_url" {
  assert {
    condition     = timecmp(var.bootstrap_url_expires, timeadd(plantimestamp(), "720h")) > 0
    error_message = "No node can start after ${var.bootstrap_url_expires}; set a later bootstrap_url_expires."
  }
}
