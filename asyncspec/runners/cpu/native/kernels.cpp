#include "kernels.h"

namespace asyncspec {

std::vector<const Kernels*> runnable_kernels() {
  std::vector<const Kernels*> runnable;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) runnable.push_back(&kAvx512Vnni);
    runnable.push_back(&kAvx512);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) runnable.push_back(&kAvx2);
#elif defined(__aarch64__)
  runnable.push_back(&kNeon);
#endif
  runnable.push_back(&kPortable);
  return runnable;
}

}  // namespace asyncspec
