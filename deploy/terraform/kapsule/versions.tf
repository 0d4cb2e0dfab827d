terraform {
  required_version = ">= 1.9"
  required_providers {
    scaleway = { source = "scaleway/scaleway", version = "~> 2.80" }
  }
}

# The keys and the project are from SCW_* variables, or the scw CLI's config.
provider "scaleway" {
  region = local.region
  zone   = var.zone
}
