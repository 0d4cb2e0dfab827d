ignored:
  - DL3008 # Debian and Ubuntu drop a package's old versions, so a pinned one stops building.
