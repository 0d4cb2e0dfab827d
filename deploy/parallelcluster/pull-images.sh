#!/bin/bash
# On a compute node: pull-images.sh USER REGISTRY#IMAGE:TAG...
#
# Turns Enroot on, and puts the images' layers in that user's cache before Slurm gives the node a job.
set -euo pipefail

install -m 644 /opt/parallelcluster/examples/enroot/enroot.conf /etc/enroot/enroot.conf
install -d -m 1777 /var/enroot /run/enroot /run/pyxis

for image in "${@:2}"; do
  folder=$(sudo -u "$1" mktemp -d)
  # A job can still pull it, so a registry that is down must not cost the node.
  sudo -u "$1" -H enroot import --output "$folder/image" "docker://$image" || echo "cannot pull $image" >&2
  rm -rf "$folder"
done
