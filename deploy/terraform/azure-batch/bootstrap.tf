resource "azurerm_storage_account" "bootstrap" {
  name                            = var.name
  resource_group_name             = azurerm_resource_group.stoker.name
  location                        = var.location
  account_tier                    = "Standard"
  account_replication_type        = "LRS"
  allow_nested_items_to_be_public = false
}

resource "azurerm_storage_container" "bootstrap" {
  name                  = "bootstrap"
  storage_account_id    = azurerm_storage_account.bootstrap.id
  container_access_type = "private"
}

resource "azurerm_storage_blob" "bootstrap" {
  for_each               = { "bootstrap.sh" = "${path.module}/bootstrap.sh", "stoker-worker" = var.worker_path }
  name                   = each.key
  storage_account_name   = azurerm_storage_account.bootstrap.name
  storage_container_name = azurerm_storage_container.bootstrap.name
  type                   = "Block"
  source                 = each.value
  content_md5            = filemd5(each.value)
}

# A start that does not move keeps the pool from changing at each apply.
data "azurerm_storage_account_blob_container_sas" "bootstrap" {
  connection_string = azurerm_storage_account.bootstrap.primary_connection_string
  container_name    = azurerm_storage_container.bootstrap.name
  https_only        = true
  start             = "2026-01-01T00:00:00Z"
  expiry            = var.bootstrap_url_expires

  permissions {
    read   = true
    add    = false
    create = false
    write  = false
    delete = false
    list   = false
  }
}
