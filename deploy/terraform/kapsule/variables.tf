variable "name" {
  description = "Of the cluster, and the start of every other name."
  type        = string
  default     = "stoker"
  validation {
    condition     = can(regex("^[a-z][a-z0-9-]{1,30}$", var.name))
    error_message = "name must be 2 to 31 of a-z, 0-9 and -, and start with a letter."
  }
}

variable "zone" {
  description = "Where every pool is. fr-par-2 and pl-waw-2 have both L4s and L40Ss."
  type        = string
  default     = "fr-par-2"
  validation {
    condition     = can(regex("^[a-z]+-[a-z]+-[0-9]$", var.zone))
    error_message = "zone must be a zone such as fr-par-2, and not a region."
  }
}

variable "keys_expire_at" {
  description = "When the two API keys expire, which some organisations require. A new time makes new keys."
  type        = string
  default     = null
  validation {
    condition     = var.keys_expire_at == null || can(timeadd(var.keys_expire_at, "0s"))
    error_message = "keys_expire_at must be a time such as 2028-01-31T00:00:00Z."
  }
}

variable "kubernetes_version" {
  description = "A minor version, whose patches Kapsule then installs, or an exact one."
  type        = string
  default     = "1.36"
  validation {
    condition     = try(tonumber(regex("^1\\.([0-9]+)(?:\\.[0-9]+)?$", var.kubernetes_version)[0]) >= 34, false)
    error_message = "kubernetes_version must be 1.34 or later, such as 1.36 or 1.36.2."
  }
}

variable "private_nodes" {
  description = "Gives nodes no public IP, and a gateway to go out through. Image pulls share its bandwidth."
  type        = bool
  default     = false
}

variable "gateway_type" {
  description = "With private_nodes. VPC-GW-S is too slow for training images."
  type        = string
  default     = "VPC-GW-M"
}

variable "services" {
  description = "The pool that is always on, for the dispatcher, NATS and monitoring."
  type = object({
    node_type = optional(string, "DEV1-M")
    max_size  = optional(number, 2)
  })
  default = {}
  validation {
    condition     = var.services.max_size >= 1
    error_message = "services.max_size must be 1 or more: no other pool can be empty unless this one has a node."
  }
}

variable "ci_rl" {
  description = "The pool for RL jobs, which Stoker grows from zero."
  type = object({
    enabled   = optional(bool, true)
    node_type = optional(string, "L4-1-24G")
    max_size  = optional(number, 1)
    # With more than 1, each card is time-sliced so that this many jobs can share it.
    gpu_slices = optional(number, 1)
  })
  default = {}
  validation {
    condition     = contains(keys(local.node_types), var.ci_rl.node_type)
    error_message = "ci_rl.node_type is not a type whose size and price are known. Describe it in node_types."
  }
  validation {
    condition     = var.ci_rl.max_size >= 1
    error_message = "ci_rl.max_size must be 1 or more. To do without the pool, set enabled = false."
  }
  validation {
    condition     = contains(range(1, 31), var.ci_rl.gpu_slices)
    error_message = "ci_rl.gpu_slices must be a whole number from 1 to 30."
  }
}

variable "ci_training" {
  description = "The pool for supervised jobs, which Stoker grows from zero."
  type = object({
    enabled   = optional(bool, true)
    node_type = optional(string, "L40S-1-48G")
    max_size  = optional(number, 1)
    # With more than 1, each card is time-sliced so that this many jobs can share it.
    gpu_slices = optional(number, 1)
  })
  default = {}
  validation {
    condition     = contains(keys(local.node_types), var.ci_training.node_type)
    error_message = "ci_training.node_type is not a type whose size and price are known. Describe it in node_types."
  }
  validation {
    condition     = var.ci_training.max_size >= 1
    error_message = "ci_training.max_size must be 1 or more. To do without the pool, set enabled = false."
  }
  validation {
    condition     = contains(range(1, 31), var.ci_training.gpu_slices)
    error_message = "ci_training.gpu_slices must be a whole number from 1 to 30."
  }
}

variable "ci_compile_cpu" {
  description = "The pool for jobs with no GPU, which Stoker grows from zero."
  type = object({
    enabled   = optional(bool, true)
    node_type = optional(string, "POP2-32C-128G")
    max_size  = optional(number, 1)
  })
  default = {}
  validation {
    condition     = contains(keys(local.node_types), var.ci_compile_cpu.node_type)
    error_message = "ci_compile_cpu.node_type is not a type whose size and price are known. Describe it in node_types."
  }
  validation {
    condition     = var.ci_compile_cpu.max_size >= 1
    error_message = "ci_compile_cpu.max_size must be 1 or more. To do without the pool, set enabled = false."
  }
}

variable "gitlab" {
  description = "A pool for your own GitLab or its runners. It always has a node."
  type = object({
    enabled   = optional(bool, false)
    node_type = optional(string, "DEV1-L")
    max_size  = optional(number, 1)
  })
  default = {}
  validation {
    condition     = var.gitlab.max_size >= 1
    error_message = "gitlab.max_size must be 1 or more. To do without the pool, set enabled = false."
  }
}

variable "dev" {
  description = "A pool for development pods, which Kapsule's autoscaler grows from zero."
  type = object({
    enabled   = optional(bool, false)
    node_type = optional(string, "GP1-L")
    max_size  = optional(number, 1)
  })
  default = {}
  validation {
    condition     = var.dev.max_size >= 1
    error_message = "dev.max_size must be 1 or more. To do without the pool, set enabled = false."
  }
}

variable "node_types" {
  description = "More instance types for Stoker's pools, or new prices for those in pools.tf."
  type = map(object({
    gpus       = optional(number, 0)
    gpu_memory = optional(string)
    cpus       = number
    memory     = string
    hourly     = number
    billed_by  = optional(string, "1m")
  }))
  default = {}
}
