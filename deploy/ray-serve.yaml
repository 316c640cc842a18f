# serve run --non-blocking --address auto deploy/ray-serve.yaml
# Start Ray first, with usage statistics disabled: see docs/cluster.md.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1  # to use 0.0.0.0, first export JEV_API_KEY for `ray start` on the head node
  port: 8080
logging_config:
  enable_access_log: false  # an access log line may contain request content

applications:
  - name: jev-gguf
    import_path: jev_gguf.cluster.application:build
    args:  # Decider's arguments: see docs/python-api.md
      model: OneJev1.6:4b
      # questions: /etc/jev-gguf/questions.yaml  # like `serve --questions`
      max_queue: 1024  # maximum open requests in the whole cluster; further requests get 429
    deployments:
      - name: Replica
        ray_actor_options:
          num_gpus: 1  # 0 for CPU replicas
          num_cpus: 4  # threads per replica
        max_ongoing_requests: 32  # above this, requests go to another replica
        autoscaling_config:
          min_replicas: 0
          initial_replicas: 1  # so that a model load failure is reported immediately
          max_replicas: 8
          target_ongoing_requests: 16
          upscale_delay_s: 10
          downscale_delay_s: 300
        # Three failed checks remove an unresponsive replica, before the TypeSafe SDK's last retry.
        health_check_period_s: 1
        health_check_timeout_s: 4
