#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace asyncspec {

std::vector<const Kernels*> runnable_kernels() {
  std::vector<const Kernels*> runnable;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) runnable.push_back(&kAvx512Vnni);
    runnable.push_back(&kAvx512);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    unsigned features, unused;  // not every compiler's builtin knows AVX-VNNI
    if (__get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features & 1 << 4)
      runnable.push_back(&kAvxVnni);
    runnable.push_back(&kAvx2);
  }
#elif defined(__aarch64__)
#if defined(__ARM_FEATURE_DOTPROD)  // as on every Apple CPU
  runnable.push_back(&kNeonDot);
#elif defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) runnable.push_back(&kNeonDot);
#endif
  runnable.push_back(&kNeon);
#endif
  runnable.push_back(&kPortable);
  return runnable;
}

}  // namespace asyncspec
