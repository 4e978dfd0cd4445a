# A Ray Serve config. Run it with `fleetserve up`, or on a cluster with `serve deploy config.yaml`.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: fleet
    route_prefix: /
    import_path: serve_app.graph:build
    args:
      # A model needs a kind and a source: a hub id, a hub id with a file, or a local path.
      # The first model of a kind is that kind's default. docs/configuration.md lists every key.
      models:
        chat:
          kind: chat
          source: HuggingFaceTB/SmolLM2-360M-Instruct
          dtype: bfloat16
          # replicas: {min: 0, max: 4}
          # latency_target_ms: 500
        reranker:
          kind: reranker
          source: cross-encoder/ms-marco-MiniLM-L6-v2
        action:
          kind: action
          source: builtin:sumobot
          backend: llama_cpp
        gpt:
          kind: gpt
          source: openai-community/gpt2
        # embedder:
        #   kind: embedding
        #   source: sentence-transformers/all-MiniLM-L6-v2
    # Shares the cluster among the models. Without it, each scales on its own queue alone.
    autoscaling_policy:
      policy_function: serve_app.policy:FleetPolicy
    # Ray Serve's fast path: a sixth of the CPU per streamed chunk.
    runtime_env:
      env_vars: &fast_path
        RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
        RAY_SERVE_ENABLE_DIRECT_INGRESS: "0"
        RAY_SERVE_PROXY_USE_GRPC: "1"
        RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "268435456"
        RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: serve_app.http.front.guards
        RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH: serve_app.http.haproxy_manager.install
        RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "1"
        # HAProxy in place of Ray's Python proxy (Linux only, no HTTPS). See docs/security.md.
        RAY_SERVE_ENABLE_HA_PROXY: "1"
        RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "86400"
        RAY_SERVE_HAPROXY_METRICS_ENABLED: "0"
        RAY_SERVE_HAPROXY_BALANCE_ALGORITHM: |
          leastconn
          timeout http-request 10s
          option http-buffer-request
          option http-ignore-probes
          global
          maxconn 16384
          no strict-limits
          nosplice
          resolvers default
# The same for Ray Serve's HTTP proxy. It counts only when Serve is first started.
controller_options:
  runtime_env: {env_vars: *fast_path}
