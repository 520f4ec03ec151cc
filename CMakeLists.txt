cmake_minimum_required(VERSION 3.18)
project(asyncspec LANGUAGES NONE)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

# Without the kernels the package still installs, and serves on the torch runner.
macro(skip_kernels reason)
  message(WARNING "${reason}, so asyncspec is installed without its CPU kernels and will use the slower torch runner.")
  unset(CMAKE_CXX_COMPILER CACHE)  # so that the next install looks again
  unset(COMPILER_SUFFICES CACHE)
  return()
endmacro()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  skip_kernels("No working C++ compiler was found")
endif()
enable_language(CXX)

include(CheckCXXSourceCompiles)
check_cxx_source_compiles([[
  #include <sys/mman.h>
  #include <bit>
  using Ints = int __attribute__((vector_size(16)));
  int main() { return []<class T>(T zero) { return Ints{std::bit_cast<int>(zero)}[0]; }(0.f); }
]] COMPILER_SUFFICES)
if(NOT COMPILER_SUFFICES)
  skip_kernels("The kernels need GCC or Clang with C++20, on a POSIX system")
endif()

find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  skip_kernels("Python's C headers were not found")
endif()
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS asyncspec/runners/cpu/native/*.cpp)
nanobind_add_module(_native NOMINSIZE ${sources})
# A multiply-add that the compiler fused by itself would make results depend on the instruction set and the tile.
target_compile_options(_native PRIVATE -O3 -ffp-contract=off -fno-math-errno)
target_link_libraries(_native PRIVATE Threads::Threads)
install(TARGETS _native LIBRARY DESTINATION asyncspec/runners/cpu)
