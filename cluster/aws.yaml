# The fleet's cluster on AWS virtual machines: `ray up cluster/aws.yaml`. See docs/cluster.md.
# Set `image`, `region`, `ImageId` and `CidrIp`.
# Point `args.store` in config.yaml at a PostgreSQL server that every node can reach, such as RDS.
# Other clouds differ only in `provider` and each `node_config`.
cluster_name: fleetserve
provider:
  type: aws
  region: us-west-2
  security_group:
    GroupName: fleetserve
    # Ray adds the rules for SSH and for traffic between the nodes.
    IpPermissions:
      - IpProtocol: tcp
        FromPort: 8000
        ToPort: 8000
        IpRanges: [{CidrIp: 172.31.0.0/16, Description: The subnets of the load balancer}]
auth: {ssh_user: ubuntu}
auth_mode: token # `ray up` copies your Ray token to every node
max_workers: 8
idle_timeout_minutes: 5

docker:
  image: registry.example.com/fleetserve:cuda
  container_name: fleetserve
  run_options:
    - --ulimit nofile=65536:65536
    - --volume /mnt/weights:/weights

# A shell file that sets FLEETSERVE_API_KEYS, PGPASSWORD and, for gated models, HF_TOKEN.
file_mounts:
  ~/secrets.env: ~/.config/fleetserve/secrets.env

initialization_commands:
  # To download each model once, mount a shared file system such as EFS here.
  - sudo install -d -o 1000 -g 1000 /mnt/weights

head_node_type: head
# Keep the workers in step with `args.cluster` in config.yaml.
available_node_types:
  head:
    resources: {CPU: 0} # no replica runs on the head
    node_config:
      InstanceType: m6i.xlarge
      # Ray's default has a driver too old for CUDA 13. docs/cluster.md names one that suits.
      ImageId: &machine_image ami-REPLACE
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 256}}
  l40s:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 14, GPU: 1}
    labels: {gpu: l40s}
    node_config:
      InstanceType: g6e.4xlarge
      ImageId: *machine_image
      BlockDeviceMappings: *disk
  l4:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 14, GPU: 1}
    labels: {gpu: l4}
    node_config:
      InstanceType: g6.4xlarge
      ImageId: *machine_image
      BlockDeviceMappings: *disk

# The image has everything.
cluster_synced_files: []
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    set -a && . ~/secrets.env &&
    ray start --head --port=6379 --metrics-export-port=8080
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - >-
    set -a && . ~/secrets.env &&
    ray start --address=$RAY_HEAD_IP:6379 --metrics-export-port=8080
