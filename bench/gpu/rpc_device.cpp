// Emulated GPUs: ggml's RPC backend, served by a CPU process on loopback. See rpc_device.py.
//
// This library is both client and server. A client loads it through GGML_BACKEND_PATH; the server calls serve_devices.
#include <cstdlib>
#include <fstream>
#include <map>
#include <string>
#include <vector>

#include "ggml-backend-impl.h"
#include "ggml-cpu.h"
#include "ggml-rpc.h"

namespace {

// The CPU device with a limited memory capacity.
struct EmulatedGpu {
  ggml_backend_device device;  // must be the first member: as_emulated_gpu casts from a pointer to it
  ggml_backend_buffer_type buffer_type;
  size_t index, used_bytes = 0;
};

std::string sizes_path;
std::map<ggml_backend_buffer_t, EmulatedGpu*> gpu_by_buffer;
void (*free_cpu_buffer)(ggml_backend_buffer_t);

ggml_backend_dev_t get_cpu_device() { return ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0); }
EmulatedGpu& as_emulated_gpu(ggml_backend_dev_t device) { return *reinterpret_cast<EmulatedGpu*>(device); }

// Reads the file on every call, so that a test can reduce the capacity to simulate another process's allocations.
size_t read_capacity(const EmulatedGpu& gpu) {
  std::ifstream sizes(sizes_path);
  size_t size = 0;
  for (size_t i = 0; i <= gpu.index; i++) sizes >> size;
  return size;
}

ggml_backend_buffer_t allocate_buffer(ggml_backend_buffer_type_t type, size_t size) {
  EmulatedGpu& gpu = as_emulated_gpu(type->device);
  if (gpu.used_bytes + size > read_capacity(gpu)) return nullptr;
  ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
  if (!buffer) return nullptr;
  gpu.used_bytes += buffer->size;
  gpu_by_buffer[buffer] = &gpu;
  free_cpu_buffer = buffer->iface.free_buffer;
  buffer->iface.free_buffer = [](ggml_backend_buffer_t freed) {
    gpu_by_buffer.extract(freed).mapped()->used_bytes -= freed->size;
    free_cpu_buffer(freed);
  };
  return buffer;
}

ggml_backend_dev_t create_device(size_t index) {
  EmulatedGpu* gpu = new EmulatedGpu{*get_cpu_device(), *ggml_backend_cpu_buffer_type(), index};
  gpu->buffer_type.device = &gpu->device;
  gpu->buffer_type.iface.alloc_buffer = allocate_buffer;
  gpu->device.iface.get_buffer_type = [](ggml_backend_dev_t device) { return &as_emulated_gpu(device).buffer_type; };
  gpu->device.iface.get_memory = [](ggml_backend_dev_t device, size_t* free, size_t* total) {
    *total = read_capacity(as_emulated_gpu(device));
    *free = *total - std::min(*total, as_emulated_gpu(device).used_bytes);
  };
  gpu->device.iface.init_backend = [](ggml_backend_dev_t device, const char*) {
    ggml_backend_t backend = ggml_backend_cpu_init();
    backend->device = device;
    return backend;
  };
  return &gpu->device;
}

}  // namespace

extern "C" void serve_devices(const char* endpoint, const char* path, size_t device_count, size_t threads) {
  sizes_path = path;
  std::vector<ggml_backend_dev_t> devices;
  for (size_t i = 0; i < device_count; i++) devices.push_back(create_device(i));
  ggml_backend_rpc_start_server(endpoint, nullptr, threads, device_count, devices.data());
}

extern "C" ggml_backend_reg_t ggml_backend_init() {
  const char* endpoint = std::getenv("RPC_DEVICES_ENDPOINT");
  return endpoint ? ggml_backend_rpc_add_server(endpoint) : nullptr;
}
