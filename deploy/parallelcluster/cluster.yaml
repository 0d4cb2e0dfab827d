# An AWS ParallelCluster for Stoker, with an L4 queue and an L40S queue that scale from zero.
# Replace the region, the subnets, the key, the bucket and the images.
Region: eu-central-1
Image:
  Os: ubuntu2404
HeadNode:
  InstanceType: t3.medium
  Networking:
    SubnetId: subnet-00000000000000000
  Ssh:
    KeyName: your-key
    AllowedIps: 10.0.0.0/8
  Iam:
    S3Access:
      - BucketName: your-bucket
  CustomActions:
    OnNodeConfigured:
      Script: s3://your-bucket/stoker/enable-pyxis.sh
      Args: [ubuntu, /shared/stoker]
SharedStorage:
  - Name: shared
    StorageType: Efs
    MountDir: /shared
    EfsSettings: {Encrypted: true, ThroughputMode: bursting}
Scheduling:
  Scheduler: slurm
  SlurmSettings:
    # In minutes. Slurm, not Stoker, decides when a node goes.
    ScaledownIdletime: 5
    EnableMemoryBasedScheduling: true
  SlurmQueues:
    - Name: l4
      ComputeResources:
        - Name: g6-2xlarge
          InstanceType: g6.2xlarge
          MinCount: 0
          MaxCount: 4
      ComputeSettings:
        LocalStorage:
          RootVolume: {Size: 100}
      Networking:
        SubnetIds: [subnet-00000000000000000]
      Iam:
        S3Access:
          - BucketName: your-bucket
      CustomActions:
        OnNodeStart:
          Script: s3://your-bucket/stoker/install-worker.sh
          Args: [s3://your-bucket/stoker/stoker-worker]
        OnNodeConfigured:
          Script: s3://your-bucket/stoker/pull-images.sh
          Args: [ubuntu, "registry.example.com#train-cuda:12"]
    - Name: l40s
      ComputeResources:
        - Name: g6e-2xlarge
          InstanceType: g6e.2xlarge
          MinCount: 0
          MaxCount: 4
      ComputeSettings:
        LocalStorage:
          RootVolume: {Size: 100}
      Networking:
        SubnetIds: [subnet-00000000000000000]
      Iam:
        S3Access:
          - BucketName: your-bucket
      CustomActions:
        OnNodeStart:
          Script: s3://your-bucket/stoker/install-worker.sh
          Args: [s3://your-bucket/stoker/stoker-worker]
        OnNodeConfigured:
          Script: s3://your-bucket/stoker/pull-images.sh
          Args: [ubuntu, "registry.example.com#train-cudnn:12"]
