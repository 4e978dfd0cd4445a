# A fleet for the GPU cluster of rayservice.yaml or aws.yaml. See docs/cluster.md.
#   fleetserve plan cluster/config.yaml
#   serve deploy cluster/config.yaml --address http://127.0.0.1:8265
http_options: {host: 0.0.0.0, port: 8000}
applications:
  - name: fleet
    route_prefix: /
    import_path: serve_app.graph:build
    args:
      # Every node needs this variable, with at least one key. docs/cluster.md makes one.
      api_keys_env: FLEETSERVE_API_KEYS
      # The server of postgresql.yaml, or your own. Every node needs its password in PGPASSWORD.
      store: postgresql://fleetserve@fleetserve-store/fleetserve
      # The workers at their most. They need not be running when the plan is made.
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
