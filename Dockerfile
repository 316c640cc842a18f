# docker build -t jev-gguf .                      for the CPU
# docker build -t jev-gguf:cuda --target cuda .   for NVIDIA GPUs; see docs/install.md
ARG BASE=python:3.14-slim-trixie

FROM ${BASE} AS python
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libgomp1 tini \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/jev-gguf/bin:$PATH

FROM python AS tools
RUN apt-get update && apt-get install -y --no-install-recommends g++ git && python3 -m venv /opt/jev-gguf
ENV PIP_NO_CACHE_DIR=1
WORKDIR /src
# Copy only what jev_gguf.install imports, so that other changes do not invalidate the llama.cpp build layer.
COPY jev_gguf/__init__.py jev_gguf/errors.py jev_gguf/version.py jev_gguf/
COPY jev_gguf/llama/__init__.py jev_gguf/llama/builds.py jev_gguf/llama/
COPY jev_gguf/schema/__init__.py jev_gguf/schema/results.py jev_gguf/schema/
COPY jev_gguf/install jev_gguf/install

# GGML_NATIVE=off: the image must run on CPUs other than the build host's. Our kernels select their ISA at load time.
FROM tools AS cuda-build
ARG CUDA_ARCHITECTURES="75-real;80-real;86-real;89-real;90;120-real"
# NO_VMM: llama.cpp then loads without an NVIDIA driver, and reports that it found no GPU.
RUN CMAKE_ARGS="-DGGML_NATIVE=off -DGGML_CUDA=on -DGGML_CUDA_NO_VMM=on -DCMAKE_CUDA_ARCHITECTURES=${CUDA_ARCHITECTURES}" \
    python -m jev_gguf.install
COPY . .
RUN pip install .

FROM tools AS cpu-build
RUN CMAKE_ARGS=-DGGML_NATIVE=off python -m jev_gguf.install
COPY . .
RUN pip install .

FROM python AS server
RUN useradd --uid 1000 --create-home jev && install -d -o jev -g jev /cache
# /cache holds both the model cache and the Hugging Face cache.
ENV XDG_CACHE_HOME=/cache JEV_HOST=0.0.0.0 JEV_PORT=8080
USER 1000:1000
WORKDIR /home/jev
VOLUME /cache
EXPOSE 8080
# The first start downloads a model.
HEALTHCHECK --start-period=30m --interval=15s --timeout=10s CMD ["python", "-c", \
    "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', os.environ['JEV_PORT']); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
# PID 1 ignores SIGTERM until it installs a handler, and must reap orphan processes, so tini runs as PID 1.
ENTRYPOINT ["tini", "--", "jev-gguf"]
CMD ["serve"]

FROM server AS cuda
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=cuda-build /opt/jev-gguf /opt/jev-gguf

FROM server AS cpu
COPY --from=cpu-build /opt/jev-gguf /opt/jev-gguf
