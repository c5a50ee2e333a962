# A libFuzzer target over the C API, with the CPU back end under ASan and UBSan. tests/fuzz/run builds and runs it.
cmake_minimum_required(VERSION 3.26)
project(octavo_fuzz LANGUAGES CXX)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES Clang OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "The fuzzer needs Clang 16 or later with its runtime libraries: set CXX.")
endif()

set(OCTAVO_CUDA OFF CACHE BOOL "" FORCE)
set(OCTAVO_PYTHON OFF CACHE BOOL "" FORCE)
set(OCTAVO_SANITIZE ON CACHE BOOL "" FORCE)
set(CMAKE_BUILD_TYPE Fuzz CACHE STRING "" FORCE)  # a type without flags of its own
add_compile_options(-fsanitize=fuzzer-no-link -D_GLIBCXX_ASSERTIONS -Wno-pass-failed)
add_subdirectory(../.. octavo EXCLUDE_FROM_ALL)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(octavo_fuzz ${sources})
target_compile_features(octavo_fuzz PRIVATE cxx_std_20)
set_target_properties(octavo_fuzz PROPERTIES CXX_SCAN_FOR_MODULES OFF)
target_compile_options(octavo_fuzz PRIVATE -fsanitize=address,undefined -fno-sanitize-recover=all -O1 -g1)
target_link_options(octavo_fuzz PRIVATE -fsanitize=fuzzer,address,undefined)
target_link_libraries(octavo_fuzz PRIVATE octavo_objects)
