# The CUDA compiler, its static runtime and the architectures. The toolkit may be the system's or NVIDIA's wheels, which
# have lib/ for lib64/ and no unversioned libraries; so FindCUDAToolkit is not used.

if(NOT CMAKE_CUDA_COMPILER AND "$ENV{CUDACXX}" STREQUAL "")
  find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda /opt/cuda
               PATH_SUFFIXES bin)
  if(NOT CMAKE_CUDA_COMPILER)
    message(FATAL_ERROR "nvcc was not found. Set CUDACXX to it, or let pip fetch it by building with isolation. To "
                        "build for the CPU alone, pass -DOCTAVO_CUDA=OFF (with pip: -C cmake.define.OCTAVO_CUDA=OFF).")
  endif()
endif()
set(nvcc "$ENV{CUDACXX}")
if(CMAKE_CUDA_COMPILER)
  set(nvcc "${CMAKE_CUDA_COMPILER}")
endif()
get_filename_component(nvcc_folder "${nvcc}" DIRECTORY)
if(EXISTS "${nvcc_folder}/../lib/libcudart_static.a" AND NOT EXISTS "${nvcc_folder}/../lib64")
  set(ENV{LIBRARY_PATH} "${nvcc_folder}/../lib:$ENV{LIBRARY_PATH}")  # for CMake's check of the compiler
endif()

# One compiler for all host code, unless the user names a second.
if(NOT CMAKE_CUDA_HOST_COMPILER AND "$ENV{CUDAHOSTCXX}" STREQUAL "")
  set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF)  # set below, where older versions of CMake cannot refuse "90a"
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  message(FATAL_ERROR "Octavo needs CUDA 12.8 or later, and ${CMAKE_CUDA_COMPILER} is ${CMAKE_CUDA_COMPILER_VERSION}. "
                      "Set CUDACXX to a newer nvcc.")
endif()
string(REGEX MATCH "^([0-9]+)\\.([0-9]+)" cuda_release ${CMAKE_CUDA_COMPILER_VERSION})
set(cuda_major ${CMAKE_MATCH_1})
set(cuda_minor ${CMAKE_MATCH_2})
find_library(cuda_runtime cudart_static REQUIRED NO_CACHE NO_CMAKE_PATH NO_CMAKE_ENVIRONMENT_PATH
             HINTS ${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT}/lib ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})

list(JOIN warnings "," host_warnings)
set(cuda_flags --expt-relaxed-constexpr -Xfatbin=-compress-all -Xcompiler=${host_warnings})
if(OCTAVO_LINE_INFO)
  list(INSERT cuda_flags 1 -lineinfo)
endif()
string(REGEX REPLACE "[, ]+" ";" architectures "${OCTAVO_CUDA_ARCHITECTURES}")
if(NOT architectures)
  message(FATAL_ERROR "OCTAVO_CUDA_ARCHITECTURES must name an architecture, such as 89 or 90a.")
endif()
foreach(entry IN LISTS architectures)
  if(NOT entry MATCHES "^(([0-9]+)(a?))(-real|-virtual)?$" OR CMAKE_MATCH_2 LESS 75)
    message(FATAL_ERROR "OCTAVO_CUDA_ARCHITECTURES must hold architectures from 75 on, written like 89, 90a, "
                        "80-real or 75-virtual, got '${entry}'.")
  endif()
  set(architecture ${CMAKE_MATCH_1})
  if(NOT CMAKE_MATCH_4 STREQUAL "-virtual")
    list(APPEND cuda_flags -gencode=arch=compute_${architecture},code=sm_${architecture})
    string(APPEND cuda_sass " ${architecture}")
  endif()
  # No other GPU could use the PTX of an "a" architecture.
  if(CMAKE_MATCH_4 STREQUAL "-virtual" OR entry STREQUAL CMAKE_MATCH_2)
    list(APPEND cuda_flags -gencode=arch=compute_${architecture},code=compute_${architecture})
    string(APPEND cuda_ptx " ${architecture}")
  endif()
endforeach()
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
message(STATUS "Octavo: CUDA ${cuda_release} from ${CMAKE_CUDA_COMPILER}, for ${OCTAVO_CUDA_ARCHITECTURES}")
