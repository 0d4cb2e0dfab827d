terraform {
  required_version = ">= 1.9"
  required_providers {
    azurerm = { source = "hashicorp/azurerm", version = "~> 4.9" }
  }
}

# The login is the az CLI's, and the subscription is ARM_SUBSCRIPTION_ID.
provider "azurerm" {
  features {}
}
