# The fleet on Kubernetes, with KubeRay 1.6 or later. See docs/cluster.md for the secret that it
# needs. Set `image` and each `nodeSelector` for your cluster. Its store is in postgresql.yaml.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: fleetserve-weights
spec:
  accessModes: [ReadWriteMany] # needs a storage class such as NFS, EFS or Filestore
  resources:
    requests: {storage: 200Gi}
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: fleetserve
spec:
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token, secretName: fleetserve}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"} # no replica runs on the head
      template:
        spec:
          securityContext: &security {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
          containers:
            - name: ray-head
              image: &image registry.example.com/fleetserve:cuda
              env: &env
                - name: FLEETSERVE_API_KEYS
                  valueFrom:
                    secretKeyRef: {name: fleetserve, key: api_keys}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: fleetserve, key: hf_token, optional: true}
                - name: PGPASSWORD
                  valueFrom:
                    secretKeyRef: {name: fleetserve, key: store_password, optional: true}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
                - {name: metrics, containerPort: 8080}
              resources:
                limits: {cpu: "4", memory: 12Gi}
              volumeMounts: &mounts
                - {name: weights, mountPath: /weights}
          volumes: &volumes
            - name: weights
              persistentVolumeClaim: {claimName: fleetserve-weights}
    # Keep these in step with `args.cluster` below.
    workerGroupSpecs:
      - groupName: l40s
        labels: {gpu: l40s}
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            nodeSelector: {nvidia.com/gpu.product: NVIDIA-L40S}
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            securityContext: *security
            containers:
              - name: ray-worker
                image: *image
                env: *env
                resources:
                  limits: {cpu: "14", memory: 112Gi, nvidia.com/gpu: "1"}
                # /-/healthz fails while the node drains, and /ready while no model can serve.
                # The head has no such probe: KubeRay deploys the fleet only once the head is ready.
                readinessProbe: &ready
                  exec:
                    command:
                      - sh
                      - -c
                      - >-
                        wget -q -t 1 -T 2 -O /dev/null http://localhost:8000/-/healthz &&
                        wget -q -t 1 -T 2 -O /dev/null http://localhost:8000/ready
                  periodSeconds: 5
                  timeoutSeconds: 5
                  failureThreshold: 2
                volumeMounts: *mounts
            volumes: *volumes
      - groupName: l4
        labels: {gpu: l4}
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            nodeSelector: {nvidia.com/gpu.product: NVIDIA-L4}
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            securityContext: *security
            containers:
              - name: ray-worker
                image: *image
                env: *env
                resources:
                  limits: {cpu: "14", memory: 56Gi, nvidia.com/gpu: "1"}
                readinessProbe: *ready
                volumeMounts: *mounts
            volumes: *volumes
  # The same as cluster/config.yaml.
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: fleet
        route_prefix: /
        import_path: serve_app.graph:build
        args:
          api_keys_env: FLEETSERVE_API_KEYS
          store: postgresql://fleetserve@fleetserve-store/fleetserve
          cluster:
            vllm: true
            nodes:
              - {count: 4, cpus: 14, memory: 112GiB, gpus: 1, gpu_memory: 46068MiB, labels: {gpu: l40s}}
              - {count: 4, cpus: 14, memory: 56GiB, gpus: 1, gpu_memory: 23034MiB, labels: {gpu: l4}}
          models:
            chat:
              kind: chat
              source: Qwen/Qwen3-14B
              backend: vllm
              dtype: bfloat16
              max_context: 32768
              latency_target_ms: 1000
            reranker:
              kind: reranker
              source: Qwen/Qwen3-Reranker-0.6B
              latency_target_ms: 300
            action:
              kind: action
              source: Qwen/Qwen2.5-0.5B-Instruct # put your fine-tune here
              priority: 1
              latency_target_ms: 100
            gpt:
              kind: gpt
              source: openai-community/gpt2-large
              dtype: bfloat16
              priority: -1
              replicas: {min: 0}
        autoscaling_policy:
          policy_function: serve_app.policy:FleetPolicy
          policy_kwargs: {downscale_delay_s: 300, downscale_to_zero_delay_s: 900}
    controller_options: # they count only when Serve is first started
      runtime_env:
        env_vars:
          RAY_SERVE_ENABLE_HA_PROXY: "1"
          RAY_SERVE_USE_GRPC_BY_DEFAULT: "1"
          RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH: serve_app.http.haproxy_manager.install
