apiVersion: v2
name: stoker
description: Dispatches GPU training jobs from GitLab CI, NATS and a CLI, on pools that grow from zero
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.34.0-0"
keywords: [gpu, training, gitlab, autoscaling]
