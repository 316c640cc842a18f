# For llama-swap v277. Run `llama-swap --config llama-swap.yaml`, then POST to http://localhost:8080/v1/systemone or
# /v1/rerank, with "model" set to one of the names or aliases below. See docs/deployment.md.
# To keep a decision model loaded while chat models are swapped on the same GPU, see docs/recipes.md.

# The first start downloads the model. This is the timeout, in seconds without progress.
healthCheckTimeout: 300

macros:
  # Use the full path if jev-gguf is in a virtual environment.
  serve: jev-gguf serve --host 127.0.0.1

models:
  # GPU layers, context and sequences are planned from the free memory at each start.
  onejev-4b: &onejev
    cmd: ${serve} OneJev1.6:4b --quant Q8_0 --port ${PORT}
    proxy: http://127.0.0.1:${PORT}
    checkEndpoint: /health # returns 503 and the progress until the model is loaded
    concurrencyLimit: 256 # the default of 10 is too low to fill a batch
    ttl: 600 # unload after ten idle minutes
    aliases: [jev-latest]

  onejev-0.8b:
    <<: *onejev
    cmd: ${serve} OneJev1.6:0.8b --quant Q8_0 --port ${PORT}
    aliases: [jev-small]

  onejev-9b: # fits in 8 GB of VRAM
    <<: *onejev
    cmd: ${serve} OneJev1.6:9b --quant Q4_K_M --port ${PORT}
    aliases: [jev-medium]

  onejev-27b: # fits in 24 GB of VRAM
    <<: *onejev
    cmd: ${serve} OneJev1.6:27b --quant Q4_K_M --port ${PORT}
    aliases: [jev-large]

  onejev-cpu:
    <<: *onejev
    cmd: ${serve} OneJev1.6:0.8b --quant Q8_0 --devices cpu --port ${PORT}
    aliases: [jev-cpu]

  # A local GGUF file. A projector in the same directory is detected; otherwise pass --mmproj.
  my-model:
    <<: *onejev
    cmd: ${serve} --model /models/my-model.Q4_K_M.gguf --port ${PORT}
    aliases: [mine]

  # Two GPUs, numbered as in nvidia-smi: decisions on GPU 0, and OCR on GPU 1.
  onejev-card0:
    <<: *onejev
    cmd: ${serve} OneJev1.6:4b --quant Q8_0 --devices 0 --port ${PORT}
    aliases: [jev-card0]

  glm-ocr:
    # -hf also downloads the mmproj file. Unlike --device, CUDA_VISIBLE_DEVICES also applies to the vision encoder.
    cmd: llama-server -hf ggml-org/GLM-OCR-GGUF --n-gpu-layers 99 --ctx-size 16384 --host 127.0.0.1 --port ${PORT}
    env: [CUDA_DEVICE_ORDER=PCI_BUS_ID, CUDA_VISIBLE_DEVICES=1]
    proxy: http://127.0.0.1:${PORT}
    checkEndpoint: /health
    ttl: 600
    aliases: [ocr]

routing:
  router:
    use: group
    settings:
      groups:
        two-cards: # these two stay loaded together; loading any other model unloads them
          swap: false
          members: [onejev-card0, glm-ocr]
