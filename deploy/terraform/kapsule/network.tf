resource "scaleway_vpc_private_network" "this" {
  name = var.name
}

resource "scaleway_vpc_public_gateway" "this" {
  count = var.private_nodes ? 1 : 0
  name  = var.name
  type  = var.gateway_type
}

resource "scaleway_vpc_gateway_network" "this" {
  count              = var.private_nodes ? 1 : 0
  gateway_id         = scaleway_vpc_public_gateway.this[0].id
  private_network_id = scaleway_vpc_private_network.this.id
  enable_masquerade  = true
  ipam_config {
    push_default_route = true
  }
}
