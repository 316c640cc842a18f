# docker compose up         on the CPU
# docker compose up cuda    on NVIDIA GPUs
# Settings come from the shell, or from a .env file in this directory. To serve your own files:
#   JEV_FILES=./files JEV_MODEL=model.gguf JEV_CALIBRATION=learned.json docker compose up
x-server: &server
  # Set JEV_API_KEY before you expose the server to a network with JEV_HOST.
  ports: ["${JEV_HOST:-127.0.0.1}:${JEV_PORT:-8080}:8080"]
  environment: [
    JEV_MODEL, JEV_API_KEY, JEV_ALLOW_ORIGIN, JEV_MAX_QUEUE, JEV_DEVICES, JEV_QUESTIONS, JEV_QUANT, JEV_REVISION,
    JEV_MODELSCOPE, JEV_MMPROJ, JEV_NAME, JEV_FORMAT, JEV_READOUT, JEV_QUESTION_FIRST, JEV_CALIBRATION, JEV_DEBIAS,
    JEV_DEBIAS_MARGIN, JEV_THREADS, JEV_KERNELS, JEV_CONTEXT, JEV_GPU_LAYERS, JEV_SEQUENCES, JEV_BATCH_SIZE, JEV_VRAM,
    JEV_PROJECTOR_DEVICE, JEV_KV_CACHE, JEV_CPU_EXPERTS, JEV_HEAD, JEV_POLICY, JEV_MAX_IMAGE_TOKENS, JEV_CACHE,
    JEV_MEDIA_ROOT, JEV_MEDIA_HOST, HF_TOKEN, HF_ENDPOINT, HF_HUB_OFFLINE, MODELSCOPE_API_TOKEN, MODELSCOPE_ENDPOINT,
    MODELSCOPE_DOMAIN, MODELSCOPE_PREFER_AI_SITE
  ]
  volumes:
    - cache:/cache
    - ${JEV_FILES:-no-files}:/files:ro
  working_dir: /files  # so that paths in settings are relative to JEV_FILES
  restart: unless-stopped
  stop_grace_period: 10s  # the server waits up to 6 s for open requests
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  cpu:
    <<: *server
    build: {context: ., target: cpu}

  cuda:
    <<: *server
    profiles: [cuda]
    build: {context: ., target: cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  cache:
  no-files:
