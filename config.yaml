# Serve it with `fleetserve up`, or on a Ray cluster with `serve deploy config.yaml`.
applications:
  - args:
      models:
        chat: {kind: chat, source: HuggingFaceTB/SmolLM2-360M-Instruct, dtype: bfloat16}
        reranker: {kind: reranker, source: cross-encoder/ms-marco-MiniLM-L6-v2}
        action: {kind: action, source: "builtin:sumobot", backend: llama_cpp}
        gpt: {kind: gpt, source: openai-community/gpt2}
    name: fleet
    import_path: serve_app.graph:build
    autoscaling_policy: {policy_function: serve_app.policy:FleetPolicy}
http_options: {host: 127.0.0.1, port: 8000}
controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_ENABLE_HA_PROXY: "1" # "0" for HTTPS, or on a system other than Linux
      RAY_SERVE_USE_GRPC_BY_DEFAULT: "1"
      RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH: serve_app.http.haproxy_manager.install
