// Gives MLX's own CustomKernel primitive a CPU evaluation, which calls the simulator in Python.
// The graph, and so what mx.compile and mx.export_function see, is the one that a Mac builds.
#include <sys/mman.h>
#include <unistd.h>

#include <sstream>

#include "mlx/allocator.h"
#include "mlx/fast_primitives.h"
#include "mlx/utils.h"

using namespace mlx::core;

namespace {

// Takes a kernel's source and a launch in JSON, and may write an error's message.
using Simulate = void(const char* source, const char* launch, char* error, size_t capacity);
Simulate* simulate;

template <typename Items>
void write_list(std::ostream& out, const Items& items) {
  const char* separator = "";
  out << '[';
  for (const auto& item : items) out << std::exchange(separator, ",") << item;
  out << ']';
}

std::vector<std::string> describe(const std::vector<array>& arrays) {
  std::vector<std::string> described;
  for (const array& a : arrays) {
    std::ostringstream out;
    out << R"({"dtype":")" << a.dtype() << R"(","item_size":)" << a.itemsize()
        << R"(,"address":)" << (a.size() ? reinterpret_cast<uintptr_t>(a.data<char>()) : 0)
        << R"(,"offset":)" << a.offset() << R"(,"dense":)" << a.flags().row_contiguous;
    write_list(out << R"(,"shape":)", a.shape());
    write_list(out << R"(,"strides":)", a.strides());
    described.push_back(out.str() + "}");
  }
  return described;
}

std::vector<int> axes(std::tuple<int, int, int> sizes) {
  return {std::get<0>(sizes), std::get<1>(sizes), std::get<2>(sizes)};
}

// It runs on the thread that called eval, so a fault is raised there, as Metal's compile errors are.
void evaluate(fast::CustomKernel* kernel, const std::vector<array>& inputs, std::vector<array>& outputs) {
  synchronize(kernel->stream());
  for (array& output : outputs) output.set_data(allocator::malloc(output.nbytes()));
  const auto state = kernel->state();
  const std::optional<float> fill = std::get<7>(state);
  // NaN is how a caller asks for unwritten elements to show, so it counts as no value.
  const bool filled = fill && !std::isnan(*fill);
  std::ostringstream out;
  out << R"({"copies_views":)" << std::get<6>(state) << R"(,"fill":)";
  filled ? out << '"' << std::hexfloat << *fill << '"' : out << "null";
  write_list(out << R"(,"grid":)", axes(std::get<3>(state)));
  write_list(out << R"(,"threadgroup":)", axes(std::get<4>(state)));
  write_list(out << R"(,"inputs":)", describe(inputs));
  write_list(out << R"(,"outputs":)", describe(outputs));
  char error[1 << 14] = "";
  simulate(std::get<1>(state).c_str(), (out.str() + "}").c_str(), error, sizeof error);
  if (error[0]) throw std::runtime_error(error);
}

}  // namespace

// Moves the kernel that makes `output` to the CPU's stream, and has `callback` evaluate every kernel.
extern "C" int adopt(array* output, Simulate* callback) {
  Primitive& kernel = output->primitive();
  const_cast<Stream&>(kernel.stream()) = default_stream(Device::cpu);
  if (std::exchange(simulate, callback)) return 0;
  // eval_cpu is a primitive's first virtual function.
  void** slot = *reinterpret_cast<void***>(&kernel);
  const uintptr_t page = reinterpret_cast<uintptr_t>(slot) & -getpagesize();
  if (mprotect(reinterpret_cast<void*>(page), getpagesize(), PROT_READ | PROT_WRITE)) return errno;
  *slot = reinterpret_cast<void*>(evaluate);
  return 0;
}
