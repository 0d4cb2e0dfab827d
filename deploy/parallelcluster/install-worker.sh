#!/bin/bash
# On a compute node: install-worker.sh S3_URL
set -euo pipefail

aws s3 cp --only-show-errors "$1" /usr/local/bin/stoker-worker
chmod 755 /usr/local/bin/stoker-worker
/usr/local/bin/stoker-worker --version
